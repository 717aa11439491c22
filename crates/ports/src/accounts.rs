//! What a lane counts.

use crate::home::Home;
use protocol::Lane;
use shm::{Meter, Table};
use wire::{Counter, Mtu};

pub struct Accounts {
    pub home: &'static Home,
    pub lane: Lane,
    meters: Table<Meter>,
}

impl Accounts {
    pub fn new(home: &'static Home, lane: Lane) -> Self {
        Self { home, lane, meters: home.arena.meters(home.member, lane) }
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
}
