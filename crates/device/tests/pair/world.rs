//! Two devices in memory, joined by a cable that loses packets, on a virtual clock.

use protocol::{
    DeviceDescription, Lane, MemberId, PortDescription, PortState, QpBlock, Subscription,
};
use shm::{Arena, Withdrawn};
use softhca_device::*;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use transport::{
    Arrival, AtomicOperation, Carrier, Packet, Patience, Payload, QueuePair, SourceTag, Span,
};
use wire::packet::Header;
use wire::{Address, Counter, Guid, Lid, LinkKind, Mtu, PKey, Pin, Qpn};

/// Each device's program has this much memory, at this address.
pub const MEMORY: usize = 1 << 20;
pub const BASE: u64 = 0x10_0000;
const SOURCE: SourceTag = SourceTag::of_port(1);
const STEP: Duration = Duration::from_micros(100);
/// A queue pair that has sent this many packets must let others have the lock.
const SHARE: usize = 8;

/// A lane of one of the two devices.
type Place = (usize, Lane);

#[derive(Default)]
pub struct Program {
    pub memory: Vec<u8>,
    pub events: Vec<Event>,
    pub causes: Vec<String>,
    pub plays_dead: bool,
    /// Its ports refuse to connect, or panic when they are to send.
    pub is_out_of_memory: bool,
    pub has_bug: bool,
    /// How often its ports have been asked about a queue pair's timer.
    pub timers_looked_at: u32,
    blocks: u16,
}

impl Program {
    pub fn at(&mut self, span: Span) -> &mut [u8] {
        &mut self.memory[(span.address - BASE) as usize..][..span.length as usize]
    }
}

pub struct State {
    pub now: Duration,
    pub programs: [Program; 2],
    /// The chance that a packet is lost, in percent.
    pub loss: u32,
    pub lost: u32,
    random: fastrand::Rng,
    directory: BTreeMap<Qpn, Place>,
    cable: BTreeMap<Place, VecDeque<Vec<u8>>>,
    wanting_ticks: BTreeSet<Place>,
}

/// One side's hold on the world. It serves as that device's host, ports and memory.
#[derive(Clone)]
pub struct Side {
    state: Arc<Mutex<State>>,
    place: Place,
}

impl Side {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn program<T>(&self, access: impl FnOnce(&mut Program) -> T) -> T {
        access(&mut self.state().programs[self.place.0])
    }
}

impl Host for Side {
    type Port = Self;
    type Memory = Self;

    fn now(&self) -> Duration {
        self.state().now
    }

    fn request_tick(&self, lane: Lane) {
        self.state().wanting_ticks.insert((self.place.0, lane));
    }

    fn count(&self, _: Lane, _: Counter) {}

    fn raise(&self, event: Event) {
        self.program(|program| program.events.push(event));
    }

    fn recall(&self, queue: softhca_device::Cookie) -> bool {
        self.program(|program| {
            let is_its = |event: &Event| *event == Event::Completion(queue);
            program.events.iter().rposition(is_its).map(|at| program.events.remove(at)).is_some()
        })
    }

    fn report(&self, cause: &str) {
        self.program(|program| program.causes.push(cause.to_owned()));
    }

    fn play_dead(&self) {
        self.program(|program| program.plays_dead = true);
    }

    fn memory(&self) -> Self {
        self.clone()
    }

    fn lane_limit(&self) -> usize {
        Lane::COUNT
    }

    fn open_port(&self, lane: Lane) -> Result<Self> {
        Ok(Self { state: self.state.clone(), place: (self.place.0, lane) })
    }

    fn refresh(&self) -> Option<DeviceDescription> {
        None
    }

    fn note_followed(&self, _: u64) {}

    fn resolve(&self, _: &Address) -> Result<Resolved> {
        Ok(<_>::default())
    }

    fn ask_about_xrc(&self, _: protocol::xrc::Request) -> Result<protocol::xrc::Reply> {
        unreachable!("no test here has an XRC domain")
    }

