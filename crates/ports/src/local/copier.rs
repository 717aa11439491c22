//! Copies to and from a peer's memory. The peer helps with a long copy if it is at hand.

use super::link::Link;
use crate::accounts::Accounts;
use device::{Found, Revocation, Sink};
use os::thread::now;
use pinning::{InPlace, ProgramMemory};
use shm::{Direction, JointCopy, PeerMemory, Subject, Withdrawn};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;
use transport::{AtomicOperation, Span};
use wire::{Counter, Key};

/// From this length on, help saves more than the extra system calls cost.
pub const WORTH_SHARING: u32 = 256 << 10;
/// The peer wakes up in less time than it saves on this many bytes.
pub const WORTH_A_WAKE_UP: u32 = 512 << 10;
/// Each piece of a joint copy has a few bytes.
const SHORTEST_JOINT_COPY: u32 = 64;
const LONGEST_PIECE: u32 = 512 << 10;
/// A helper that takes longer over a piece has probably lost its CPU.
const HELPER_IS_LATE: Duration = Duration::from_micros(200);

/// Every atomic is one CPU instruction, whoever executes it, so none can lose another's change.
pub fn execute_atomic(memory: ProgramMemory, word: Span, operation: AtomicOperation) -> u64 {
    memory.with_word(word, |word| match operation {
        AtomicOperation::CompareSwap { compare, swap } => {
            word.compare_exchange(compare, swap, AcqRel, Acquire).unwrap_or_else(|held| held)
        }
        AtomicOperation::FetchAdd(amount) => word.fetch_add(amount, AcqRel),
        AtomicOperation::Store(value) => word.swap(value, Release),
    })
}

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
            local: Span::unpinned(local, length),
            remote: Span::unpinned(remote, length),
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

/// Present if system calls reach the peer's memory.
#[inline]
pub fn peer_memory(link: &Link) -> Option<PeerMemory> {
    let reach = || PeerMemory::reach(&link.peer.board.identity, &link.home.board.identity);
    let memory = link.reached.get().unwrap_or_else(reach);
    link.reached.set(Some(memory));
    memory
}

/// Copies by system call for as long as `still_granted` says yes, and returns whether every byte
/// moved. `remote` lies in the peer's region under the subject's key.
#[inline]
pub fn copy(
    (link, accounts): (&Link, &Accounts),
    (direction, local, remote): (Direction, &[Span], Span),
    subject @ Subject(key, _): Subject,
    still_granted: impl Fn() -> bool,
) -> bool {
    let is_joint = |length| {
        length >= SHORTEST_JOINT_COPY
            && link.home.accelerations.joint_copies.applies(|| length >= WORTH_SHARING)
            && !link.leads_home()
    };
    link.memory.in_place(local, |pages| match (local, link.inbound()) {
        // The kernel would refuse the null region, so the peer is not troubled.
        ([Span { address: 0, .. }], _) => false,
        (&[local], Some(theirs)) if is_joint(local.length) => {
            let (revocations, backwards) =
                (theirs.lease.revocations(), is_near_start(link, remote, key));
            let terms = Terms { direction, local, remote, key, revocations, backwards };
            accounts.count(Counter::JointCopy);
            still_granted() && lead((link, pages), terms, subject, &still_granted)
        }
        _ => copy_alone((link, pages), (direction, local, remote), subject, still_granted),
    })
}

/// A region's ends stay on small pages, which cost their owner nothing and its peer much.
fn is_near_start(link: &Link, span: Span, key: Key) -> bool {
    link.peer.key(key).is_some_and(|Found { region, .. }| {
        let middle = span.address + u64::from(span.length / 2);
        middle.wrapping_sub(region.address) < region.length / 2
    })
}

#[inline]
fn copy_alone(
    (link, pages): (&Link, &InPlace<'_>),
    copy: (Direction, &[Span], Span),
    subject: Subject,
    may_copy: impl Fn() -> bool,
) -> bool {
    let Some((memory, theirs)) = peer_memory(link).zip(link.inbound()) else { return false };
    let caller = (&theirs.lease, subject, os::thread::own_id(link.home.member.0));
    memory.copy(pages, copy, caller, || link.is_alive() && may_copy())
}

#[inline(never)]
fn lead(
    (link, pages): (&Link, &InPlace<'_>),
    terms: Terms,
    subject: Subject,
    still_granted: &dyn Fn() -> bool,
) -> bool {
    let Terms { direction, local, remote, .. } = terms;
    let copy = |bytes: Range<u32>| {
        let (local, remote) = (local.part(bytes.clone()), remote.part(bytes));
        copy_alone((link, pages), (direction, &[local], remote), subject, still_granted)
    };
    let joint = &link.outbound().joint;
    joint.offer(terms.to_words(), terms.pieces());
    link.post_news();
    if local.length >= WORTH_A_WAKE_UP {
        link.wake();
    }
    let copied =
        std::iter::from_fn(|| joint.take_first()).all(|piece| copy(terms.bytes(piece..piece + 1)));
    let undone = dismiss_helper(link);
    copied
        && (undone.is_empty() || copy(terms.bytes(undone)))
        && copy(local.length - 1..local.length)
}

/// Returns once the helper can move no more bytes, with the pieces that it took in vain.
fn dismiss_helper(link: &Link) -> Range<u16> {
    let joint = &link.outbound().joint;
    let (taken_from, late) = (joint.close(), now() + HELPER_IS_LATE);
    while joint.finished_from() != taken_from {
        if now() > late {
            link.revoke(Withdrawn::Offer).into_iter().for_each(Revocation::wait);
            break;
        }
        std::hint::spin_loop();
    }
    taken_from..joint.finished_from()
}

/// Copies one piece of what the peer has on offer. Returns whether it did.
#[inline(never)]
pub fn help(link: &Link, sink: &mut impl Sink) -> bool {
    let Some(joint) = link.inbound().map(|theirs| &theirs.joint) else { return false };
    let Some(open) = joint.open() else { return false };
    let (terms, piece) = (Terms::from_words(joint.terms()), open.last());
    if terms.revocations != link.outbound().lease.revocations() || piece >= terms.pieces() {
        return false;
    }
    let bytes = terms.bytes(piece..piece + 1);
    let (own, leaders) = (terms.remote.part(bytes.clone()), terms.local.part(bytes));
    let copy = (terms.direction.reversed(), &[own][..], leaders);
    let may_copy = || {
        link.home.region(terms.key).is_some_and(|found| found.is_in_place())
            && joint.take_last(open)
    };
    if !link
        .memory
        .in_place(&[own], |pages| copy_alone((link, pages), copy, Subject::default(), may_copy))
    {
        // Perhaps the peer has gone out of reach, and then no more pieces must be taken.
        link.reached.set(None);
        return false;
    }
    joint.finish_last(open);
    if piece + 1 == terms.pieces() {
        sink.note_traffic(terms.key, terms.remote);
    }
    true
}
