//! Two queue pairs joined by an unkind network, on a virtual clock.

use softhca_transport::*;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;
use wire::packet::{Header, Operation};
use wire::{Counter, Key, Mtu, PKey, Psn, Qpn};

pub const KEY: Key = Key(0x4242);
pub const BASE: u64 = 0x10_0000;
const SOURCE: SourceTag = SourceTag::of_port(1);
const STEP: Duration = Duration::from_micros(50);

/// One region of plain memory, and a record of what the queue pair has reported.
pub struct Machine {
    pub memory: Vec<u8>,
    pub completions: Vec<Completion>,
    pub events: Vec<QpEvent>,
}

impl Machine {
    fn at(&mut self, span: Span) -> &mut [u8] {
        &mut self.memory[(span.address - BASE) as usize..][..span.length as usize]
    }
}

impl Device for Machine {
    fn region(&mut self, key: Key) -> Option<Region> {
        let (access, length) = (Access::WRITING | Access::REMOTE_READ, self.memory.len() as u64);
        let kind = RegionKind::Memory;
        (key == KEY).then_some(Region {
            kind,
            pd: Pd(0),
            access,
            iova: BASE,
            length,
            address: BASE,
            pin: wire::Pin::NONE,
            cpu: None,
        })
    }

    fn is_accessible(&mut self, _: Span, _: bool) -> bool {
        true
    }

    fn has_vanished(&self, _: Span) -> bool {
        false
    }

    fn is_unattended(&self) -> bool {
        true
    }

    fn note_traffic(&mut self, _: Key, _: Span) {}

    fn steer_to(&mut self, _: u16) {}

    fn place(&mut self, mut bytes: &[u8], spans: &[Span]) {
        for &span in spans {
            self.at(span).copy_from_slice(bytes.split_off(..span.length as usize).unwrap());
        }
        assert!(bytes.is_empty());
    }

    fn fetch(&mut self, span: Span, bytes: &mut [u8]) {
        bytes.copy_from_slice(self.at(span));
    }

    fn atomic(&mut self, word: Span, operation: AtomicOperation) -> u64 {
        let word = self.at(word);
        let old = u64::from_ne_bytes(word.try_into().unwrap());
        let new = match operation {
            AtomicOperation::CompareSwap { compare, swap } if old == compare => swap,
            AtomicOperation::CompareSwap { .. } => old,
            AtomicOperation::FetchAdd(amount) => old.wrapping_add(amount),
            AtomicOperation::Store(value) => value,
        };
        word.copy_from_slice(&new.to_ne_bytes());
        old
    }

    fn persist(&mut self, _: Qpn, _: wire::Pin, _: std::ops::Range<u64>) {}

    fn bind(&mut self, _: &Bind, _: Pd, _: Qpn) -> Result<(), String> {
        Err("no windows here".into())
    }

    fn invalidate(&mut self, _: Key, _: Pd, _: Qpn) -> Result<(), String> {
        Err("no windows here".into())
    }

    fn find_shared_queue(&self, _: Xrcd, _: u32) -> Option<SrqBinding> {
        None
    }

    fn lend_shared_receive(&mut self, _: Srq, _: &mut ReceiveQueue) -> bool {
        false
    }

    fn complete(&mut self, _: Cq, completion: Completion) {
        self.completions.push(completion);
    }

    fn unpolled(&self, _: Cq) -> u32 {
        0
    }

    fn raise(&mut self, _: Qpn, event: QpEvent) {
        self.events.push(event);
    }

    fn count(&mut self, _: Counter) {}
}

/// What the network does. The chances are in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: u32,
    pub duplication: u32,
    pub reordering: u32,
    /// The chance that the carrier has no room, and that a loan cannot be fetched.
    pub refusal: u32,
    /// The chance that a long packet travels whole, as it does through shared memory. Half of
    /// those that can be lent are.
    pub whole: u32,
}

struct Outgoing<'a> {
    packets: Vec<(Header, Vec<Span>)>,
    window: &'a mut CongestionWindow,
    random: &'a mut fastrand::Rng,
    refusal: u32,
    now: Duration,
}

