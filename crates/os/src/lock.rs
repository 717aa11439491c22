//! A lock that costs its habitual user no atomic instruction.
//!
//! Most programs call verbs from one thread, and a locked instruction would make that thread wait
//! for its stores to the rings. So a thread that takes the lock many times in a row becomes its
//! *favourite*, and from then on enters with plain stores. Any other thread must first end that
//! favour, with a system call that puts a memory barrier into the favourite's instruction stream.
#![allow(unsafe_code)]

use crate::{thread, wait};
use rustix::thread::{MembarrierCommand, membarrier};
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, transmute};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// By then the favour has saved several times what ending it costs.
const TURNS_FOR_FAVOUR: u32 = 2048;
/// A running thread may pass one that waits, which spares both a wake-up, but only for this long.
const LONGEST_PASSING: Duration = Duration::from_millis(1);
const SEATS: usize = 32;
/// The seat that no thread has.
const NOBODY: usize = 0;
const TAKEN_TWICE: &str = "a thread has asked for a lock that it holds";

/// Belongs to one thread for good, so that a former favourite's late store harms no other.
#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    inside: AtomicBool,
}

impl Seat {
    fn is_occupied_by(&self, thread: usize) -> bool {
        self.thread.load(Relaxed) == thread && self.inside.load(Relaxed)
    }
}

/// The last thread to have come through the mutex, and how often it has in a row.
#[derive(Default)]
struct Streak(usize, u32);

static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

/// Until this is called, every lock is a plain mutex. It is slow once a process has several threads.
pub fn allow_favourites() {
    HAS_BARRIER.store(membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(), Relaxed);
}

/// Locks a plain mutex. A panic fails the whole device, so the mutex need not remember it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For work that a child must not inherit half done. The handlers of `fork` hold it too.
pub fn keep_from_forking() -> MutexGuard<'static, ()> {
    static FORK: Mutex<()> = Mutex::new(());
    lock(&FORK)
}

