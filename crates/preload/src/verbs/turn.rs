//! State that a thread keeps to itself from one verb to a later one.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A lock without a guard, for `ibv_wr_start` to `ibv_wr_complete` and the like.
#[derive(Default)]
pub struct Turn<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

impl<T> Turn<T> {
    #[inline(always)]
    pub fn begin(&self) {
        while self.taken.swap(true, Acquire) {
            rustix::thread::sched_yield();
        }
    }

    /// The manual pages allow the verbs that call this only during the caller's turn.
    #[inline(always)]
    pub fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: as above, and no caller nests these.
        access(unsafe { &mut *self.value.get() })
    }

    #[inline(always)]
    pub fn end(&self) {
        self.taken.store(false, Release);
    }
}