impl Carrier for Outgoing<'_> {
    fn burst(&mut self, _: Mtu) -> u32 {
        5
    }

    fn read_burst(&self, _: Mtu) -> u32 {
        7
    }

    fn window(&self) -> u32 {
        self.window.room()
    }

    fn launched(&mut self, packets: u32) {
        self.window.launch(packets, || self.now);
    }

    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let room = self.random.u32(..100) >= self.refusal;
        self.packets.extend(room.then(|| (*packet.header, packet.payload.to_vec())));
        room
    }
}

/// Stands for the memory of a packet's sender, which starts at [`BASE`].
struct Lender<'a> {
    bytes: &'a [u8],
    /// What was asked for, and where it was to go.
    fetched: RefCell<Option<(Span, Vec<Span>)>>,
    refuses: bool,
}

impl Borrower for Lender<'_> {
    fn fetch(&self, from: Span, to: &[Span]) -> bool {
        self.fetched.replace(Some((from, to.to_vec())));
        !self.refuses
    }
}

pub struct End {
    pub qp: QueuePair,
    pub machine: Machine,
    window: CongestionWindow,
    in_flight: u32,
}

impl End {
    /// `psns` are the one that it sends first and the one that it expects.
    pub fn new(
        kind: QpKind,
        memory: Vec<u8>,
        psns: (Psn, Psn),
        adjust: impl FnOnce(&mut Attributes),
    ) -> Self {
        let capacities = Capacities {
            max_send_wr: 256,
            max_recv_wr: 256,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 0,
        };
        let (pd, cq, receives) = (Pd(0), Cq(0), Receives::Own);
        let config = QpConfig {
            kind,
            pd,
            send_cq: cq,
            recv_cq: cq,
            receives,
            capacities,
            bulkiest: <_>::default(),
            signal_all: true,
        };
        let mut qp = QueuePair::new(Qpn::new(17), config).unwrap();
        let mut machine = Machine { memory, completions: Vec::new(), events: Vec::new() };
        let mut attributes = Attributes {
            access: Access::WRITING | Access::REMOTE_READ,
            dest_qp: qp.number(),
            sq_psn: psns.0,
            rq_psn: psns.1,
            timeout: 10,
            retry_cnt: 7,
            rnr_retry: 7,
            min_rnr_timer: 8,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            ..Attributes::default()
        };
        adjust(&mut attributes);
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            qp.modify(&Attributes { state, ..attributes }, &mut machine);
        }
        qp.follow_port(PortFacts {
            pkey: PKey::DEFAULT,
            mtu: attributes.path_mtu,
            source: SOURCE,
            ..PortFacts::default()
        });
        Self { qp, machine, window: CongestionWindow::new(64), in_flight: 0 }
    }

    /// The statuses of its send completions, or of its receive completions.
    pub fn statuses(&self, sends: bool) -> Vec<Status> {
        self.completions(sends).map(|completion| completion.status).collect()
    }

    pub fn completions(&self, sends: bool) -> impl Iterator<Item = &Completion> {
        self.machine
            .completions
            .iter()
            .filter(move |completion| matches!(completion.slot, Slot::Sends(_)) == sends)
    }

    fn settle_window(&mut self, now: Duration) {
        self.window.land(self.in_flight - self.qp.in_flight(), self.qp.take_feedback(), now);
        self.in_flight = self.qp.in_flight();
    }
}

/// The receiver, the bytes, and the MTU of a packet that travels whole.
type Flight = (usize, Vec<u8>, Option<Mtu>);

pub struct World {
    pub ends: [End; 2],
    pub weather: Weather,
    pub now: Duration,
    random: fastrand::Rng,
    /// By arrival time and serial number.
    flying: BTreeMap<(Duration, u64), Flight>,
    serial: u64,
}

impl World {
    pub fn new(ends: [End; 2], weather: Weather, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { ends, weather, now: Duration::ZERO, random, flying: BTreeMap::new(), serial: 0 }
    }

