//! What a port counts.

use super::Subnet;
use super::forwarding::{Hazard, Trace};
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Count {
    SentBytes,
    ReceivedBytes,
    SentPackets,
    ReceivedPackets,
    SentUnicast,
    ReceivedUnicast,
    SentMulticast,
    ReceivedMulticast,
    /// Packets that were to leave by a port that could not send them.
    Discards,
    /// Packets that a switch had no port for.
    RelayErrors,
    /// Packets refused for their P_Key.
    ConstraintErrors,
    LinkDowned,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counters([u64; Count::LinkDowned as usize + 1]);

impl Counters {
    pub fn add(&mut self, count: Count, amount: u64) {
        self[count] = self[count].saturating_add(amount);
    }

    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_add(other.0[index])))
    }
}

impl Index<Count> for Counters {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl IndexMut<Count> for Counters {
    fn index_mut(&mut self, count: Count) -> &mut u64 {
        &mut self.0[count as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl Traffic {
    #[must_use]
    pub(super) fn with_headers(self, bytes_each: usize) -> Self {
        let headers = self.packets.saturating_mul(bytes_each as u64);
        Self { bytes: self.bytes.saturating_add(headers), ..self }
    }
}

impl Subnet {
    /// Counts `traffic` at each port that it passed, and where it was lost.
    pub(super) fn count(&mut self, trace: &Trace, traffic: Traffic, multicast: bool) {
        use Count::*;
        let (sent_kind, received_kind) = match multicast {
            true => (SentMulticast, ReceivedMulticast),
            false => (SentUnicast, ReceivedUnicast),
        };
        for &(sender, receiver) in &trace.hops {
            for (port, bytes, packets, kind) in [
                (sender, SentBytes, SentPackets, sent_kind),
                (receiver, ReceivedBytes, ReceivedPackets, received_kind),
            ] {
                let counters = &mut self.port_mut(port).counters;
                counters.add(bytes, traffic.bytes);
                counters.add(packets, traffic.packets);
                counters.add(kind, traffic.packets);
            }
        }
        let (port, count) = match trace.end {
            Err((port, Hazard::PortNotReady)) => (port, Discards),
            Err((port, Hazard::NoEntry | Hazard::Loop)) => (port, RelayErrors),
            Ok(_) | Err((_, Hazard::WrongHost)) => return,
        };
        self.port_mut(port).counters.add(count, traffic.packets);
    }
}
