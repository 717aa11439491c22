//! A lane's port, which sends each queue pair's packets the way that their route leads.

use crate::accounts::Accounts;
use crate::home::Home;
use crate::local::frames::{self, LastEnvelope};
use crate::local::hop::{Hop, HopCarrier, is_paused};
use crate::local::intake::{self, Intake};
use crate::local::links::{LinkId, Links};
use crate::local::revocation::RunningCopy;
use crate::network::{Flow, Network};
use crate::packets::{Obstacle, Outlets, PacketCarrier};
use crate::routes::Routes;
use device::causes::{Finding, is_silence};
use device::{Allowance, Ends, Look, PeerAddress, Port, Result, Sent, Sink};
use protocol::{Lane, MemberId, PortState, Reach};
use shm::Withdrawn;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use transport::{Failure, Path, Patience, QpKind, QueuePair};
use wire::Qpn;

#[derive(Default)]
pub struct Connection {
    way: Way,
    /// It stands in a link's line.
    is_in_line: bool,
}

#[derive(Default)]
enum Way {
    /// It has no peer, as a UD queue pair never does.
    #[default]
    Unconnected,
    Local(Hop),
    Network(Box<Flow>),
    Nowhere(Path),
}

pub struct Router {
    accounts: Accounts,
    routes: Routes,
    envelope: LastEnvelope,
    links: Links,
    network: Option<Box<Network>>,
}

impl Router {
    /// The network has one socket for each process, so a member that has one must have one lane.
    /// `arrivals` is the meter for all that comes from there.
    pub fn new(home: &'static Home, lane: Lane, arrivals: u16) -> Result<Self> {
        let network = home.network.clone().map(|(interface, socket)| {
            Box::new(Network::new(home, lane, interface, socket, arrivals))
        });
        Ok(Self {
            accounts: Accounts::new(home, lane),
            routes: Routes::new(&home.routes),
            envelope: LastEnvelope::default(),
            links: Links::new(home, lane)?,
            network,
        })
    }

    /// Tells peers that no more frames are about to follow.
    pub fn await_answers(&mut self) {
        self.links.for_each_active(|link| link.outbox.await_consumer());
    }

    /// Wakes the peers whose programs have stopped polling with our frames unread.
    pub fn nudge_peers(&mut self, now: Duration) {
        self.links.for_each_active(|link| link.nudge(now));
    }

    /// Drops the links to a member that has gone. Returns false while it has left frames to receive.
    pub fn part_with(&mut self, member: MemberId) -> bool {
        self.links.part_with(member)
    }

    #[inline(never)]
    fn transmit_packets(
        &mut self,
        connection: &mut Connection,
        qp: &mut QueuePair,
        resources: &mut impl transport::Device,
        (allowance, has_turn): (&mut Allowance, bool),
    ) -> Sent {
        let path = match &mut connection.way {
            Way::Local(hop) => {
                hop.aim(qp, &mut self.links);
                Some(hop.ends.path)
            }
            Way::Nowhere(path) => Some(*path),
            Way::Unconnected | Way::Network(_) => None,
        };
        let Self { accounts, routes, envelope, links, network } = self;
        let outlets = Outlets {
            links,
            network: network.as_deref_mut(),
            accounts,
            allowance,
            envelope,
            qp: qp.number(),
            has_turn,
        };
        let mut carrier = PacketCarrier { routes, outlets, path, obstacle: None };
        let (finished, obstacle) = (qp.transmit(resources, &mut carrier), carrier.obstacle);
        if let Way::Local(hop) = &mut connection.way
            && let Some(target) = hop.find_target(links)
        {
            hop.sent_upto = links[target.link].outbox.pushed();
        }
        match obstacle {
            _ if finished => Sent::WhatItCould,
            Some(Obstacle::Paused) => Sent::Paused,
            Some(Obstacle::NoRoom(link)) if !allowance.is_spent() => {
                self.wait_for_room(connection, qp.number(), link)
            }
            _ => Sent::Part,
        }
    }

    #[cold]
    fn wait_for_room(&mut self, connection: &mut Connection, qpn: Qpn, link: LinkId) -> Sent {
        if !std::mem::replace(&mut connection.is_in_line, true) {
            self.links.join_line(link, qpn);
        }
        Sent::WhatItCould
    }
}

impl Port for Router {
    type Connection = Connection;
    type Revocation = RunningCopy;

    fn connect(&mut self, connection: &mut Connection, ends: Option<Ends>) -> Result<PeerAddress> {
        let (mut way, mut peer) = (Way::Unconnected, PeerAddress::default());
        if let Some(ends) = ends {
            let route = self.routes.get(&ends.path);
            peer = PeerAddress { source: route.inbound, lid: route.route.dlid };
            way = match (&route.route.reach, &mut self.network, &connection.way) {
                (&Reach::Port { node, .. }, _, before) => {
                    let mut hop = Hop::new(ends, node, route, &mut self.links)?;
                    if let Way::Local(before) = before {
                        hop.continue_from(before);
                    }
                    Way::Local(hop)
                }
                (Reach::Network, Some(network), before) => {
                    peer.source = network.source_of(route);
                    if matches!(before, Way::Network(flow) if flow.follows(route, &ends.path)) {
                        return Ok(peer);
                    }
                    Way::Network(network.open_flow(route, &ends)?.into())
                }
                _ => Way::Nowhere(ends.path),
            };
        }
        if let (Way::Network(flow), Some(network)) =
            (std::mem::replace(&mut connection.way, way), &mut self.network)
        {
            network.close_flow(*flow);
        }
        connection.is_in_line &= ends.is_some();
        Ok(peer)
    }

