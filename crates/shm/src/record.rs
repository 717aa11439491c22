//! An entry of a member's tables of keys and of queue pairs.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU64, fence};

/// A few words that their owner publishes and its peers read without a lock.
#[repr(C, align(64))]
pub struct Record {
    /// Differs with each publication, and is 0 between them.
    stamp: AtomicU64,
    words: [AtomicU64; Self::WORDS],
    /// A word outside the publication, which a peer may change too.
    pub cursor: AtomicU64,
    /// Another, which only the owner changes.
    pub flags: AtomicU64,
}

impl Record {
    pub const WORDS: usize = 5;

    pub fn publish(&self, stamp: u64, words: [u64; Self::WORDS]) {
        self.withdraw();
        fence(Release);
        for (place, word) in self.words.iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.stamp.store(stamp, Release);
    }

    pub fn withdraw(&self) {
        self.stamp.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(SeqCst)
    }

    /// The stamp and words, unless they are withdrawn or changing.
    #[inline(always)]
    pub fn read(&self) -> Option<(u64, [u64; Self::WORDS])> {
        let stamp = self.stamp();
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (stamp != 0 && stamp == self.stamp.load(Relaxed)).then_some((stamp, words))
    }
}
