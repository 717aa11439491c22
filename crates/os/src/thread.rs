//! Threads: starting one as a guest, and telling what became of a peer's.
#![allow(unsafe_code)]

use crate::process::read_start;
use rustix::thread::{Timespec, gettid, nanosleep, sched_yield};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, ptr};

/// Starts a thread that takes none of the program's signals.
pub fn spawn_deaf(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are filled before they are read. The new thread inherits the full mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned.map(drop)
    }
}

/// Makes the calling thread the member's face: peers address memory through its id, which unlike
/// the process id dies at `exec`, and the kernel marks `identity` when it does.
///
/// A process has one such thread, which must not use the C library's robust mutexes.
pub fn stand_for(word: &'static AtomicU32) {
    // The kernel's `robust_list_head`, then one entry that points back at it.
    // It is not on the heap, where LeakSanitizer would report it.
    static LIST: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];
    let [head, entry] = [0, 3].map(|index| LIST[index].as_ptr().expose_provenance());
    let words = [entry, word.as_ptr().expose_provenance().wrapping_sub(entry), 0, head];
    LIST.iter().zip(words).for_each(|(slot, word)| slot.store(word, Relaxed));
    // SAFETY: the list and the word that it leads to are never freed.
    unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) };

    word.store(gettid().as_raw_pid() as u32, Release);
}

/// Asks for short time slices, with which a woken thread need not wait behind one that polls.
/// Kernels before 6.12 ignore this.
pub fn prefer_prompt_wake_ups() {
    let size = size_of::<libc::sched_attr>() as u32;
    // SAFETY: the structure is plain numbers, and both calls are told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// The calling thread's id. `era` must differ after a fork, which outdates the cached one.
#[inline]
pub fn own_id(era: u32) -> u32 {
    thread_local!(static CACHED: Cell<(u32, u32)> = const { Cell::new((0, 0)) });
    if CACHED.get().0 != era {
        CACHED.set((era, gettid().as_raw_pid() as u32));
    }
    CACHED.get().1
}

/// Whether a thread is stopped by a signal or a debugger.
pub fn is_stopped(thread: u32) -> bool {
    let status = read_start(format!("/proc/{thread}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['T', 't']))
}

/// Time since some fixed moment.
#[inline]
pub fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Waits for another process: at first by yielding, then by sleeping.
#[derive(Debug, Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Returns whether the wait has become a long one.
    pub fn wait(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        let long = self.0 > 100;
        if long {
            let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 100_000 });
        } else {
            sched_yield();
        }
        long
    }
}

/// Repeats `attempt` for a moment, in the hope of sparing the caller a sleep.
///
/// Waking a thread on an idle processor takes many times as long as the daemon takes to answer.
/// Where processors are scarce the opposite holds, so a slow yield ends all lingering for a while.
pub fn linger<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    const MOMENT: Duration = Duration::from_micros(100);
    const SLOW_YIELD: Duration = Duration::from_micros(700);
    const PAUSE: Duration = Duration::from_millis(100);
    static PAUSED_UNTIL: AtomicU64 = AtomicU64::new(0);

    let start = now();
    if start < Duration::from_nanos(PAUSED_UNTIL.load(Relaxed)) {
        return None;
    }
    let mut latest = start;
    while latest < start + MOMENT {
        if let Some(result) = attempt() {
            return Some(result);
        }
        sched_yield();
        let earlier = std::mem::replace(&mut latest, now());
        if latest > earlier + SLOW_YIELD {
            PAUSED_UNTIL.store((latest + PAUSE).as_nanos() as u64, Relaxed);
        }
    }
    None
}
