//! What a device shows of each queue pair, so that its peer can check a request.

use protocol::Lane;
use protocol::xrc::DomainId;
use shm::{Record, SharedReceiver};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use transport::{Access, Admission, Pd, QpKind, QpState, QueuePair, Rejection, SourceTag};
use wire::{Mtu, PKey, Psn, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub admission: Admission,
    pub pd: Pd,
    pub granted: Access,
    pub peer: Qpn,
    pub mtu: Mtu,
    pub responder_depth: u8,
    /// The first request must reach the owner, which may have an event to raise for it.
    pub established: bool,
}

/// Why a queue pair would not answer another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Rejects(Rejection),
    OtherPeer,
}

impl Summary {
    fn of(qp: &QueuePair) -> Self {
        let attributes = qp.attributes();
        Self {
            admission: qp.admission(),
            pd: qp.config().pd,
            granted: attributes.granted(),
            peer: attributes.dest_qp,
            mtu: attributes.path_mtu,
            responder_depth: attributes.responder_depth(),
            established: qp.is_established() || qp.state() != QpState::Rtr,
        }
    }

    /// Whether it hears and answers `sender`, whose packets come with the tag `source`.
    #[inline(always)]
    pub fn check(&self, sender: &QueuePair, source: SourceTag) -> Result<(), Mismatch> {
        let service = sender.config().kind.service();
        self.admission.check(service, sender.pkey(), source).map_err(Mismatch::Rejects)?;
        if self.admission.kind == QpKind::XrcSend {
            return Err(Mismatch::Rejects(Rejection::Service));
        }
        if self.peer == sender.number() { Ok(()) } else { Err(Mismatch::OtherPeer) }
    }

    fn to_words(self) -> [u64; Record::WORDS] {
        let Self { admission, mtu, responder_depth, established, .. } = self;
        let ([low, high], state, kind) =
            (admission.pkey.0.to_le_bytes(), admission.state as u8, admission.kind as u8);
        let small = [low, high, mtu.code(), state, kind, responder_depth, established.into(), 0];
        let rights = u64::from(self.pd.0) | u64::from(self.granted.bits()) << 32;
        let peer = u64::from(self.peer.get()) | u64::from(admission.source.0) << 32;
        [rights, peer, u64::from_le_bytes(small), 0, 0]
    }

    #[inline(always)]
    fn from_words([rights, peer, small, ..]: [u64; Record::WORDS]) -> Option<Self> {
        let [low, high, mtu, state, kind, responder_depth, established, _] = small.to_le_bytes();
        Some(Self {
            admission: Admission {
                state: QpState::from_code(state.into())?,
                kind: QpKind::from_code(kind)?,
                pkey: PKey(u16::from_le_bytes([low, high])),
                source: SourceTag((peer >> 32) as u32),
            },
            pd: Pd(rights as u32),
            granted: Access::from_bits_retain((rights >> 32) as u32),
            peer: Qpn::new(peer as u32),
            mtu: Mtu::from_code(mtu.into())?,
            responder_depth,
            established: established != 0,
        })
    }
}

/// What a record says beside the summary. It can be read even while that changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notes {
    pub lane: Lane,
    /// It has an answer for its peer that has not left yet.
    pub owes_replies: bool,
    /// It holds unreliable packets for which there is no receive yet, and wants no more.
    pub pauses: bool,
    /// It has failed because a receive was too short.
    pub had_short_receive: bool,
}

impl Notes {
    /// There are none unless the queue pair exists.
    #[inline]
    pub fn in_record(record: &Record) -> Option<Self> {
        let [exists, lane, owes, pauses, short, ..] = record.flags.load(Acquire).to_le_bytes();
        let (owes_replies, pauses, had_short_receive) = (owes != 0, pauses != 0, short != 0);
        (exists != 0).then_some(Self { lane: Lane(lane), owes_replies, pauses, had_short_receive })
    }

    fn to_word(self) -> u64 {
        let [owes, pauses, short] =
            [self.owes_replies, self.pauses, self.had_short_receive].map(u8::from);
        u64::from_le_bytes([1, self.lane.0, owes, pauses, short, 0, 0, 0])
    }
}

/// A peer's queue pair, as it was at one moment.
///
/// The record's cursor holds the PSN that the QP expects, below a count of the QP's lives. Whoever
/// executes a request moves it on: the owner, or the peer after a shortcut.
pub struct Seen<'a> {
    pub summary: Summary,
    record: &'a Record,
    stamp: u64,
    cursor: u64,
}

