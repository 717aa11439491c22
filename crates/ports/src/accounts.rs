//! What a lane counts, and how much more it may copy before it lets go of its lock.

use crate::home::Home;
use protocol::Lane;
use shm::{Meter, Table};
use wire::{Counter, Mtu};

/// One hold of a lock begins no copy after this many bytes, and no copy is longer.
pub const SHARE_OF_THE_LOCK: u32 = 8 << 20;

pub struct Accounts {
    pub home: &'static Home,
    pub lane: Lane,
    meters: Table<Meter>,
    bytes_left: u32,
}

impl Accounts {
    pub fn new(home: &'static Home, lane: Lane) -> Self {
        Self {
            home,
            lane,
            meters: home.arena.meters(home.member, lane),
            bytes_left: SHARE_OF_THE_LOCK,
        }
    }

    #[inline]
    pub fn count(&self, counter: Counter) {
        self.home.count(self.lane, counter);
    }

    /// Without the address space for it, traffic goes uncounted.
    #[inline(always)]
    fn meter(&mut self, index: u16) -> Option<&Meter> {
        self.meters.extend_to(usize::from(index) + 1).ok()?;
        self.meters.get(usize::from(index))
    }

    #[inline(always)]
    pub fn note_sent(&mut self, meter: u16, mtu: Mtu, length: u32) {
        if let Some(meter) = self.meter(meter) {
            meter.sent_packets.add(mtu.packets(length).into());
            meter.sent_bytes.add(length.into());
        }
    }

    /// For what has come back that no member counts as sent.
    #[inline]
    pub fn note_returned(&mut self, meter: u16, packets: u32, bytes: u32) {
        if let Some(meter) = self.meter(meter) {
            meter.returned_packets.add(packets.into());
            meter.returned_bytes.add(bytes.into());
        }
    }

    #[inline(always)]
    pub fn may_copy(&self) -> bool {
        self.bytes_left > 0
    }

    #[inline(always)]
    pub fn note_copied(&mut self, bytes: u32) {
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
    }

    #[inline(always)]
    pub fn renew_share(&mut self) {
        self.bytes_left = SHARE_OF_THE_LOCK;
    }
}
