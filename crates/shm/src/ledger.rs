//! What a member writes down for the daemon to read.

use crate::owed_ack::OwedAck;
use crate::roster::Roster;
use protocol::Lane;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use wire::Counter;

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

#[repr(C, align(128))]
struct Counters([Tally; Counter::ALL.len()]);

#[repr(C)]
pub struct Ledger {
    pub owed_ack: OwedAck,
    counters: [Counters; Lane::COUNT],
    /// For each of the member's channels, by number: the id of the member that it leads to.
    pub channels: Roster<{ Self::CHANNELS }>,
}

impl Ledger {
    pub const CHANNELS: usize = 1 << u16::BITS;

    #[inline]
    pub fn counter(&self, lane: Lane, counter: Counter) -> &Tally {
        &self.counters[lane.index()].0[counter as usize]
    }
}
