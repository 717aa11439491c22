//! Tells a stream of one-sided requests from single ones.
//!
//! A system call is the quickest way for one request, but two cores that copy through the ring
//! move many more, unless the requests are long and the memory is on huge pages.

use os::thread::now;
use shm::ring::LONGEST_BODY;
use std::time::Duration;

/// Requests that follow each other this closely are a stream.
const GAP: Duration = Duration::from_nanos(700);
/// A program that waits for each completion gains nothing from the ring.
const DEPTH: u32 = 3;
/// The weight of recent requests at which a stream is better off in the ring.
const WEIGHT: u32 = 16;

#[derive(Default)]
pub struct Stream {
    weight: u32,
    /// When the last request was done with, and how many frames had been pushed by then.
    last: (Duration, u32),
}

impl Stream {
    /// In a stream over many queue pairs each has only one request `unpolled`, but the ring is busy.
    #[inline]
    pub fn is_possible(&self, unpolled: u32, ring_is_busy: bool) -> bool {
        unpolled >= DEPTH || self.weight >= WEIGHT && ring_is_busy
    }

    /// Counts a request, and returns whether it is part of a stream.
    pub fn note(&mut self, length: u32, pushed: u32) -> bool {
        let now = now();
        let (then, pushed_then) = std::mem::replace(&mut self.last, (now, pushed));
        let own_frames = 1 + length / LONGEST_BODY;
        let pipelined = self.weight >= WEIGHT && pushed.wrapping_sub(pushed_then) > 2 * own_frames;
        // A long copy empties the caches, so the program is slower to post the next request.
        self.weight = if now - then < GAP * own_frames || pipelined {
            (self.weight + own_frames).min(2 * WEIGHT)
        } else {
            self.weight / 2
        };
        self.weight >= WEIGHT
    }

    /// The time that a copy has taken is no gap.
    pub fn note_copied(&mut self) {
        self.last.0 = now();
    }
}
