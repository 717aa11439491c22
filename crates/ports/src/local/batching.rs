//! When to look at a ring, and how much to take from it.
//!
//! A receiver that keeps up with a stream of small frames takes each slot's cache line away from
//! the sender just before that writes it, and its prefetcher takes the next few. Letting a group
//! gather first more than doubles the rate, and leaving a second one waiting adds half again.

use device::Look;
use shm::Inbox;

/// The frames that one link may deliver before the others, and the program, get their turn.
const BATCH: u32 = 64;
/// How many frames must wait, and how many are then taken. A stream climbs through these.
const GEARS: [(u32, u32); 3] = [(1, BATCH), (16, 16), (48, 24)];
/// It moves up after this many frames, with no pause and no request the other way.
const STREAM: i32 = 64;
/// If the next gear's groups never filled, as with a shallow queue, it must bring this many more.
const PENALTY: i32 = 2048;
/// Longer bodies keep the two ends far enough apart without the top gear.
const SMALL_BODY: usize = 384;
/// This many looks in vain are a pause: a few microseconds.
const PAUSE: u32 = 400;

#[derive(Debug, Default)]
pub struct Batching {
    gear: usize,
    /// The frames taken in this gear, less any penalty.
    run: i32,
    /// Whether a group has filled, in this gear and since the sender last waited.
    has_filled: bool,
    vain_looks: u32,
}

impl Batching {
    /// How many frames to take now, at most.
    #[inline(always)]
    pub fn quota(&mut self, inbox: &Inbox, look: Look) -> u32 {
        if self.gear == 0 || look == Look::Thorough {
            if inbox.has_frames(1) {
                return BATCH;
            }
        } else {
            let (needed, taken) = GEARS[self.gear];
            if inbox.has_frames(needed) {
                inbox.prefetch(taken);
                self.has_filled = true;
                return taken;
            } else if inbox.is_awaited() {
                if !std::mem::take(&mut self.has_filled) {
                    self.shift(self.gear - 1, PENALTY);
                }
                return BATCH;
            }
        }
        self.vain_looks += 1;
        if self.vain_looks == PAUSE {
            self.shift(0, if self.gear > 0 && !self.has_filled { PENALTY } else { 0 });
        }
        0
    }

    /// `bytes` is the length of their bodies.
    #[inline(always)]
    pub fn note_taken(&mut self, frames: u32, bytes: usize) {
        (self.run, self.vain_looks) = (self.run.saturating_add_unsigned(frames), 0);
        if self.run >= STREAM {
            let top = if bytes <= frames as usize * SMALL_BODY { 2 } else { 1 };
            if self.gear != top {
                self.shift(top.min(self.gear + 1), 0);
            }
        }
    }

    /// The frames that come next may be answers, or too long to be worth gathering.
    #[inline(always)]
    pub fn end_run(&mut self) {
        (self.gear, self.run) = (0, 0);
    }

    fn shift(&mut self, gear: usize, penalty: i32) {
        *self = Self { gear, run: -penalty, ..Self::default() };
    }
}
