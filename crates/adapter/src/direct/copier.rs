//! Copies to and from a peer's private memory. The peer helps with a long copy if it is at hand.

use super::links::Link;
use crate::resources::Resources;
use crate::resources::keys::{self, Found};
use os::thread::now;
use shm::{Direction, PeerMemory};
use shm::{JointCopy, Withdrawn};
use std::ops::Range;
use std::time::Duration;
use transport::{Device, Span};
use wire::Key;

/// From this length on, help saves more than the extra system calls cost.
const WORTH_SHARING: u32 = 256 << 10;
/// The peer wakes up in less time than it saves on this many bytes.
pub const WORTH_A_WAKE_UP: u32 = 512 << 10;
const LONGEST_PIECE: u32 = 512 << 10;
/// A helper that takes longer over a piece has probably lost its CPU.
const HELPER_IS_LATE: Duration = Duration::from_micros(200);

/// A joint copy, as its leader sees it.
#[derive(Clone, Copy)]
struct Terms {
    direction: Direction,
    local: Span,
    remote: Span,
    /// The helper's key for `remote`.
    key: Key,
    /// The count in the leader's lease before it made sure that it may copy.
    revocations: u32,
    /// The first piece, which is the leader's, lies at the highest address.
    backwards: bool,
}

impl Terms {
    fn to_words(self) -> [u64; JointCopy::TERMS] {
        let flags = u64::from(self.backwards) << 1 | u64::from(self.direction == Direction::ToPeer);
        [
            self.local.address,
            self.remote.address,
            u64::from(self.local.length) << 32 | flags,
            u64::from(self.key.0) << 32 | u64::from(self.revocations),
        ]
    }

    fn from_words([local, remote, extent, grant]: [u64; JointCopy::TERMS]) -> Self {
        let length = (extent >> 32) as u32;
        Self {
            direction: if extent & 1 != 0 { Direction::ToPeer } else { Direction::FromPeer },
            local: Span { address: local, length },
            remote: Span { address: remote, length },
            key: Key((grant >> 32) as u32),
            revocations: grant as u32,
            backwards: extent & 2 != 0,
        }
    }

    /// An even number, so that two equally fast cores finish together.
    fn pieces(&self) -> u16 {
        2 * self.local.length.div_ceil(2 * LONGEST_PIECE) as u16
    }

    /// The last byte is in no piece, for it must land last.
    fn bytes(&self, pieces: Range<u16>) -> Range<u32> {
        let (shared, count) = (u64::from(self.local.length - 1), self.pieces());
        let start = |piece: u16| (shared * u64::from(piece) / u64::from(count)) as u32;
        match self.backwards {
            false => start(pieces.start)..start(pieces.end),
            true => start(count - pieces.end)..start(count - pieces.start),
        }
    }
}

impl Link {
    /// Present if system calls reach the peer's memory.
    #[inline]
    pub fn peer_memory(&self) -> Option<PeerMemory> {
        let reach = || PeerMemory::reach(&self.board.identity, &self.home.board.identity);
        let memory = self.reached.get().unwrap_or_else(reach);
        self.reached.set(Some(memory));
        memory
    }

    /// Whether a stream of such copies, on the peer's region under `key`, is faster than the ring.
    #[inline]
    pub fn outruns_the_ring(&self, key: Key, length: u32) -> bool {
        length >= WORTH_SHARING
            && keys::on(&self.board, key).is_some_and(|found| found.is_huge())
            && self.peer_memory().is_some()
    }

    /// Copies for as long as `still_granted` says yes, and returns whether every byte moved.
    /// `remote` lies in the peer's region under `key`.
    #[inline]
    pub fn copy(
        &self,
        (direction, local, remote): (Direction, &[Span], Span),
        key: Key,
        still_granted: impl Fn() -> bool,
    ) -> bool {
        match *local {
            // The kernel would refuse the null region, so the peer is not troubled.
            [Span { address: 0, .. }] => false,
            [local] if local.length >= WORTH_SHARING && self.peer != self.home.member => {
                let revocations = self.ours.lease.revocations();
                let backwards = self.is_near_start(remote, key);
                let terms = Terms { direction, local, remote, key, revocations, backwards };
                still_granted() && self.lead(terms, &still_granted)
            }
            _ => self.copy_alone((direction, local, remote), still_granted),
        }
    }

    /// A region's ends stay on small pages, which cost their owner nothing and its peer much.
    fn is_near_start(&self, span: Span, key: Key) -> bool {
        keys::on(&self.board, key).is_some_and(|Found { region, .. }| {
            let middle = span.address + u64::from(span.length / 2);
            middle.wrapping_sub(region.address) < region.length / 2
        })
    }

    #[inline]
    fn copy_alone(&self, copy: (Direction, &[Span], Span), may_copy: impl Fn() -> bool) -> bool {
        let caller = (&self.ours.lease, os::thread::own_id(self.home.member.0));
        self.peer_memory().is_some_and(|memory| {
            memory.copy(self.home.memory, copy, caller, || self.is_alive() && may_copy())
        })
    }

    #[inline(never)]
    fn lead(&self, terms: Terms, still_granted: &dyn Fn() -> bool) -> bool {
        let Terms { direction, local, remote, .. } = terms;
        let copy = |bytes: Range<u32>| {
            let (local, remote) = (local.part(bytes.clone()), remote.part(bytes));
            self.copy_alone((direction, &[local], remote), still_granted)
        };
        let joint = &self.ours.joint;
        joint.offer(terms.to_words(), terms.pieces());
        if local.length >= WORTH_A_WAKE_UP {
            self.alert();
        }
        let copied = std::iter::from_fn(|| joint.take_first())
            .all(|piece| copy(terms.bytes(piece..piece + 1)));
        let undone = self.dismiss_helper();
        copied
            && (undone.is_empty() || copy(terms.bytes(undone)))
            && copy(local.length - 1..local.length)
    }

    /// Returns once the helper can move no more bytes, with the pieces that it took in vain.
    fn dismiss_helper(&self) -> Range<u16> {
        let joint = &self.ours.joint;
        let (taken_from, late) = (joint.close(), now() + HELPER_IS_LATE);
        while joint.finished_from() != taken_from {
            if now() > late {
                self.theirs.lease.revoke(Withdrawn::Offer, || self.is_alive());
                break;
            }
            std::hint::spin_loop();
        }
        taken_from..joint.finished_from()
    }

    /// Copies one piece of what the peer has on offer. Returns whether it did.
    #[inline(never)]
    pub fn help(&self, resources: &mut Resources) -> bool {
        let joint = &self.theirs.joint;
        let Some(open) = joint.open() else { return false };
        let terms = Terms::from_words(joint.terms());
        let piece = open.last();
        if terms.revocations != self.theirs.lease.revocations() || piece >= terms.pieces() {
            return false;
        }
        let bytes = terms.bytes(piece..piece + 1);
        let (own, leaders) = (terms.remote.part(bytes.clone()), terms.local.part(bytes));
        let copy = (terms.direction.reversed(), &[own][..], leaders);
        if !self.copy_alone(copy, || joint.take_last(open)) {
            // Perhaps the peer has gone out of reach, and then no more pieces must be taken.
            self.reached.set(None);
            return false;
        }
        joint.finish_last(open);
        if piece + 1 == terms.pieces() {
            resources.note_traffic(terms.key, terms.remote);
        }
        true
    }
}
