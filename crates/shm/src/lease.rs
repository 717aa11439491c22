//! Lets an owner revoke a key while a peer may be about to copy through it.
//!
//! The peer takes the lease, *then* checks the key, then copies. The owner withdraws the key,
//! *then* looks at the lease. One of them is sure to see the other.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};
use wire::{Key, Qpn};

/// In place of a thread id: the copy is into mapped memory, where nothing can stop it.
const UNSTOPPABLE: u32 = u32::MAX;
/// The kernel refuses a call with this length.
const SPOILT: u64 = u64::MAX;

#[repr(C, align(128))]
pub struct Lease {
    /// A count of takings above the copying thread's id, which is 0 when nobody copies.
    holder: AtomicU64,
    subject: AtomicU64,
    /// The two remote `iovec`s, which the kernel reads from here when the copy starts.
    pub(crate) iovecs: [AtomicU64; 4],
    /// The CPU that the peer has lately copied on.
    pub cpu: AtomicU32,
    /// Not 0 if the peer keeps mappings of the owner's regions, and wants to hear when one goes.
    pub maps_regions: AtomicU32,
    revocations: AtomicU32,
}

/// The owner's key and queue pair that allow a copy. A share in a joint copy has neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject(pub Key, pub Qpn);

/// What the owner has withdrawn.
#[derive(Clone, Copy, Debug)]
pub enum Withdrawn {
    Key(Key),
    Qp(Qpn),
    /// A share in a joint copy.
    Offer,
    /// Some pages are about to move.
    Addresses,
}

pub struct Held<'a>(&'a Lease, u64);

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.holder.store(self.1, Release);
    }
}

/// One taking of a lease, as its owner saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding(u64);

impl Holding {
    /// The thread, if it copies by a system call. One that has not begun that call never will.
    pub fn thread(self) -> Option<u32> {
        Some(self.0 as u32).filter(|&thread| thread != UNSTOPPABLE)
    }
}

/// The peer's side.
impl Lease {
    /// Takes the lease for a copy into mapped memory.
    #[inline]
    pub fn take_for_mapped(&self, subject: Subject) -> Held<'_> {
        self.take(subject, UNSTOPPABLE)
    }

    /// Takes the lease for a copy by `thread` through a system call.
    #[inline]
    pub fn take(&self, Subject(key, qp): Subject, thread: u32) -> Held<'_> {
        self.subject.store(u64::from(key.0) << 32 | u64::from(qp.get()), Release);
        let count = u64::from(self.takings().wrapping_add(1)) << 32;
        self.holder.swap(count | u64::from(thread), SeqCst);
        Held(self, count)
    }

    /// How often the lease has been taken. It wraps.
    pub fn takings(&self) -> u32 {
        (self.holder.load(Relaxed) >> 32) as u32
    }

    /// Changes with each [`revoke`](Self::revoke). What the peer checks after reading this still
    /// holds for as long as the owner finds it unchanged.
    pub fn revocations(&self) -> u32 {
        self.revocations.load(Acquire)
    }

    /// Whether a revocation, perhaps meant for an earlier copy, has got in the way of the latest.
    pub fn is_spoilt(&self) -> bool {
        self.iovecs[1].load(Relaxed) == SPOILT
    }
}

/// The owner's side.
impl Lease {
    /// Returns the one copy under `withdrawn` that may yet change a byte, if there is such a one.
    pub fn revoke(&self, withdrawn: Withdrawn) -> Option<Holding> {
        self.revocations.fetch_add(1, Release);
        fence(SeqCst);
        let holder = self.holder.load(Acquire);
        if holder as u32 == 0 || !self.concerns(withdrawn) {
            return None;
        }
        // This makes a stopped thread harmless.
        self.iovecs[1].store(SPOILT, SeqCst);
        Some(Holding(holder))
    }

    pub fn is_over(&self, holding: Holding) -> bool {
        self.holder.load(Acquire) != holding.0
    }

    /// If this sees a later copy's subject, the earlier copy is over.
    fn concerns(&self, withdrawn: Withdrawn) -> bool {
        let subject = self.subject.load(Acquire);
        match withdrawn {
            Withdrawn::Key(key) => (subject >> 32) as u32 == key.0,
            Withdrawn::Qp(qp) => subject as u32 == qp.get(),
            Withdrawn::Offer => subject == 0,
            Withdrawn::Addresses => true,
        }
    }
}