/// A panic does not poison it: that is for its user to record.
pub struct BiasedLock<T> {
    favourite: AtomicUsize,
    seats: [Seat; SEATS],
    /// The thread that holds the mutex, or 0.
    holder: AtomicUsize,
    waiting: AtomicU32,
    /// Since when no waiting thread has got in, in nanoseconds.
    waiting_since: AtomicU64,
    mutex: Mutex<Streak>,
    /// The holder's guard of the mutex. Kept here, it leaves a [`Guard`] small enough for registers.
    held: UnsafeCell<MaybeUninit<MutexGuard<'static, Streak>>>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the value, as with a mutex.
unsafe impl<T: Send> Sync for BiasedLock<T> {}
// SAFETY: `held` is in use only while a guard borrows the lock.
unsafe impl<T: Send> Send for BiasedLock<T> {}

pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// There is none if it has come through the mutex.
    seat: Option<&'a Seat>,
    value: PhantomData<MutexGuard<'a, T>>,
}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> Self {
        Self {
            favourite: AtomicUsize::new(NOBODY),
            seats: Default::default(),
            holder: AtomicUsize::new(0),
            waiting: AtomicU32::new(0),
            waiting_since: AtomicU64::new(0),
            mutex: Mutex::default(),
            held: UnsafeCell::new(MaybeUninit::uninit()),
            value: UnsafeCell::new(value),
        }
    }

    /// Panics if the calling thread holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let thread = thread::token();
        let favourite = self.favourite.load(Relaxed);
        let seat = &self.seats[favourite % SEATS];
        if seat.thread.load(Relaxed) == thread && !seat.inside.load(Relaxed) {
            seat.inside.store(true, Relaxed);
            // `end_favour` turns this into a full barrier when it matters.
            compiler_fence(SeqCst);
            if self.favourite.load(Acquire) == favourite {
                return Guard { lock: self, seat: Some(seat), value: PhantomData };
            }
            seat.inside.store(false, Release);
        }
        Guard { lock: self, seat: self.queue_up(thread), value: PhantomData }
    }

    /// Whether a thread waits for the lock. One that takes it in a loop must then stand back.
    #[inline(always)]
    pub fn is_contended(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    #[inline(never)]
    fn queue_up(&self, thread: usize) -> Option<&Seat> {
        if self.is_contended() {
            self.let_waiters_in();
        }
        let mut streak = self.mutex.try_lock().unwrap_or_else(|refusal| {
            drop(refusal);
            self.wait_for_mutex(thread)
        });
        if self.favourite.load(Relaxed) != NOBODY {
            self.end_favour(thread);
        }
        *streak = Streak(thread, if streak.0 == thread { streak.1.wrapping_add(1) } else { 0 });
        if streak.1 == TURNS_FOR_FAVOUR && HAS_BARRIER.load(Relaxed) {
            let is_usable =
                |&seat: &usize| [thread, 0].contains(&self.seats[seat].thread.load(Relaxed));
            if let Some(number) = (NOBODY + 1..SEATS).find(is_usable) {
                // The favourite is inside only when its seat says so, from this very turn on.
                let seat = &self.seats[number];
                seat.thread.store(thread, Relaxed);
                seat.inside.store(true, Relaxed);
                self.favourite.store(number, Release);
                return Some(seat);
            }
        }
        self.holder.store(thread, Relaxed);
        // SAFETY: only the mutex's holder uses `held`, and its guard's drop empties that again.
        unsafe {
            (*self.held.get()).write(transmute::<MutexGuard<'_, _>, MutexGuard<'static, _>>(streak))
        };
        None
    }

    /// # Safety
    /// The calling thread must have come through the mutex, and be leaving.
    #[inline(never)]
    unsafe fn release_mutex(&self) {
        self.holder.store(0, Relaxed);
        // SAFETY: `queue_up` has filled it.
        drop(unsafe { (*self.held.get()).assume_init_read() });
    }

    #[cold]
    fn let_waiters_in(&self) {
        let since = self.waiting_since.load(Relaxed);
        if thread::now() > Duration::from_nanos(since) + LONGEST_PASSING {
            // A waiter that a debugger has stopped must not stop the others too.
            wait::until(|is_long| is_long || self.waiting_since.load(Relaxed) != since);
        }
    }

    #[cold]
    fn wait_for_mutex(&self, thread: usize) -> MutexGuard<'_, Streak> {
        let is_seated = self.seats.iter().any(|seat| seat.is_occupied_by(thread));
        assert!(!is_seated && self.holder.load(Relaxed) != thread, "{TAKEN_TWICE}");
        let restart_clock = || self.waiting_since.store(thread::now().as_nanos() as u64, Relaxed);
        if !self.is_contended() {
            restart_clock();
        }
        self.waiting.fetch_add(1, Relaxed);
        let streak = lock(&self.mutex);
        self.waiting.fetch_sub(1, Relaxed);
        restart_clock();
        streak
    }

    /// After the barrier, the favourite either is seen to be inside or sees that it is none.
    #[cold]
    fn end_favour(&self, thread: usize) {
        let seat = &self.seats[self.favourite.load(Relaxed)];
        assert!(!seat.is_occupied_by(thread), "{TAKEN_TWICE}");
        self.favourite.store(NOBODY, SeqCst);
        // A seccomp filter may have come since. No store stays in a CPU's buffer for a long wait.
        let has_fenced = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        wait::until(|is_long| (has_fenced || is_long) && !seat.inside.load(Acquire));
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
        match self.seat {
            Some(seat) => seat.inside.store(false, Release),
            // SAFETY: a guard without a seat has come through the mutex, on this thread.
            None => unsafe { self.lock.release_mutex() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost_while_the_favour_changes_hands() {
        allow_favourites();
        let lock = BiasedLock::new(0u64);
        let favoured = AtomicU32::new(0);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for turn in 0..1_000_000 {
                        let mut guard = lock.lock();
                        *guard = std::hint::black_box(*guard) + 1;
                        if guard.seat.is_some() {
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
        assert_eq!(favoured.into_inner(), u32::from(HAS_BARRIER.load(Relaxed)));
    }

    #[test]
    fn a_thread_never_gets_in_twice() {
        allow_favourites();
        for earlier_turns in [0, TURNS_FOR_FAVOUR - 1, TURNS_FOR_FAVOUR, TURNS_FOR_FAVOUR + 1] {
            let lock = BiasedLock::new(());
            (0..earlier_turns).for_each(|_| drop(lock.lock()));
            let _first = lock.lock();
            let second = std::panic::AssertUnwindSafe(|| drop(lock.lock()));
            assert!(std::panic::catch_unwind(second).is_err());
        }
    }
}
