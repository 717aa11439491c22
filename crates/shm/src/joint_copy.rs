//! Lets two processes share one long copy between them.
//!
//! The leader offers the copy in pieces and takes them from the front. Its peer, if it has
//! nothing better to do, takes them from the back. So each core keeps the same memory in its cache,
//! and the leader never waits for a peer that does not come.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

#[repr(C, align(128))]
pub struct JointCopy {
    /// The pieces that nobody has taken.
    open: AtomicU64,
    /// All pieces from the end of this range on have been copied by the helper.
    unfinished: AtomicU64,
    /// What the leader says about the copy. They change only while no piece is open.
    terms: [AtomicU64; Self::TERMS],
}

/// A range of the pieces of one offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pieces {
    offer: u32,
    first: u16,
    end: u16,
}

impl Pieces {
    #[inline(always)]
    fn from_word(word: u64) -> Self {
        Self { offer: (word >> 32) as u32, first: (word >> 16) as u16, end: word as u16 }
    }

    fn word(self) -> u64 {
        u64::from(self.offer) << 32 | u64::from(self.first) << 16 | u64::from(self.end)
    }

    /// The piece that a helper would take.
    pub fn last(self) -> u16 {
        self.end - 1
    }
}

/// The leader's side.
impl JointCopy {
    pub const TERMS: usize = 4;

    /// The previous offer must be closed.
    pub fn offer(&self, terms: [u64; Self::TERMS], count: u16) {
        let offer = Pieces::from_word(self.open.load(Relaxed)).offer.wrapping_add(1);
        for (place, word) in self.terms.iter().zip(terms) {
            place.store(word, Release);
        }
        let pieces = Pieces { offer, first: 0, end: count };
        self.unfinished.store(pieces.word(), Relaxed);
        self.open.store(pieces.word(), Release);
    }

    pub fn take_first(&self) -> Option<u16> {
        loop {
            let pieces = self.open()?;
            if replace(&self.open, pieces, Pieces { first: pieces.first + 1, ..pieces }) {
                return Some(pieces.first);
            }
        }
    }

    /// Returns the first piece that the helper has taken, or the count if it took none.
    pub fn close(&self) -> u16 {
        while self.take_first().is_some() {}
        Pieces::from_word(self.open.load(Relaxed)).end
    }

    /// The piece from which on the helper has copied all.
    pub fn finished_from(&self) -> u16 {
        Pieces::from_word(self.unfinished.load(Acquire)).end
    }
}

/// The helper's side.
impl JointCopy {
    #[inline(always)]
    pub fn open(&self) -> Option<Pieces> {
        Some(Pieces::from_word(self.open.load(Acquire))).filter(|open| open.first < open.end)
    }

    /// They are those of the offer that was seen open if a piece of it can be taken afterwards.
    pub fn terms(&self) -> [u64; Self::TERMS] {
        self.terms.each_ref().map(|word| word.load(Acquire))
    }

    /// Fails if the leader has taken a piece since `seen`.
    pub fn take_last(&self, seen: Pieces) -> bool {
        replace(&self.open, seen, Pieces { end: seen.last(), ..seen })
    }

    /// Has no effect once an earlier piece has failed, or the leader has gone on to another offer.
    pub fn finish_last(&self, seen: Pieces) {
        let before = Pieces { first: 0, ..seen };
        replace(&self.unfinished, before, Pieces { end: seen.last(), ..before });
    }
}

fn replace(word: &AtomicU64, old: Pieces, new: Pieces) -> bool {
    word.compare_exchange(old.word(), new.word(), AcqRel, Relaxed).is_ok()
}
