//! A list that any process can add to without a lock.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64};

/// Words other than 0, each in the lowest place that was free.
#[repr(C, align(128))]
pub struct Roster<const N: usize> {
    /// No place from here on has ever been taken.
    used: AtomicU32,
    places: [AtomicU64; N],
}

impl<const N: usize> Roster<N> {
    /// Returns the word's place, unless all are taken.
    pub fn add(&self, word: u64) -> Option<usize> {
        let take = |place: &AtomicU64| {
            place.load(Relaxed) == 0 && place.compare_exchange(0, word, SeqCst, Relaxed).is_ok()
        };
        let index = self.places.iter().position(take)?;
        self.used.fetch_max(index as u32 + 1, SeqCst);
        Some(index)
    }

    pub fn remove(&self, index: usize) {
        self.places[index].store(0, Release);
    }

    pub fn get(&self, index: usize) -> Option<u64> {
        Some(self.places[index].load(Acquire)).filter(|&word| word != 0)
    }

    /// The words and their places.
    pub fn iter(&self) -> impl Iterator<Item = (usize, u64)> {
        (0..self.used.load(SeqCst) as usize).filter_map(|index| Some((index, self.get(index)?)))
    }
}