    pub fn is_quiet(&self) -> bool {
        let idle = |end: &End| end.qp.outstanding_sends() == 0 && !end.qp.wants_to_transmit();
        self.flying.is_empty() && self.ends.iter().all(idle)
    }

    pub fn run(&mut self) {
        while !self.is_quiet() {
            self.step();
        }
    }

    pub fn step(&mut self) {
        self.now += STEP;
        assert!(self.now < Duration::from_secs(60), "the queue pairs are stuck");
        while let Some(entry) = self.flying.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (side, bytes, mtu) = entry.remove();
            self.deliver(side, &bytes, mtu);
        }
        for side in 0..2 {
            let end = &mut self.ends[side];
            end.qp.tick(self.now, Patience::ProbeAfter(end.window.probe_delay()), &mut end.machine);
            end.settle_window(self.now);
            self.transmit(side);
        }
    }

    pub fn deliver(&mut self, side: usize, bytes: &[u8], mtu: Option<Mtu>) {
        let Ok((header, payload)) = Header::parse(bytes) else { return };
        if self.ends[side].qp.should_reply_before(&header) {
            self.transmit(side);
        }
        let can_be_lent = mtu.is_some()
            && header.service.is_reliable()
            && matches!(header.operation, Operation::Send | Operation::Write);
        let refuses = self.happens(self.weather.refusal);
        let lender = Lender { bytes: payload, fetched: RefCell::default(), refuses };
        let payload = match can_be_lent && self.happens(50) {
            true => Payload::Lent(Span::unpinned(BASE, payload.len() as u32), &lender),
            false => Payload::Carried(payload),
        };
        let arrival = Arrival::connected(&header, payload, (SOURCE, mtu));
        let end = &mut self.ends[side];
        end.qp.receive(&arrival, &mut end.machine);
        end.settle_window(self.now);
        match lender.fetched.take() {
            Some(_) if refuses => self.ends[1 - side].qp.excuse_next_gap(),
            Some((from, to)) => {
                end.machine.place(&lender.bytes[(from.address - BASE) as usize..], &to)
            }
            None => {}
        }
    }

    fn transmit(&mut self, side: usize) {
        let (end, refusal) = (&mut self.ends[side], self.weather.refusal);
        let mut outgoing = Outgoing {
            packets: Vec::new(),
            window: &mut end.window,
            random: &mut self.random,
            refusal,
            now: self.now,
        };
        end.qp.transmit(&mut end.machine, &mut outgoing);
        let (packets, mtu) = (outgoing.packets, end.qp.attributes().path_mtu);
        end.in_flight = end.qp.in_flight();
        for (header, spans) in packets {
            let machine = &mut self.ends[side].machine;
            let payload: Vec<u8> =
                spans.into_iter().flat_map(|span| machine.at(span).to_vec()).collect();
            if self.happens(self.weather.whole) {
                self.launch(1 - side, &header, &payload, Some(mtu));
                continue;
            }
            let count = mtu.packets(payload.len() as u32);
            let mut pieces = payload.chunks(mtu.bytes() as usize);
            for index in 0..count {
                self.launch(
                    1 - side,
                    &header.piece(index, count),
                    pieces.next().unwrap_or_default(),
                    None,
                );
            }
        }
    }

    fn launch(&mut self, to: usize, header: &Header, payload: &[u8], mtu: Option<Mtu>) {
        let mut head = [0; Header::MAX_LENGTH];
        let length = header.emit(&mut head);
        for _ in 0..1 + u32::from(self.happens(self.weather.duplication)) {
            let delay =
                if self.happens(self.weather.reordering) { self.random.u32(2..20) } else { 1 };
            self.serial += 1;
            if !self.happens(self.weather.loss) {
                self.flying.insert(
                    (self.now + STEP * delay, self.serial),
                    (to, [&head[..length], payload].concat(), mtu),
                );
            }
        }
    }

    fn happens(&mut self, percent: u32) -> bool {
        self.random.u32(..100) < percent
    }
}