    fn take_qp_block(&self) -> Result<QpBlock> {
        self.program(|program| program.blocks += 1);
        Ok(QpBlock(self.program(|program| 2 * program.blocks) + self.place.0 as u16))
    }

    fn subscribe(&self, _: Subscription) -> Result {
        Ok(())
    }

    fn unsubscribe(&self, _: Subscription) {}

    fn pin(&self, _: Range<u64>, _: bool) -> Result<(Pin, bool)> {
        Ok((Pin::NONE, false))
    }

    fn watch_pin(&self, _: Pin, _: &'static std::sync::atomic::AtomicU64) {}

    fn unpin(&self, _: Pin) {}

    fn prefetch(&self, _: Range<u64>, _: bool) {}

    fn persist(&self, _: Range<u64>) {}
}

impl Memory for Side {
    fn begin_batch(&mut self) {}

    fn is_accessible(&mut self, _: Span, _: bool) -> bool {
        true
    }

    fn has_vanished(&self, _: Span) -> bool {
        false
    }

    fn note_traffic(&mut self, _: &Found<'_>, _: Span) -> u32 {
        0
    }

    fn locate(&mut self, _: Pin, memory: Range<u64>, found: &mut Vec<Range<u64>>) {
        found.push(memory);
    }

    fn steer_to(&mut self, _: u16) {}

    fn place(&mut self, mut bytes: &[u8], spans: &[Span]) {
        for &span in spans {
            let part = bytes.split_off(..span.length as usize).unwrap();
            self.program(|program| program.at(span).copy_from_slice(part));
        }
    }

    fn fetch(&mut self, span: Span, bytes: &mut [u8]) {
        self.program(|program| bytes.copy_from_slice(program.at(span)));
    }

    fn atomic(&mut self, span: Span, operation: AtomicOperation) -> u64 {
        let mut word = [0; 8];
        self.fetch(span, &mut word);
        let old = u64::from_ne_bytes(word);
        let new = match operation {
            AtomicOperation::CompareSwap { compare, .. } if old != compare => old,
            AtomicOperation::CompareSwap { swap: value, .. } | AtomicOperation::Store(value) => {
                value
            }
            AtomicOperation::FetchAdd(amount) => old.wrapping_add(amount),
        };
        self.place(&new.to_ne_bytes(), &[span]);
        old
    }
}

struct Outgoing<'a> {
    side: &'a Side,
    packets: usize,
}

impl Carrier for Outgoing<'_> {
    fn burst(&mut self, _: Mtu) -> u32 {
        1
    }

    fn send(&mut self, packet: &Packet<'_>) -> bool {
        if self.packets == SHARE {
            return false;
        }
        self.packets += 1;
        let (state, mut head) = (&mut *self.side.state(), [0; Header::MAX_LENGTH]);
        let length = packet.header.emit(&mut head);
        let mut bytes = head[..length].to_vec();
        for &span in packet.payload {
            bytes.extend_from_slice(state.programs[self.side.place.0].at(span));
        }
        match state.directory.get(&packet.header.destination) {
            Some(&place) if state.random.u32(..100) >= state.loss => {
                state.cable.entry(place).or_default().push_back(bytes)
            }
            _ => state.lost += 1,
        }
        true
    }
}

/// Nobody but a device copies to its memory.
pub enum Never {}

impl Revocation for Never {
    fn wait(self) {}
}

impl Port for Side {
    type Connection = ();
    type Revocation = Never;

    fn connect(&mut self, _: &mut (), ends: Option<Ends>) -> Result<PeerAddress> {
        require!(!self.program(|program| program.is_out_of_memory), NOMEM, "out of memory");
        self.state().directory.extend(ends.map(|ends| (ends.own, self.place)));
        Ok(PeerAddress { source: SOURCE, lid: Lid::default() })
    }

