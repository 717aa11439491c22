//! The two hosts, and what librdmacm would write to each.

use super::one_address::OneAddress;
use crate::cm::rdma::EventKind;
use crate::cm::ucma::{abi, command, sockaddr};
use crate::cm::*;
use std::net::IpAddr;
use std::time::{Duration, Instant};
use wire::cm::Message;
use wire::{Mtu, NodeId};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Indexes the hosts, which have the addresses 10.0.0.1 and 10.0.0.2.
pub type Side = usize;
pub const CLIENT: Side = 0;
pub const SERVER: Side = 1;
const CHANNEL: ChannelId = ChannelId(1);
const MEDDLER: ChannelId = ChannelId(2);

pub struct Bench {
    hosts: [(Manager, OneAddress); 2],
    now: Instant,
    pub random: fastrand::Rng,
    pub loss: f32,
    pub duplication: f32,
    pub tamper: fn(&mut [u8; 256]),
    /// Every message so far, lost or not.
    pub sent: Vec<Message>,
}

pub fn address<const N: usize>(text: &str) -> ([u8; N], u16) {
    sockaddr::emit(Some(SocketAddress::Ip(text.parse().unwrap())))
}

pub fn parameters(qpn: u32, private_data: &[u8]) -> abi::Parameters {
    let mut parameters = abi::Parameters { qpn, valid: 1, ..FromZeros::new_zeroed() };
    parameters.private_data[..private_data.len()].copy_from_slice(private_data);
    parameters.private_data_length = private_data.len() as u8;
    parameters
}

impl Bench {
    pub fn new() -> Self {
        let now = Instant::now();
        let hosts = [1, 2].map(|number| {
            let mut manager = Manager::new(now, number.into());
            manager.open(CHANNEL, NodeId(0));
            manager.open(MEDDLER, NodeId(0));
            (manager, OneAddress([10, 0, 0, number].into()))
        });
        let random = fastrand::Rng::with_seed(0);
        Self { hosts, now, random, loss: 0.0, duplication: 0.0, tamper: |_| {}, sent: Vec::new() }
    }

    fn carry(&mut self) {
        while let Some(mut datagram) = self.hosts.iter_mut().find_map(|host| host.0.next_datagram())
        {
            self.sent.push(Message::parse(&datagram.mad).unwrap().1);
            (self.tamper)(&mut datagram.mad);
            let arrives = self.random.f32() >= self.loss;
            let copies = u8::from(arrives) + u8::from(self.random.f32() < self.duplication);
            let to = datagram.path.dgid.to_ip();
            for (manager, network) in self.hosts.iter_mut().filter(|host| host.1.0 == to) {
                (0..copies).for_each(|_| manager.receive(&datagram, network).unwrap());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.hosts.iter().filter_map(|host| host.0.deadline()).min()
    }

    pub fn is_at_rest(&self) -> bool {
        self.deadline().is_none()
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.deadline().unwrap_or(end).min(end);
            self.hosts.iter_mut().for_each(|(manager, network)| {
                manager.advance(self.now);
                manager.pursue_searches(network);
            });
            self.carry();
        }
    }

    pub fn reopen(&mut self, side: Side) {
        self.hosts[side].0.close(CHANNEL);
        self.hosts[side].0.open(CHANNEL, NodeId(0));
        self.carry();
    }

    fn execute(
        &mut self,
        side: Side,
        channel: ChannelId,
        command: u32,
        body: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let header = abi::Header { command, body_size: body.len() as u16, response_size: 512 };
        let (manager, network) = &mut self.hosts[side];
        let response = manager.execute(channel, &[header.as_bytes(), body].concat(), network);
        self.carry();
        Ok(response?.bytes)
    }

    pub fn ask<T: FromBytes>(
        &mut self,
        side: Side,
        command: u32,
        body: impl IntoBytes + Immutable,
    ) -> Result<T, Error> {
        Ok(T::read_from_bytes(&self.execute(side, CHANNEL, command, body.as_bytes())?).unwrap())
    }

    pub fn write(
        &mut self,
        side: Side,
        command: u32,
        body: impl IntoBytes + Immutable,
    ) -> Result<(), Error> {
        self.ask(side, command, body)
    }

    /// One command on another channel and one MAD, made of bytes that are mostly plausible.
    pub fn meddle(&mut self, random: &mut fastrand::Rng) {
        let likely = [0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 6, 16, random.u8(..)];
        let mut bytes: [u8; 320] = std::array::from_fn(|_| random.choice(likely).unwrap());
        let create = abi::CreateId { user: 1, response: 0, port_space: 0x106, qp_type: 2 };
        let _ = match random.u32(..100) {
            0 => self.execute(SERVER, MEDDLER, command::CREATE_ID, create.as_bytes()),
            number => self.execute(SERVER, MEDDLER, number % 26, &bytes[..random.usize(..=320)]),
        };
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&random.u16(0x10..0x1a).to_be_bytes());
        let (manager, network) = &mut self.hosts[SERVER];
        let path = Path::routed(IpAddr::from([10, 0, 0, 3]).into(), network.0.into(), Mtu::B256);
        let _ = manager.receive(&Datagram { path, mad: *bytes.first_chunk().unwrap() }, network);
    }

