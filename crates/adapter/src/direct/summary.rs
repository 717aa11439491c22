//! What a member shows of each connected queue pair, so that its peer can check a request.

use shm::{Board, Record};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use transport::{Access, Pd, QpKind, QpState, QueuePair};
use wire::{Mtu, PKey, Psn, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub pd: Pd,
    pub granted: Access,
    pub peer: Qpn,
    pub inbound_tag: u32,
    pub pkey: PKey,
    pub mtu: Mtu,
    pub state: QpState,
    /// Its [`QpKind`]'s code.
    pub kind: u8,
    pub responder_depth: u8,
    /// The first request must reach the owner, which may have an event to raise for it.
    pub established: bool,
}

impl Summary {
    pub fn of(qp: &QueuePair, inbound_tag: u32) -> Self {
        let attributes = qp.attributes();
        Self {
            pd: qp.config().pd,
            granted: attributes.granted(),
            peer: attributes.dest_qp,
            inbound_tag,
            pkey: qp.pkey(),
            mtu: attributes.path_mtu,
            state: qp.state(),
            kind: qp.config().kind as u8,
            responder_depth: attributes.responder_depth(),
            established: qp.is_established() || qp.state() != QpState::Rtr,
        }
    }

    pub fn is(&self, kind: QpKind) -> bool {
        self.kind == kind as u8
    }

    fn to_words(self) -> [u64; Record::WORDS] {
        let [low, high] = self.pkey.0.to_le_bytes();
        let Self { mtu, state, kind, responder_depth, established, .. } = self;
        [
            u64::from(self.pd.0) | u64::from(self.granted.bits()) << 32,
            u64::from(self.peer.get()) | u64::from(self.inbound_tag) << 32,
            u64::from_le_bytes([
                low,
                high,
                mtu.code(),
                state as u8,
                kind,
                responder_depth,
                established.into(),
                0,
            ]),
            0,
            0,
        ]
    }

    #[inline(always)]
    fn from_words([rights, peer, small, ..]: [u64; Record::WORDS]) -> Option<Self> {
        let [low, high, mtu, state, kind, responder_depth, established, _] = small.to_le_bytes();
        Some(Self {
            pd: Pd(rights as u32),
            granted: Access::from_bits_retain((rights >> 32) as u32),
            peer: Qpn::new(peer as u32),
            inbound_tag: (peer >> 32) as u32,
            pkey: PKey(u16::from_le_bytes([low, high])),
            mtu: Mtu::from_code(mtu.into())?,
            state: QpState::from_code(state.into())?,
            kind,
            responder_depth,
            established: established != 0,
        })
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
    pub fn on(board: &'a Board, index: u32) -> Option<Self> {
        let record = board.qps.get(index as usize)?;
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

fn lives(cursor: u64) -> u32 {
    (cursor >> 32) as u32
}

/// A queue pair's time from RTR until it fails or is reset.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Life {
    index: u32,
    count: u32,
}

impl Life {
    /// `board` is that of the queue pair's owner.
    pub fn goes_on(self, board: &Board) -> bool {
        let record = board.qps.get(self.index as usize);
        record.is_some_and(|record| lives(record.cursor.load(SeqCst)) == self.count)
    }
}

/// The owner's side of a record.
pub struct Published {
    record: &'static Record,
    index: u32,
    /// What the record shows of the things that packets can change.
    shown: (QpState, bool),
}

impl Published {
    pub fn new(board: &'static Board, index: u32) -> Self {
        Self { record: &board.qps[index as usize], index, shown: (QpState::Reset, false) }
    }

    pub fn show(&mut self, qp: &QueuePair, inbound_tag: u32) {
        static STAMPS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        if !self.shown.0.receives() || !qp.state().receives() {
            let next = u64::from(self.life().count.wrapping_add(1));
            self.record.cursor.store(with_psn(next << 32, qp.expected_psn()), Release);
        }
        self.record.publish(STAMPS.fetch_add(1, Relaxed), Summary::of(qp, inbound_tag).to_words());
        self.shown = (qp.state(), qp.is_established());
    }

    #[inline(always)]
    pub fn is_outdated(&self, qp: &QueuePair) -> bool {
        self.shown != (qp.state(), qp.is_established())
    }

    pub fn life(&self) -> Life {
        Life { index: self.index, count: lives(self.record.cursor.load(Relaxed)) }
    }

    pub fn withdraw(&self) {
        self.record.withdraw();
    }

    /// Learns what the peer has executed by itself.
    #[inline(always)]
    pub fn catch_up(&self, qp: &mut QueuePair) {
        if self.shown.0.receives() {
            qp.skip_to(Psn::new(self.record.cursor.load(Acquire) as u32));
        }
    }

    #[inline(always)]
    pub fn set_expected(&self, psn: Psn) {
        self.record.cursor.store(with_psn(self.record.cursor.load(Relaxed), psn), Release);
    }
}
