//! Takes turns with a peer that shares this CPU and waits for writes by watching its memory.
//!
//! Such a program calls no verb while it waits, so it would keep the CPU for a whole time slice
//! after each of its own writes. The write is the only moment at which it can be made to yield.

use rustix::time::{ClockId, clock_gettime};
use shm::Lease;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Turns {
    /// When the last write was, to the scheduler's tick.
    tick: u64,
    /// How many copies the peer had made when last looked at.
    peer_copies: u32,
    taking_turns: bool,
}

impl Turns {
    /// Follows a write. `ours` is this member's lease, and `theirs` the peer's.
    #[inline]
    pub fn offer(&mut self, ours: &Lease, theirs: &Lease) {
        // Reading the peer's lease costs a cache miss, so it is done once a tick.
        let tick = clock_gettime(ClockId::MonotonicCoarse).tv_nsec as u64;
        if std::mem::replace(&mut self.tick, tick) == tick && !self.taking_turns {
            return;
        }
        let (cpu, copies) = (rustix::thread::sched_getcpu() as u32, theirs.takings());
        ours.cpu.store(cpu, Relaxed);
        let has_answered = std::mem::replace(&mut self.peer_copies, copies) != copies;
        self.taking_turns = has_answered && theirs.cpu.load(Relaxed) == cpu;
        if self.taking_turns {
            rustix::thread::sched_yield();
        }
    }
}
