//! What a member counts for the daemon to read.
#![allow(unsafe_code)]

use super::{OwedAck, Shareable};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
pub use wire::Counter;

/// A number that one thread at a time raises and anyone reads.
#[repr(transparent)]
pub struct Tally(AtomicU64);

impl Tally {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Traffic on one route. Bytes are payload only.
#[repr(C)]
pub struct Meter {
    pub sent_packets: Tally,
    pub sent_bytes: Tally,
    /// What came back that no member counts as sent: from the network, or fetched directly.
    pub returned_packets: Tally,
    pub returned_bytes: Tally,
}

#[repr(C)]
pub struct Ledger {
    pub owed_ack: OwedAck,
    counters: [Tally; Counter::ALL.len()],
    meters: [Meter; 1 << u16::BITS],
}

// SAFETY: it holds only atomics.
unsafe impl Shareable for Ledger {}

impl Ledger {
    #[inline]
    pub fn counter(&self, counter: Counter) -> &Tally {
        &self.counters[counter as usize]
    }

    #[inline]
    pub fn meter(&self, index: u16) -> &Meter {
        &self.meters[usize::from(index)]
    }
}
