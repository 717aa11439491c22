//! A lock that costs its habitual user no atomic instruction.
//!
//! Most programs call verbs from one thread, and a locked instruction would make that thread wait
//! for its stores to the rings. So a thread that takes the lock many times in a row becomes its
//! *favourite*, and from then on enters with plain stores. Any other thread must first end that
//! favour, with a system call that puts a memory barrier into the favourite's instruction stream.
#![allow(unsafe_code)]

use crate::thread::Backoff;
use rustix::thread::{MembarrierCommand, membarrier};
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// By then the favour has saved several times what ending it costs.
const TURNS_FOR_FAVOUR: u32 = 2048;
const SEATS: usize = 32;
/// The seat that no thread has.
const NOBODY: usize = 0;

/// Belongs to one thread for good, so that a former favourite's late store harms no other.
#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    inside: AtomicBool,
}

/// The last thread to have come through the mutex, and how often it has in a row.
#[derive(Default)]
struct Streak(usize, u32);

pub struct BiasedLock<T> {
    favourite: AtomicUsize,
    seats: [Seat; SEATS],
    has_barrier: bool,
    waiting: AtomicU32,
    mutex: Mutex<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value, as with a mutex.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    way_in: WayIn<'a>,
    value: PhantomData<&'a mut T>,
}

enum WayIn<'a> {
    Seat(&'a Seat),
    Mutex { _held: MutexGuard<'a, Streak> },
}

#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> Self {
        Self {
            favourite: AtomicUsize::new(NOBODY),
            seats: Default::default(),
            has_barrier: membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(),
            waiting: AtomicU32::new(0),
            mutex: Mutex::default(),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let thread = this_thread();
        let favourite = self.favourite.load(Relaxed);
        let seat = &self.seats[favourite % SEATS];
        if seat.thread.load(Relaxed) == thread && !seat.inside.load(Relaxed) {
            seat.inside.store(true, Relaxed);
            // `end_favour` turns this into a full barrier when it matters.
            compiler_fence(SeqCst);
            if self.favourite.load(Acquire) == favourite {
                return Guard { lock: self, way_in: WayIn::Seat(seat), value: PhantomData };
            }
            seat.inside.store(false, Release);
        }
        Guard {
            lock: self,
            way_in: WayIn::Mutex { _held: self.queue_up(thread) },
            value: PhantomData,
        }
    }

    /// Whether a thread waits for the lock. One that takes it in a loop must then stand back.
    #[inline(always)]
    pub fn is_contended(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    #[inline(never)]
    fn queue_up(&self, thread: usize) -> MutexGuard<'_, Streak> {
        let mut streak = self.mutex.try_lock().unwrap_or_else(|_| {
            self.waiting.fetch_add(1, Relaxed);
            // A panic has been reported as a failed verb, and the program goes on.
            let streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiting.fetch_sub(1, Relaxed);
            streak
        });
        if self.favourite.load(Relaxed) != NOBODY {
            self.end_favour();
        }
        *streak = Streak(thread, if streak.0 == thread { streak.1.wrapping_add(1) } else { 0 });
        if streak.1 == TURNS_FOR_FAVOUR && self.has_barrier {
            let is_usable =
                |&seat: &usize| [thread, 0].contains(&self.seats[seat].thread.load(Relaxed));
            if let Some(seat) = (NOBODY + 1..SEATS).find(is_usable) {
                self.seats[seat].thread.store(thread, Relaxed);
                self.favourite.store(seat, Release);
            }
        }
        streak
    }

    /// After the barrier, the favourite either is seen to be inside or sees that it is none.
    #[cold]
    fn end_favour(&self) {
        let seat = &self.seats[self.favourite.swap(NOBODY, SeqCst)];
        let mut patience = Backoff::default();
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A seccomp filter has come since. No store stays in a CPU's buffer for this long.
            while !patience.wait() {}
        }
        while seat.inside.load(Acquire) {
            patience.wait();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard's thread is the only one inside.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let WayIn::Seat(seat) = self.way_in {
            seat.inside.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost_while_the_favour_changes_hands() {
        let lock = BiasedLock::new(0u64);
        let favoured = AtomicU32::new(0);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for turn in 0..1_000_000 {
                        let mut guard = lock.lock();
                        *guard = std::hint::black_box(*guard) + 1;
                        if matches!(guard.way_in, WayIn::Seat(_)) {
                            favoured.store(1, Relaxed);
                        }
                        drop(guard);
                        if turn % 10_000 == 0 {
                            std::thread::sleep(std::time::Duration::from_millis(1));
                        }
                    }
                });
            }
        });
        assert_eq!(*lock.lock(), 3_000_000);
        assert_eq!(favoured.into_inner(), u32::from(lock.has_barrier));
    }
}