    fn transmit(
        &mut self,
        _: &mut (),
        qp: &mut QueuePair,
        resources: &mut impl transport::Device,
        _: (&mut Allowance, bool),
    ) -> Sent {
        assert!(!self.program(|program| program.has_bug), "this panic is the test's");
        let finished = qp.transmit(resources, &mut Outgoing { side: self, packets: 0 });
        if finished { Sent::WhatItCould } else { Sent::Part }
    }

    fn receive(&mut self, _: Look, sink: &mut impl Sink) -> bool {
        let mut packets = self.state().cable.remove(&self.place).unwrap_or_default();
        let has_packets = !packets.is_empty();
        while let Some(bytes) = packets.front() {
            let (ref header, payload) = Header::parse(bytes).unwrap();
            let arrival = Arrival::connected(header, Payload::Carried(payload), (SOURCE, None));
            if sink.deliver(&arrival) == Delivery::Later {
                self.state().cable.insert(self.place, packets);
                break;
            }
            packets.pop_front();
        }
        has_packets
    }

    fn patience(&mut self, _: &mut (), _: &QueuePair, _: Duration) -> Patience {
        self.program(|program| program.timers_looked_at += 1);
        Patience::Full
    }

    fn revoke(&mut self, _: Withdrawn, _: &mut Vec<Never>) {}

    fn describe(&mut self, _: &()) -> &'static str {
        "cable"
    }
}

pub struct World {
    pub devices: [Device<Side>; 2],
    state: Arc<Mutex<State>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let programs = [(); 2].map(|()| {
            let mut memory = vec![0; MEMORY];
            random.fill(&mut memory);
            Program { memory, ..Program::default() }
        });
        let state = Arc::new(Mutex::new(State {
            now: Duration::ZERO,
            programs,
            loss: 0,
            lost: 0,
            random,
            directory: BTreeMap::new(),
            cable: BTreeMap::new(),
            wanting_ticks: BTreeSet::new(),
        }));
        let devices = [0, 1].map(|side| {
            let host = Side { state: state.clone(), place: (side, Lane(0)) };
            Device::new(host, tables(), [1, 2, 3, 4, 5], (0, description()))
        });
        Self { devices, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Delivers packets and moves the clock. A shard gets only the ticks that it has asked for.
    pub fn step(&self) {
        self.state().now += STEP;
        let now = self.state().now;
        assert!(now < Duration::from_secs(20), "the devices are stuck");
        for (side, device) in self.devices.iter().enumerate() {
            for lane in device.lanes() {
                let Ok(mut shard) = device.lock(lane) else { continue };
                let has_asked = self.state().wanting_ticks.remove(&(side, lane));
                if has_asked || shard.next_deadline().is_some_and(|deadline| deadline <= now) {
                    shard.set_ticking(false);
                    shard.tick(now);
                }
                shard.progress(Look::Thorough);
            }
        }
    }
}

fn tables() -> Tables {
    let (arena, member) = (Arena::create().unwrap(), MemberId(1));
    Tables {
        fabric: arena.fabric_page().unwrap().leak(),
        qps: arena.qp_records(member).leak().unwrap(),
        keys: arena.key_records(member).leak().unwrap(),
        key_header: &arena.board(member).unwrap().leak().keys,
    }
}

fn description() -> DeviceDescription {
    let port = PortDescription {
        link: LinkKind::InfiniBand,
        state: PortState::Active,
        physical_state: 5,
        mtu: Mtu::from_code(5).unwrap(),
        lid: Lid::default(),
        lid_mask_count: 0,
        sm_lid: Lid::default(),
        sm_service_level: 0,
        subnet_timeout: 0,
        capability_mask: 0,
        width: 0,
        speed: 0,
        pkeys: vec![PKey::DEFAULT],
        gids: Vec::new(),
    };
    DeviceDescription { node_guid: Guid(1), system_image_guid: Guid(1), ports: vec![port] }
}
