//! Lets an owner revoke a key while a peer may be about to copy through it.
//!
//! The peer takes the lease, *then* checks the key, then copies. The owner withdraws the key,
//! *then* looks at the lease. One of them is sure to see the other.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use super::thread;
use wire::{Key, Qpn};

/// In place of a thread id: the copy is into mapped memory, where nothing can stop it.
const UNSTOPPABLE: u32 = u32::MAX;
/// The kernel refuses a call with this length.
const SPOILT: u64 = u64::MAX;

#[repr(C, align(128))]
pub struct Lease {
    /// A count of takings above the copying thread's id, which is 0 when nobody copies.
    holder: AtomicU64,
    /// For a copy into mapped memory: the key above the number of the owner's QP.
    subject: AtomicU64,
    /// The two remote `iovec`s, which the kernel reads from here when the copy starts.
    pub(crate) iovecs: [AtomicU64; 4],
    /// The peer keeps mappings of the owner's regions, and wants to hear when one goes.
    pub maps_regions: AtomicBool,
    /// The CPU that the peer has lately copied on.
    pub cpu: AtomicU64,
    revocations: AtomicU32,
}

/// What the owner has withdrawn.
#[derive(Clone, Copy)]
pub enum Withdrawn {
    Key(Key),
    Qp(Qpn),
    /// A loan, or a share in a joint copy. Neither is ever mapped.
    Offer,
}

pub struct Held<'a>(&'a Lease, u64);

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.holder.store(self.1, Release);
    }
}

impl Lease {
    /// Takes the lease for a copy into mapped memory.
    #[inline]
    pub fn take_for_mapped(&self, key: Key, qp: Qpn) -> Held<'_> {
        self.subject.store(u64::from(key.0) << 32 | u64::from(qp.get()), Release);
        self.take(UNSTOPPABLE)
    }

    /// Takes the lease for a copy by `thread` through a system call.
    #[inline]
    pub fn take(&self, thread: u32) -> Held<'_> {
        let count = u64::from(self.takings().wrapping_add(1)) << 32;
        self.holder.swap(count | u64::from(thread), SeqCst);
        Held(self, count)
    }

    /// How often the lease has been taken. It wraps.
    pub fn takings(&self) -> u32 {
        (self.holder.load(Relaxed) >> 32) as u32
    }

    /// If this sees a later copy's subject, the earlier copy is over.
    fn concerns(&self, withdrawn: Withdrawn) -> bool {
        let subject = self.subject.load(Acquire);
        match withdrawn {
            Withdrawn::Key(key) => (subject >> 32) as u32 == key.0,
            Withdrawn::Qp(qp) => subject as u32 == qp.get(),
            Withdrawn::Offer => false,
        }
    }

    /// Changes with each [`revoke`](Self::revoke). What the peer checks after reading this still
    /// holds for as long as the owner finds it unchanged.
    pub fn revocations(&self) -> u32 {
        self.revocations.load(Acquire)
    }

    /// Whether a revocation, perhaps of something else, has got in the way of the latest copy.
    pub fn is_spoilt(&self) -> bool {
        self.iovecs[1].load(Relaxed) == SPOILT
    }

    /// Returns once no copy that began under a withdrawn key can change another byte.
    pub fn revoke(&self, withdrawn: Withdrawn, is_alive: impl Fn() -> bool) {
        self.revocations.store(self.revocations().wrapping_add(1), Release);
        fence(SeqCst);
        let holder = self.holder.load(Acquire);
        let thread = holder as u32;
        if thread == 0 || thread == UNSTOPPABLE && !self.concerns(withdrawn) {
            return;
        }
        // This makes a stopped thread harmless.
        self.iovecs[1].store(SPOILT, SeqCst);
        let mut patience = thread::Backoff::default();
        while self.holder.load(Acquire) == holder && is_alive() {
            if patience.wait() && thread != UNSTOPPABLE && thread::is_stopped(thread) {
                return;
            }
        }
    }
}
