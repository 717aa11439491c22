//! When to look at a ring, and how much to take from it.
//!
//! A receiver that keeps up with a stream of small frames takes each slot's cache line away from
//! the sender just before that writes it. Letting a group gather first more than doubles the rate.

use host::shared::Inbox;

/// The frames that one link may deliver before the others, and the program, get their turn.
const BATCH: u32 = 64;
const GROUP: u32 = 16;
/// This many frames in a row, with no pause and no request the other way, are a stream.
const STREAM: i32 = 64;
/// A stream whose groups never fill, such as a shallow queue's, must first bring this many more.
const PENALTY: i32 = 2048;
/// This many looks in vain are a pause: a few microseconds.
const PAUSE: u32 = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// Nothing may be left waiting.
    Thorough,
    /// Another look follows soon.
    Passing,
}

#[derive(Debug, Default)]
pub struct Pace {
    run: i32,
    vain_looks: u32,
}

impl Pace {
    /// How many frames to take now, at most.
    #[inline(always)]
    pub fn quota(&mut self, inbox: &Inbox, look: Look) -> u32 {
        if self.run >= STREAM && look == Look::Passing {
            if inbox.has_frames(GROUP) {
                inbox.prefetch(GROUP);
                return GROUP;
            }
        } else if inbox.has_frames(1) {
            return BATCH;
        }
        self.vain_looks += 1;
        if self.vain_looks == PAUSE {
            let never_filled = (STREAM..STREAM + BATCH as i32).contains(&self.run);
            *self = Self { run: if never_filled { -PENALTY } else { 0 }, vain_looks: 0 };
        }
        0
    }

    #[inline(always)]
    pub fn note_taken(&mut self, frames: u32) {
        *self = Self { run: self.run.saturating_add_unsigned(frames), vain_looks: 0 };
    }

    /// The frames that come next may be answers, or too long to be worth gathering.
    #[inline(always)]
    pub fn end_run(&mut self) {
        self.run = 0;
    }
}
