//! When a thread that waits by polling should offer its CPU to others.
//!
//! What it waits for may need that CPU. But a yield that nobody wants only delays the next look,
//! and one that a busy thread takes costs a whole time slice.
#![allow(unsafe_code)]

use crate::thread::now;
use std::time::Duration;

/// No other thread can have run in less than this.
const SHORTEST_TURN: Duration = Duration::from_nanos(1500);
const LONGEST_TURN: Duration = Duration::from_micros(200);
/// Counting context switches costs a system call, so it is done for only one yield in this many.
const YIELDS_PER_COUNT: u32 = 16;

/// Who took the CPU when it was offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Taker {
    Nobody,
    /// A thread that gave it back soon, as another poller does.
    #[default]
    Polite,
    /// One that keeps it for whole time slices.
    Greedy,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Courtesy {
    pub last_taker: Taker,
    /// How many yields in a row have taken long enough for a polite turn.
    slow_yields: u32,
    /// They do so by themselves where system calls are dear, as under emulation.
    is_slow_anyway: bool,
}

impl Courtesy {
    /// Yields, and notes who took the CPU.
    pub fn offer_cpu(&mut self) {
        let switches = (self.slow_yields % YIELDS_PER_COUNT == 1).then(context_switches);
        let before = now();
        rustix::thread::sched_yield();
        let away = now() - before;
        if let Some(switches) = switches {
            self.is_slow_anyway = away >= SHORTEST_TURN && context_switches() == switches;
        }
        self.slow_yields = if away < SHORTEST_TURN { 0 } else { self.slow_yields.wrapping_add(1) };
        self.last_taker = if away >= LONGEST_TURN {
            Taker::Greedy
        } else if away < SHORTEST_TURN || self.is_slow_anyway {
            Taker::Nobody
        } else {
            Taker::Polite
        };
    }
}

/// How often the calling thread has lost its CPU while it could have gone on.
fn context_switches() -> libc::c_long {
    // SAFETY: the structure is plain numbers, and the call writes only within it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
}