    pub fn event(&mut self, side: Side) -> Option<abi::Event> {
        self.ask(side, command::GET_EVENT, abi::GetEvent { response: 0 }).ok()
    }

    /// The kind and status of an event that is there now.
    pub fn outcome(&mut self, side: Side) -> Option<(u32, i32)> {
        self.event(side).map(|event| (event.kind, event.status))
    }

    /// Lets time pass until an event comes, which must be a success of this kind.
    #[track_caller]
    pub fn expect(&mut self, side: Side, kind: EventKind) -> (u32, abi::Parameters) {
        loop {
            if let Some(event) = self.event(side) {
                assert_eq!((event.kind, event.status), (kind as u32, 0));
                return (event.id, abi::Parameters::read_from_prefix(&event.parameters).unwrap().0);
            }
            self.wait(self.deadline().expect("something is left to wait for") - self.now);
        }
    }

    pub fn create(&mut self, side: Side, space: PortSpace) -> u32 {
        let create = abi::CreateId { user: 1, response: 0, port_space: space as u16, qp_type: 0 };
        self.ask(side, command::CREATE_ID, create).unwrap()
    }

    pub fn bind(&mut self, side: Side, id: u32, text: &str) -> Result<(), Error> {
        let (address, size) = address(text);
        self.write(side, command::BIND, abi::Bind { id, size, reserved: 0, address })
    }

    pub fn listen(&mut self, text: &str, backlog: u32) {
        let id = self.create(SERVER, PortSpace::Tcp);
        self.bind(SERVER, id, text).unwrap();
        self.write(SERVER, command::LISTEN, abi::WithValue { id, value: backlog }).unwrap();
    }

    pub fn resolve(&mut self, id: u32, text: &str) {
        let (destination, destination_size) = address(text);
        let resolve =
            abi::ResolveAddress { id, destination, destination_size, ..FromZeros::new_zeroed() };
        self.write(CLIENT, command::RESOLVE_ADDRESS, resolve).unwrap();
        self.expect(CLIENT, EventKind::AddressResolved);
        self.write(CLIENT, command::RESOLVE_ROUTE, abi::Plain { id }).unwrap();
        self.expect(CLIENT, EventKind::RouteResolved);
    }

    /// A new identifier on the client, ready to connect.
    pub fn route(&mut self, text: &str) -> u32 {
        let id = self.create(CLIENT, PortSpace::Tcp);
        self.resolve(id, text);
        id
    }

    pub fn connect(&mut self, id: u32, parameters: abi::Parameters) -> Result<(), Error> {
        self.write(CLIENT, command::CONNECT, abi::Connect { parameters, id })
    }

    pub fn accept(
        &mut self,
        side: Side,
        id: u32,
        parameters: abi::Parameters,
    ) -> Result<(), Error> {
        self.write(side, command::ACCEPT, abi::Accept { user: 2, parameters, id })
    }

    pub fn disconnect(&mut self, side: Side, id: u32) {
        self.write(side, command::DISCONNECT, abi::Plain { id }).unwrap();
    }

    pub fn qp_attributes(
        &mut self,
        side: Side,
        id: u32,
        state: u32,
    ) -> Result<abi::QpAttributes, Error> {
        self.ask(side, command::INIT_QP_ATTR, abi::Query { response: 0, id, subject: state })
    }

    /// Takes a connection as far as the reply. Returns the active and the passive identifier.
    pub fn reply(&mut self, client_qpn: u32, server_qpn: u32) -> (u32, u32) {
        self.listen("0.0.0.0:7471", 0);
        let active = self.route("10.0.0.2:7471");
        self.connect(active, parameters(client_qpn, b"")).unwrap();
        let (passive, _) = self.expect(SERVER, EventKind::ConnectRequest);
        self.accept(SERVER, passive, parameters(server_qpn, b"")).unwrap();
        self.expect(CLIENT, EventKind::ConnectResponse);
        (active, passive)
    }

    pub fn establish(&mut self, client_qpn: u32, server_qpn: u32) -> (u32, u32) {
        let (active, passive) = self.reply(client_qpn, server_qpn);
        self.accept(CLIENT, active, FromZeros::new_zeroed()).unwrap();
        self.expect(SERVER, EventKind::Established);
        (active, passive)
    }
}
