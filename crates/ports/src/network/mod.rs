//! RoCEv2 to other hosts.
//!
//! A connected queue pair has a [`Flow`]. The flows to one host share a congestion window, and
//! wait their turn when it is full. Packets gather in the [`outlet`] until the shard's lock is let
//! go, so that a batch costs one system call.

mod flow;
mod intake;
mod outlet;

pub use flow::Flow;

use crate::accounts::Accounts;
use crate::home::Home;
use crate::routes::CachedRoute;
use device::{Ends, Error, Result, Sink};
use flow::{FlowCarrier, RemoteHost};
use intake::Intake;
use outlet::Outlet;
use protocol::Lane;
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use std::sync::Arc;
use transport::{Packet, Path, Patience, QueuePair, SourceTag};
use wire::{Gid, Qpn};

/// What a datagram of the largest MTU takes of a socket's buffer.
const BUFFERED_PACKET_BYTES: usize = 8448;
/// Bounds on the largest congestion window, in packets.
const WINDOWS: (usize, usize) = (32, 512);

pub struct Network {
    outlet: Outlet,
    intake: Intake,
    hosts: Vec<RemoteHost>,
    host_at: FxHashMap<Gid, usize>,
    /// The hosts for which queue pairs are waiting.
    crowded: Vec<usize>,
    largest_window: u32,
}

impl Network {
    /// `meter` counts all arrivals.
    pub fn new(
        home: &'static Home,
        lane: Lane,
        interface: u32,
        socket: Arc<OwnedFd>,
        meter: u16,
    ) -> Self {
        let intake = Intake::new(socket, meter);
        // The peer's buffer is unknown, but hosts that work together tend to be set up alike.
        let largest_window =
            (intake.capacity() / BUFFERED_PACKET_BYTES).clamp(WINDOWS.0, WINDOWS.1) as u32;
        let (outlet, host_at) = (Outlet::new(home, lane, interface), FxHashMap::default());
        Self { outlet, intake, hosts: Vec::new(), host_at, crowded: Vec::new(), largest_window }
    }

    /// The tag of packets that come back along a route.
    pub fn source_of(&mut self, route: &CachedRoute) -> SourceTag {
        let (own, peer) = route.route.gids.unwrap_or_default();
        self.intake.expect(peer, own)
    }

    pub fn open_flow(&mut self, route: &CachedRoute, ends: &Ends) -> Result<Flow> {
        let way = self.outlet.address(route, &ends.path, (ends.own, ends.peer));
        let way = way.map_err(Error::from_system("open a UDP socket"))?;
        let host = *self.host_at.entry(way.1.destination).or_insert_with(|| {
            self.hosts.push(RemoteHost::new(self.largest_window));
            self.hosts.len() - 1
        });
        Ok(Flow::new(way, host, route.route.meter))
    }

    pub fn close_flow(&mut self, flow: Flow) {
        let host = flow.host;
        flow.close(&mut self.hosts[host]);
    }

    pub fn patience(&self, flow: &Flow) -> Patience {
        Patience::ProbeAfter(self.hosts[flow.host].window.probe_delay())
    }

    /// Sends what a queue pair has due, or puts it in line.
    #[inline(never)]
    pub fn transmit(
        &mut self,
        flow: &mut Flow,
        qp: &mut QueuePair,
        (resources, accounts): (&mut impl transport::Device, &mut Accounts),
        has_turn: bool,
    ) {
        let (number, host) = (flow.host, &mut self.hosts[flow.host]);
        flow.is_in_line &= !has_turn;
        flow.settle(host, qp);
        if !qp.wants_to_transmit() {
            return;
        }
        let (own_window, is_unattended) = (flow.own_window(qp), resources.is_unattended());
        let (outlet, intake) = (&mut self.outlet, &mut self.intake);
        let largest_window = self.largest_window;
        let mut carrier = FlowCarrier {
            outlet,
            intake,
            accounts,
            flow,
            host,
            largest_window,
            own_window,
            is_unattended,
            has_turn,
        };
        let finished = qp.transmit(resources, &mut carrier);
        // A faulty request may have flushed the rest.
        flow.settle(host, qp);
        if !finished && own_window.is_none() && !std::mem::replace(&mut flow.is_in_line, true) {
            host.line.push_back(qp.number());
            if !self.crowded.contains(&number) {
                self.crowded.push(number);
            }
        }
    }

    pub fn next_in_line(&mut self) -> Option<Qpn> {
        self.crowded.retain(|&host| !self.hosts[host].line.is_empty());
        let host = self.crowded.iter().find(|&&host| self.hosts[host].window.room() > 0)?;
        self.hosts[*host].line.pop_front()
    }

    pub fn send_datagram(&mut self, route: &CachedRoute, path: &Path, packet: &Packet<'_>) {
        self.outlet.send_datagram(route, path, packet);
        self.intake.end_moderation();
    }

    /// Takes in one batch of packets. Returns whether there was any.
    #[inline(never)]
    pub fn receive(
        &mut self,
        port_is_active: bool,
        accounts: &mut Accounts,
        sink: &mut impl Sink,
    ) -> bool {
        self.outlet.pay_ack();
        self.outlet.flush();
        self.intake.receive(port_is_active, accounts, sink)
    }

    pub fn flush(&mut self) {
        self.outlet.flush();
    }

    /// Sends what must not wait for the next poll.
    #[inline]
    pub fn leave(&mut self) {
        if self.outlet.is_urgent {
            self.outlet.pay_ack();
            self.outlet.flush();
        }
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.outlet.owes_ack()
    }
}
