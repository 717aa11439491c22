//! What a member shows to all: who it is, how to wake it, and how to read its keys.

use rustix::thread::futex::{self, Flags};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

#[repr(C)]
pub struct Board {
    pub identity: Identity,
    pub doorbell: Doorbell,
    pub keys: KeyHeader,
    /// The fabric's epoch for which the member's QP records hold.
    pub epoch: AtomicU64,
    /// How many lanes the member has opened.
    pub lanes: AtomicU32,
    /// Not 0 if the daemon has notices for the member.
    pub has_notices: AtomicU32,
}

#[repr(C, align(128))]
pub struct Identity {
    /// The engine thread's id, in a robust futex: the kernel marks it at exit and at `exec`.
    pub(crate) thread: AtomicU32,
    /// The inode of the PID namespace in which that id holds.
    namespace: AtomicU64,
    /// Where the member has this structure mapped.
    pub(crate) address: AtomicU64,
}

impl Identity {
    /// Makes the calling thread the member's face, which it is until it ends.
    pub fn assume(&'static self) {
        let namespace = rustix::fs::stat("/proc/self/ns/pid").map_or(0, |stat| stat.st_ino);
        self.namespace.store(namespace, Relaxed);
        self.address.store(std::ptr::from_ref(self).expose_provenance() as u64, Relaxed);
        os::thread::stand_for(&self.thread);
    }

    /// From now on the member counts as dead.
    pub fn end(&self) {
        self.thread.store(libc::FUTEX_OWNER_DIED, SeqCst);
    }

    /// The engine thread's id, while the member lives.
    #[inline]
    pub fn thread(&self) -> Option<u32> {
        let word = self.thread.load(SeqCst);
        (word & libc::FUTEX_OWNER_DIED == 0 && word != 0).then_some(word & libc::FUTEX_TID_MASK)
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.thread().is_some()
    }

    /// Whether the two members mean the same by a thread id.
    #[inline]
    pub fn shares_ids_with(&self, other: &Self) -> bool {
        let namespace = self.namespace.load(Relaxed);
        namespace != 0 && namespace == other.namespace.load(Relaxed)
    }
}

/// Wakes a member's engine thread. It is a futex, so ringing it takes no descriptor.
#[repr(C, align(128))]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    #[cold]
    pub fn ring(&self) {
        self.0.fetch_add(1, Release);
        // It fails only for a bad address.
        let _ = futex::wake(&self.0, Flags::empty(), 1);
    }

    /// To be read before looking for work.
    #[inline]
    pub fn rings(&self) -> u32 {
        self.0.load(Acquire)
    }

    /// Sleeps unless it has rung since it had rung `rings` times. It may return early.
    pub fn wait(&self, rings: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = futex::wait(&self.0, Flags::empty(), rings, timeout.as_ref());
    }
}

#[repr(C, align(128))]
pub struct KeyHeader {
    /// Scatters the member's keys over its table.
    pub secret: [AtomicU32; 3],
    /// No key lies beyond this many records.
    pub used: AtomicU32,
}
