//! Sums what members count in their ledgers, so that it outlives them.

use crate::journal::Journal;
use crate::ports::Ports;
use protocol::{Lane, MemberId, NodeId, Reach};
use rustc_hash::FxHashMap;
use shm::{Arena, Ledger, Meter, Segment, Table};
use std::ops::{AddAssign, Sub};
use std::rc::Rc;
use wire::packet::Header;
use wire::roce::Envelope;
use wire::{Address, Counter, GlobalRoute};

/// An amount of traffic. Bytes are payload only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    pub packets: u64,
    pub bytes: u64,
}

impl AddAssign for Volume {
    fn add_assign(&mut self, other: Self) {
        self.packets = self.packets.wrapping_add(other.packets);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}

impl Sub for Volume {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            packets: self.packets.wrapping_sub(earlier.packets),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PortTraffic {
    pub sent: Volume,
    pub received: Volume,
}

type Counts = [u64; Counter::ALL.len()];

/// Everything counted since the fabric started, up to each account's last settlement.
pub struct Totals {
    journal: Rc<Journal>,
    ports: FxHashMap<(NodeId, u8), PortTraffic>,
    counts: FxHashMap<NodeId, Counts>,
}

impl Totals {
    pub fn new(journal: Rc<Journal>) -> Self {
        Self { journal, ports: FxHashMap::default(), counts: FxHashMap::default() }
    }

    pub fn port(&self, node: NodeId, port: u8) -> PortTraffic {
        let mut traffic = self.journal.traffic(node, port);
        if let Some(data) = self.ports.get(&(node, port)) {
            traffic.sent += data.sent;
            traffic.received += data.received;
        }
        traffic
    }

    pub fn count(&self, node: NodeId, counter: Counter) -> u64 {
        self.counts.get(&node).map_or(0, |counts| counts[counter as usize])
    }

    fn add_traffic(&mut self, node: NodeId, port: u8, sent: Volume, received: Volume) {
        let traffic = self.ports.entry((node, port)).or_default();
        traffic.sent += sent;
        traffic.received += received;
    }

    pub fn add_count(&mut self, node: NodeId, counter: Counter, amount: u64) {
        self.counts.entry(node).or_insert([0; _])[counter as usize] += amount;
    }
}

struct Reading {
    address: Address,
    /// The port of this fabric that the address last led to.
    destination: Option<(NodeId, u8)>,
    sent: Volume,
    returned: Volume,
}

/// A member's ledger, and how much of it is already in the totals.
pub struct Account {
    ledger: Segment<Ledger>,
    /// For each lane.
    tables: Vec<Table<Meter>>,
    counts: Counts,
    meters: FxHashMap<Address, u16>,
    readings: Vec<Reading>,
}

impl Account {
    pub fn new(arena: &Arena, member: MemberId) -> rustix::io::Result<Self> {
        Ok(Self {
            ledger: arena.ledger(member)?,
            tables: (0..Lane::COUNT as u8).map(|lane| arena.meters(member, Lane(lane))).collect(),
            counts: [0; _],
            meters: FxHashMap::default(),
            readings: Vec::new(),
        })
    }

    /// The members that its channels lead to.
    pub fn receivers(&self) -> impl Iterator<Item = MemberId> {
        self.ledger.channels.iter().map(|(_, member)| MemberId(member as u32))
    }

    pub fn owed_ack(&self) -> Option<(Envelope, Header)> {
        self.ledger.owed_ack.read()
    }

    /// The meter for traffic to `address`. When all are taken, new addresses share the last.
    pub fn meter(&mut self, address: &Address, reach: &Reach) -> u16 {
        // These fields do not choose the way, and a program may vary them without end.
        let global = address.global.map(|global| GlobalRoute {
            flow_label: 0,
            hop_limit: 0,
            traffic_class: 0,
            ..global
        });
        let address = Address { static_rate: 0, global, ..*address };
        let meter = match (self.meters.get(&address), u16::try_from(self.readings.len())) {
            (Some(&meter), _) => meter,
            (None, Err(_)) => return u16::MAX,
            (None, Ok(meter)) => {
                let (sent, returned) = Default::default();
                self.readings.push(Reading { address, destination: None, sent, returned });
                self.meters.insert(address, meter);
                meter
            }
        };
        self.readings[usize::from(meter)].destination = match *reach {
            Reach::Port { node, port } => Some((node, port)),
            _ => None,
        };
        meter
    }

    pub fn traffic(&self) -> PortTraffic {
        let mut traffic = PortTraffic::default();
        for reading in &self.readings {
            traffic.sent += reading.sent;
            traffic.received += reading.returned;
        }
        traffic
    }

    /// Moves what the member has counted in its `lanes` since last time into `totals` and `ports`.
    pub fn settle(
        &mut self,
        node: NodeId,
        lanes: impl Iterator<Item = Lane> + Clone,
        totals: &mut Totals,
        ports: &mut dyn Ports,
    ) {
        for (&counter, seen) in Counter::ALL.iter().zip(&mut self.counts) {
            let count: u64 =
                lanes.clone().map(|lane| self.ledger.counter(lane, counter).get()).sum();
            if count != *seen {
                totals.add_count(node, counter, count.saturating_sub(*seen));
                *seen = count;
            }
        }
        let tables = &mut self.tables[..lanes.count()];
        if tables.iter_mut().any(|table| table.extend_to(self.readings.len()).is_err()) {
            // The meters keep their counts for the next try.
            return;
        }
        for (index, reading) in self.readings.iter_mut().enumerate() {
            let (mut sent, mut returned) = (Volume::default(), Volume::default());
            for meter in tables.iter().map(|table| &table[index]) {
                sent += Volume { packets: meter.sent_packets.get(), bytes: meter.sent_bytes.get() };
                returned += Volume {
                    packets: meter.returned_packets.get(),
                    bytes: meter.returned_bytes.get(),
                };
            }
            let (sent, returned) = (sent - reading.sent, returned - reading.returned);
            if (sent, returned) == Default::default() {
                continue;
            }
            reading.sent += sent;
            reading.returned += returned;
            totals.add_traffic(node, reading.address.port, sent, returned);
            if let Some((peer, port)) = reading.destination {
                totals.add_traffic(peer, port, returned, sent);
            }
            ports.carry(node, &reading.address, sent, returned);
        }
    }
}