    fn forget_routes(&mut self) {
        self.routes.forget();
        self.envelope = LastEnvelope::default();
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        connection: &mut Connection,
        qp: &mut QueuePair,
        resources: &mut impl transport::Device,
        (allowance, has_turn): (&mut Allowance, bool),
    ) -> Sent {
        connection.is_in_line &= !has_turn;
        let hop = match (&mut connection.way, &mut self.network) {
            (Way::Network(flow), Some(network)) => {
                network.transmit(flow, qp, (resources, &mut self.accounts), has_turn);
                return Sent::WhatItCould;
            }
            _ if !qp.wants_to_transmit() => return Sent::WhatItCould,
            (Way::Local(hop), _) if !self.accounts.home.is_packetwise() => hop,
            _ => return self.transmit_packets(connection, qp, resources, (allowance, has_turn)),
        };
        hop.aim(qp, &mut self.links);
        let Some(target) = hop.target else {
            return self.transmit_packets(connection, qp, resources, (allowance, has_turn));
        };
        let Some(link) = self.links.use_link(&target) else {
            return self.transmit_packets(connection, qp, resources, (allowance, has_turn));
        };
        if qp.config().kind == QpKind::Uc && is_paused(link, &target) {
            return Sent::Paused;
        }
        let (is_first, pushed) = (has_turn || link.line.is_empty(), link.outbox.pushed());
        let mut carrier = HopCarrier {
            hop,
            index: target.index,
            link,
            allowance,
            accounts: &mut self.accounts,
            is_first,
            has_lent: false,
        };
        let finished = qp.transmit(resources, &mut carrier);
        if carrier.has_lent {
            qp.excuse_next_gap();
        }
        if link.outbox.pushed() != pushed {
            hop.sent_upto = link.outbox.pushed();
        }
        if finished {
            Sent::WhatItCould
        } else if allowance.is_spent() {
            Sent::Part
        } else {
            self.wait_for_room(connection, qp.number(), target.link)
        }
    }

    #[inline(always)]
    fn receive(&mut self, look: Look, sink: &mut impl Sink) -> bool {
        let Self { accounts, routes, links, network, .. } = self;
        let moved = Intake { accounts, device: &routes.device, sink }.receive(links, look);
        let Some(network) = network else { return moved };
        network.receive(routes.device.ports[0].state == PortState::Active, accounts, sink) | moved
    }

    #[inline(always)]
    fn finish_batch(&mut self) {
        intake::finish_batch(&mut self.links);
    }

    #[inline(always)]
    fn next_in_line(&mut self) -> Option<Qpn> {
        let local = self.links.has_lines().then(|| self.links.next_in_line());
        local.flatten().or_else(|| self.network.as_mut()?.next_in_line())
    }

    #[inline(always)]
    fn end_turn(&mut self) {
        if let Some(network) = &mut self.network {
            network.flush();
        }
    }

    fn gathers_packets(&self) -> bool {
        self.network.is_some()
    }

    #[inline(always)]
    fn leave(&mut self) {
        if let Some(network) = &mut self.network {
            network.leave();
        }
    }

    #[inline]
    fn needs_tick(&self) -> bool {
        let owes_ack = self.network.as_ref().is_some_and(|network| network.owes_ack());
        owes_ack || self.links.has_lines() || self.links.has_unmapped()
    }

    fn tick(&mut self, now: Duration) {
        self.links.tick(now);
    }

    fn patience(&mut self, connection: &mut Connection, qp: &QueuePair, now: Duration) -> Patience {
        match (&mut connection.way, &self.network) {
            (Way::Network(flow), Some(network)) => network.patience(flow),
            (Way::Local(hop), _) => {
                let is_excused = qp.times_out_at(now) && hop.expects_answer(qp, &mut self.links);
                if is_excused { Patience::Excused } else { Patience::Full }
            }
            _ => Patience::Full,
        }
    }

    fn announce_receive(&mut self, connection: &mut Connection) {
        if let Way::Local(hop) = &mut connection.way
            && let Some(target) = hop.find_target(&mut self.links)
        {
            self.links.activate(target.link);
            frames::send_ready(&mut self.links[target.link], hop.ends.peer);
        }
    }

    fn note_pause(&mut self, begins: bool) {
        let pausing = &self.links.mailbox.pausing;
        pausing
            .store(pausing.load(Relaxed).wrapping_add_signed(if begins { 1 } else { -1 }), Relaxed);
    }

    fn revoke(&mut self, withdrawn: Withdrawn, running: &mut Vec<RunningCopy>) {
        running.extend(self.links.iter_mut().filter_map(|link| link.revoke(withdrawn)));
    }

    fn announce_region_gone(&mut self) {
        let mapping = self
            .links
            .iter_mut()
            .filter(|link| link.outbound().lease.maps_regions.load(Relaxed) != 0);
        mapping.for_each(frames::send_region_gone);
    }

    fn explain(
        &mut self,
        connection: &mut Connection,
        qp: &QueuePair,
        failure: &Failure,
    ) -> Option<Finding> {
        match &connection.way {
            Way::Local(hop) if failure.request.is_some() => {
                hop.explain(qp, failure, self.routes.get(&hop.ends.path), &mut self.links)
            }
            Way::Nowhere(path) if is_silence(failure) => match &self.routes.get(path).route.reach {
                Reach::Nowhere { cause } => Some(Finding::Unreachable(cause.clone())),
                Reach::Group { .. } => Some(Finding::Multicast),
                Reach::Port { .. } | Reach::Network => None,
            },
            _ => None,
        }
    }

    fn describe(&mut self, connection: &Connection) -> &'static str {
        match connection.way {
            Way::Local(_) => "direct",
            Way::Network(_) => "network",
            Way::Unconnected | Way::Nowhere(_) => "none",
        }
    }
}