impl<'a> Seen<'a> {
    #[inline(always)]
    pub fn in_record(record: &'a Record) -> Option<Self> {
        let cursor = record.cursor.load(Acquire);
        let (stamp, words) = record.read()?;
        Some(Self { summary: Summary::from_words(words)?, record, stamp, cursor })
    }

    #[inline(always)]
    pub fn expected_psn(&self) -> Psn {
        Psn::new(self.cursor as u32)
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.record.stamp() == self.stamp
    }

    /// Has no effect if the queue pair has been reset meanwhile.
    #[inline(always)]
    pub fn advance_to(&self, psn: Psn) {
        let _ = self.record.cursor.compare_exchange(
            self.cursor,
            with_psn(self.cursor, psn),
            AcqRel,
            Relaxed,
        );
    }
}

#[inline(always)]
fn with_psn(cursor: u64, psn: Psn) -> u64 {
    cursor >> 32 << 32 | u64::from(psn.get())
}

/// Tells a queue pair's time from RTR until it fails or is reset from all others in its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life(pub u32);

impl Life {
    /// That of a record which no queue pair has had.
    pub const NONE: Self = Self(0);

    pub fn in_record(record: &Record) -> Self {
        Self((record.cursor.load(SeqCst) >> 32) as u32)
    }
}

/// The domain of the XRC SRQ that has the record's number, if that spans processes.
pub fn domain_of_queue(record: &Record) -> Option<DomainId> {
    record.read().map(|(_, [.., domain])| DomainId(domain)).filter(|domain| domain.0 != 0)
}

/// The owner's side of a record.
pub struct Published {
    record: &'static Record,
    /// The record's, or the one that a shared receiver's copies have in common.
    cursor: &'static AtomicU64,
    /// What the summary shows of the things that packets can change.
    shown: (QpState, bool),
    notes: Notes,
}

impl Published {
    pub fn new(record: &'static Record, lane: Lane) -> Self {
        let notes = Notes { lane, owes_replies: false, pauses: false, had_short_receive: false };
        record.flags.store(notes.to_word(), Release);
        Self { record, cursor: &record.cursor, shown: (QpState::Reset, false), notes }
    }

    pub fn share_cursor(&mut self, receiver: &'static SharedReceiver) {
        self.cursor = &receiver.cursor;
    }

    pub fn note_shared_failure(&self) {
        self.cursor.fetch_or(SharedReceiver::FAILED, Release);
    }

    pub fn has_shared_failure(&self) -> bool {
        let is_shared = !std::ptr::eq(self.cursor, &self.record.cursor);
        is_shared
            && self.shown.0.receives()
            && self.cursor.load(Acquire) & SharedReceiver::FAILED != 0
    }

    /// For the number of an XRC SRQ: leads senders to this lane's copies of the domain's receivers.
    pub fn show_queue(&self, domain: DomainId) {
        self.record.publish(next_stamp(), [0, 0, 0, 0, domain.0]);
    }

    pub fn show(&mut self, qp: &QueuePair) {
        if !self.shown.0.receives() || !qp.state().receives() {
            let next = u64::from(Life::in_record(self.record).0.wrapping_add(1));
            self.record.cursor.store(with_psn(next << 32, qp.expected_psn()), Release);
        }
        self.record.publish(next_stamp(), Summary::of(qp).to_words());
        self.shown = (qp.state(), qp.is_established());
    }

    #[inline(always)]
    pub fn is_outdated(&self, qp: &QueuePair) -> bool {
        self.shown != (qp.state(), qp.is_established())
    }

    #[inline(always)]
    pub fn notes(&self) -> Notes {
        self.notes
    }

    pub fn set_notes(&mut self, notes: Notes) {
        self.notes = notes;
        self.record.flags.store(notes.to_word(), Release);
    }

    pub fn withdraw(&self) {
        self.record.flags.store(0, Release);
        self.record.withdraw();
    }

    /// Learns what the peer has executed by itself.
    #[inline(always)]
    pub fn follow_cursor(&self, qp: &mut QueuePair) {
        if self.shown.0.receives() {
            qp.skip_to(Psn::new(self.cursor.load(Acquire) as u32));
        }
    }

    #[inline(always)]
    pub fn set_expected(&self, psn: Psn) {
        self.cursor.store(with_psn(self.cursor.load(Relaxed), psn), Release);
    }
}

fn next_stamp() -> u64 {
    static STAMPS: AtomicU64 = AtomicU64::new(1);
    STAMPS.fetch_add(1, Relaxed)
}
