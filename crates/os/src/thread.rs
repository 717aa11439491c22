//! Threads: starting one as a guest, and telling what became of a peer's.
#![allow(unsafe_code)]

use crate::process::read_start;
use arrayvec::ArrayString;
use rustix::thread::{CpuSet, gettid, sched_getcpu, sched_setaffinity};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;
use std::{io, ptr};

/// Starts a thread that takes none of the program's signals, nor its pinning or priority.
pub fn spawn_guest(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let work = || {
        schedule_freely();
        work();
    };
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
/// the process id dies at `exec`, and the kernel marks `word` when it does.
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

/// Drops the pinning and the scheduling policy that the calling thread has inherited: its starter
/// may spin on that CPU for ever. Also asks for short time slices, with which a woken thread need not
/// wait behind one that polls; kernels before 6.12 ignore that.
pub fn schedule_freely() {
    unpin();

    let size = size_of::<libc::sched_attr>() as u32;
    // SAFETY: the structure is plain numbers, and both calls are told its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_policy = libc::SCHED_OTHER as u32;
            (attributes.sched_priority, attributes.sched_runtime) = (0, 100_000);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Moves the calling thread to a CPU and keeps it there. Returns false if it may not run there.
pub fn pin_to(cpu: usize) -> bool {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).is_ok()
}

pub fn unpin() {
    // The kernel cuts this down to the CPUs of the cgroup.
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    let _ = sched_setaffinity(None, &all);
}

/// The calling thread's CPU, unless it has a priority with which it could keep others off that.
pub fn shareable_cpu() -> Option<usize> {
    // SAFETY: the call has no pointers.
    (unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER).then(sched_getcpu)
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

/// Tells the calling thread from all others that live, with no system call. It is never 0.
#[inline(always)]
pub fn token() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: each thread's control block begins with its own address.
    unsafe {
        let block;
        std::arch::asm!("mov {}, fs:0", out(reg) block, options(pure, nomem, nostack, preserves_flags));
        block
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it cannot fail.
    unsafe {
        libc::pthread_self() as usize
    }
}

/// Whether a thread is stopped by a signal, a debugger or either version of the cgroup freezer.
/// All of these take effect between system calls.
pub fn is_suspended(thread: u32) -> bool {
    match state_and_place(thread) {
        (Some('T' | 't'), _) => true,
        // The compiler may have folded the freezer's function into its caller.
        (Some('S' | 'D'), place) => {
            ["freezer_trap", "refrigerator", "get_signal"].iter().any(|name| place.contains(name))
        }
        _ => false,
    }
}

/// Whether a thread is surely not in the middle of a copy by system call. It may be asleep in a
/// signal handler, for instance.
pub fn is_at_rest(thread: u32) -> bool {
    // Only a page that another process must supply makes a copy sleep lightly.
    let awaits_page =
        |place: &str| ["request_wait", "fuse", "userfault"].iter().any(|name| place.contains(name));
    matches!(state_and_place(thread), (Some('S'), place) if !awaits_page(&place))
        || is_suspended(thread)
}

/// Its letter in `ps`, and the kernel's function in which it sleeps.
fn state_and_place(thread: u32) -> (Option<char>, ArrayString<64>) {
    let read = |file| read_start(format_args!("/proc/{thread}/{file}")).unwrap_or_default();
    (read("stat").rsplit_once(") ").and_then(|(_, state)| state.chars().next()), read("wchan"))
}

/// Time since some fixed moment.
#[inline]
pub fn now() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// How often the calling thread has lost its CPU while it could have gone on.
pub(crate) fn context_switches() -> libc::c_long {
    // SAFETY: the structure is plain numbers, and the call writes only within it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
}

/// Unlike libc's, this is no cancellation point. A signal may cut it short.
pub fn sleep(time: Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().unwrap_or_default());
}
