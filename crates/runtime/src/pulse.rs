//! What the program's threads and the engine tell each other about a shard.

use crate::member::Member;
use device::{Look, Shard};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(1);
/// Ticks stretch so that many timers take a bounded share of the time.
const TICK_PER_TIMER: Duration = Duration::from_micros(1);
/// A program that keeps finding completions waiting still lets packets in this often.
const POLLS_BETWEEN_TURNS: u32 = 128;
/// A program that has armed a queue and then polls in vain this often is not about to sleep.
const POLLS_AFTER_ARMING: u32 = 64;

/// Only the holder of the shard's lock changes these, apart from `tick_is_due`.
#[derive(Default)]
#[repr(align(128))]
pub struct Pulse {
    /// Counts the times that the program has done the shard's work.
    turns: AtomicU32,
    polls_since_turn: AtomicU32,
    vain_since_arming: AtomicU32,
    /// How many timers the last tick looked at.
    timers: AtomicU32,
    tick_is_due: AtomicBool,
    /// One more than the CPU on which the program has last ticked, if that is one to share.
    cpu: AtomicUsize,
    threads: Threads,
}

/// Other shards' threads read these, so they have a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Threads {
    /// The last to have polled or armed a queue.
    poller: AtomicUsize,
    /// One that has found its event without sleeping, and so will be back to do the work; or 0.
    brief_waiter: AtomicUsize,
}

#[inline(always)]
fn raise(count: &AtomicU32) -> u32 {
    let raised = count.load(Relaxed).wrapping_add(1);
    count.store(raised, Relaxed);
    raised
}

/// The program's side.
impl Pulse {
    /// Counts a poll by the calling thread. Returns whether it is high time for a turn.
    #[inline(always)]
    pub fn note_poll(&self) -> bool {
        self.claim();
        raise(&self.polls_since_turn) > POLLS_BETWEEN_TURNS
    }

    #[inline(always)]
    pub fn note_vain_poll(&self) {
        self.vain_since_arming
            .store(self.vain_since_arming.load(Relaxed).saturating_add(1), Relaxed);
    }

    /// Does the shard's work on the program's thread.
    #[inline(always)]
    pub fn take_turn(&self, shard: &mut Shard<Member>) -> bool {
        self.polls_since_turn.store(0, Relaxed);
        raise(&self.turns);
        if self.tick_is_due.load(Relaxed) && self.tick_is_due.swap(false, Relaxed) {
            self.tick(shard, os::thread::now());
            self.cpu.store(os::thread::shareable_cpu().map_or(0, |cpu| cpu + 1), Relaxed);
        }
        shard.progress(Look::Passing)
    }

    #[inline(always)]
    pub fn claim(&self) {
        if self.threads.poller.load(Relaxed) != os::thread::token() {
            self.threads.poller.store(os::thread::token(), Relaxed);
        }
    }

    /// Whether the calling thread is the one that looks after the shard.
    pub fn is_mine(&self) -> bool {
        let Threads { poller, brief_waiter } = &self.threads;
        [poller, brief_waiter].iter().any(|thread| thread.load(Relaxed) == os::thread::token())
    }

    pub fn has_brief_waiter(&self) -> bool {
        self.threads.brief_waiter.load(Relaxed) != 0
    }

    pub fn note_brief_wait(&self) {
        self.threads.brief_waiter.store(os::thread::token(), Relaxed);
    }

    /// The program may be about to sleep.
    pub fn note_rest(&self) {
        self.threads.brief_waiter.store(0, Relaxed);
        self.vain_since_arming.store(0, Relaxed);
    }
}

/// The engine's side.
impl Pulse {
    pub fn turns(&self) -> u32 {
        self.turns.load(Relaxed)
    }

    /// Whether a program that has polled just now is likely to poll again.
    pub fn can_be_relied_on(&self, shard: &Shard<Member>) -> bool {
        !shard.has_armed_cqs()
            || self.has_brief_waiter()
            || self.vain_since_arming.load(Relaxed) >= POLLS_AFTER_ARMING
    }

    pub fn program_cpu(&self) -> Option<usize> {
        self.cpu.load(Relaxed).checked_sub(1)
    }

    /// Has the program's next turn tick.
    pub fn ask_for_tick(&self) {
        self.tick_is_due.store(true, Relaxed);
    }

    pub fn tick(&self, shard: &mut Shard<Member>, now: Duration) {
        self.timers.store(shard.tick(now) as u32, Relaxed);
    }

    pub fn tick_interval(&self) -> Duration {
        TICK.max(TICK_PER_TIMER * self.timers.load(Relaxed))
    }
}
