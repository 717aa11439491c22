//! How a thread waits without sleeping.
//!
//! What it waits for may need its CPU. But a yield that nobody wants only delays the next look, and
//! one that a busy thread takes costs a whole time slice. So each thread notes who took its last
//! yield, and every wait in softhca goes by that.

use crate::thread::{context_switches, now};
use rustix::thread::{Timespec, nanosleep, sched_getcpu, sched_yield};
use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// No other thread can have run in less than this.
const SHORTEST_TURN: Duration = Duration::from_nanos(1500);
const LONGEST_TURN: Duration = Duration::from_micros(500);
/// Counting context switches costs a system call, so it is done for only one yield in this many.
const YIELDS_PER_COUNT: u32 = 16;
/// After a greedy thread has taken the CPU, there is no lingering for this long.
const CROWDED_FOR: Duration = Duration::from_millis(100);

/// Who took the CPU when it was offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taker {
    Nobody,
    /// A thread that gave it back soon, as another poller does.
    Polite,
    /// One that keeps it for whole time slices.
    Greedy,
}

#[derive(Clone, Copy)]
struct Yields {
    last_taker: Taker,
    /// How many in a row have taken long enough for a polite turn.
    slow: u32,
    /// They do so by themselves where system calls are dear, as under emulation.
    are_slow_anyway: bool,
    crowded_until: Duration,
}

thread_local! {
    static YIELDS: Cell<Yields> = const {
        let crowded_until = Duration::ZERO;
        Cell::new(Yields { last_taker: Taker::Polite, slow: 0, are_slow_anyway: false, crowded_until })
    };
}

/// When a polling thread of this process last offered a CPU, in nanoseconds. Distant CPUs share an entry.
#[repr(align(128))]
struct LastOffer(AtomicU64);

fn last_offer() -> &'static AtomicU64 {
    static OFFERS: [LastOffer; 64] = [const { LastOffer(AtomicU64::new(0)) }; _];
    &OFFERS[sched_getcpu() % OFFERS.len()].0
}

#[inline]
pub fn last_taker() -> Taker {
    YIELDS.get().last_taker
}

/// Yields, and notes who took the CPU.
pub fn offer_cpu() {
    let mut yields = YIELDS.get();
    let switches = (yields.slow % YIELDS_PER_COUNT == 1).then(context_switches);
    let before = now();
    sched_yield();
    let away = now() - before;
    // Many polite turns in a row are no greedy one.
    let is_greedy = away >= LONGEST_TURN
        && before + away >= Duration::from_nanos(last_offer().load(Relaxed)) + LONGEST_TURN;
    if let Some(switches) = switches {
        yields.are_slow_anyway = away >= SHORTEST_TURN && context_switches() == switches;
    }
    yields.slow = if away < SHORTEST_TURN { 0 } else { yields.slow.wrapping_add(1) };
    yields.last_taker = if is_greedy {
        yields.crowded_until = before + away + CROWDED_FOR;
        Taker::Greedy
    } else if away < SHORTEST_TURN || yields.are_slow_anyway {
        Taker::Nobody
    } else {
        Taker::Polite
    };
    YIELDS.set(yields);
}

/// As [`offer_cpu`], for one of the program's threads, which may take turns with many others.
pub fn pass_cpu_on() {
    last_offer().store(now().as_nanos() as u64, Relaxed);
    offer_cpu();
}

/// When to stop looking for work and sleep, if `moment` would do on a CPU of one's own.
///
/// Waking a thread on an idle CPU is slow, so lingering pays there. Beside a thread that keeps its
/// CPU a yield costs a time slice, while a sleeper gets the CPU back at once.
pub fn end_of_lingering(time: Duration, moment: Duration) -> Duration {
    if is_crowded(time) { time } else { time + moment }
}

/// Whether a greedy thread has lately taken the calling thread's CPU.
pub fn is_crowded(time: Duration) -> bool {
    time < YIELDS.get().crowded_until
}

/// Repeats `attempt` for a moment, in the hope of sparing the caller a sleep.
pub fn linger<T>(moment: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let end = end_of_lingering(now(), moment);
    while now() < end {
        if let Some(result) = attempt() {
            return Some(result);
        }
        offer_cpu();
    }
    None
}

/// Waits for something that nobody will announce. `is_over` learns whether the wait has become a
/// long one, and so whether dearer checks are worth making.
pub fn until(mut is_over: impl FnMut(bool) -> bool) {
    const YIELDS_BEFORE_SLEEPING: u32 = 100;
    for _ in 0..YIELDS_BEFORE_SLEEPING {
        if is_over(false) {
            return;
        }
        sched_yield();
    }
    loop {
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 100_000 });
        if is_over(true) {
            return;
        }
    }
}
