//! Sends packets one by one, looking up the route of each: datagrams, packets that lead nowhere,
//! and all others while they are captured or faults are injected.

use crate::accounts::Accounts;
use crate::capture::record_local;
use crate::local::frames::{self, Envelope, LastEnvelope};
use crate::local::hop::is_paused;
use crate::local::links::{LinkId, Links};
use crate::network::Network;
use crate::routes::{CachedRoute, Routes};
use device::Allowance;
use protocol::{Reach, Station};
use smallvec::SmallVec;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Carrier, Packet, Path};
use wire::packet::{Header, Service};
use wire::{Counter, Mtu, Qpn};

/// Why a packet has to wait.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    NoRoom(LinkId),
    Paused,
}

pub struct PacketCarrier<'a> {
    pub routes: &'a mut Routes,
    pub outlets: Outlets<'a>,
    /// The way to a connected queue pair's peer.
    pub path: Option<Path>,
    pub obstacle: Option<Obstacle>,
}

pub struct Outlets<'a> {
    pub links: &'a mut Links,
    pub network: Option<&'a mut Network>,
    pub accounts: &'a mut Accounts,
    pub allowance: &'a mut Allowance,
    pub envelope: &'a mut LastEnvelope,
    pub qp: Qpn,
    /// The queue pair has come to the front of a line.
    pub has_turn: bool,
}

impl Carrier for PacketCarrier<'_> {
    fn burst(&mut self, _: Mtu) -> u32 {
        1
    }

    #[inline(always)]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let Some(path) = packet.datagram.map(|datagram| datagram.path).or(self.path) else {
            return true;
        };
        if self.outlets.allowance.is_spent() {
            return false;
        }
        self.obstacle = self.outlets.send(packet, &path, self.routes.get(&path)).err();
        self.obstacle.is_none()
    }
}

impl Outlets<'_> {
    #[inline(always)]
    fn send(
        &mut self,
        packet: &Packet<'_>,
        path: &Path,
        route: &CachedRoute,
    ) -> Result<(), Obstacle> {
        match (&route.route.reach, &mut self.network) {
            (&Reach::Port { node, .. }, _) => {
                let Header { service, destination, shared_queue, .. } = *packet.header;
                let found = match service {
                    Service::Xrc => {
                        self.links.find_for(destination, Some(Qpn::new(shared_queue)), node)
                    }
                    _ => self.links.find(destination, node),
                };
                let link = match found {
                    Ok(Some(target)) => {
                        let is_paused = !packet.header.service.is_reliable()
                            && is_paused(&self.links[target.link], &target);
                        self.make_room(target.link, packet, is_paused, self.has_turn)?
                    }
                    Ok(None) => self.lose(Counter::UnknownQp),
                    Err(error) => self.lose_for_want(&error),
                };
                self.push(link.as_slice(), packet, path, route, true);
            }
            (Reach::Group { members, network }, _)
                if packet.header.destination == Qpn::MULTICAST =>
            {
                let links = self.make_room_in_group(members, packet)?;
                self.push(&links, packet, path, route, !network);
                if let Some(network) = self.network.as_mut().filter(|_| *network) {
                    network.send_datagram(route, path, packet);
                }
            }
            (Reach::Network, Some(network)) if packet.datagram.is_some() => {
                network.send_datagram(route, path, packet)
            }
            _ => {
                self.accounts.count(Counter::NoRoute);
                return Ok(());
            }
        }
        self.allowance.spend(packet.length);
        self.accounts.note_sent(route.route.meter, packet.mtu, packet.length);
        Ok(())
    }

    /// Gives the link once the packet is sure to fit, or none if the packet is to be dropped.
    #[inline(always)]
    fn make_room(
        &mut self,
        id: LinkId,
        packet: &Packet<'_>,
        is_paused: bool,
        passes_line: bool,
    ) -> Result<Option<LinkId>, Obstacle> {
        self.links.activate(id);
        let (link, is_datagram) = (&mut self.links[id], packet.datagram.is_some());
        if is_paused && (!is_datagram || link.is_worth_a_wait()) {
            return Err(Obstacle::Paused);
        }
        if (passes_line || link.line.is_empty())
            && link.outbox.reserve(packet.length + Envelope::LENGTH)
        {
            Ok(Some(id))
        } else if !is_datagram || link.is_worth_a_wait() {
            Err(Obstacle::NoRoom(id))
        } else {
            Ok(self.lose(Counter::ReceiverStopped))
        }
    }

    /// Every member of a group gets its copy at once.
    #[cold]
    fn make_room_in_group(
        &mut self,
        members: &[Station],
        packet: &Packet<'_>,
    ) -> Result<SmallVec<[LinkId; 8]>, Obstacle> {
        let mut links = SmallVec::new();
        for &station in members {
            links.extend(match self.links.reach(station) {
                // A queue pair can stand in only one line, so it passes them all.
                Ok(Some(id)) => self.make_room(
                    id,
                    packet,
                    self.links[id].mailbox.pausing.load(Relaxed) > 0,
                    true,
                )?,
                Ok(None) => None,
                Err(error) => self.lose_for_want(&error),
            });
        }
        Ok(links)
    }

    #[inline(always)]
    fn push(
        &mut self,
        links: &[LinkId],
        packet: &Packet<'_>,
        path: &Path,
        route: &CachedRoute,
        records: bool,
    ) {
        let home = self.accounts.home;
        // The record must come before that of any answer.
        if let Some(capture) = home.capture.as_ref().filter(|_| records) {
            record_local((home, self.links.memory), capture, route, path, self.qp, packet);
        }
        for &id in links {
            match packet.datagram {
                Some(_) => frames::send_datagram(
                    &mut self.links[id],
                    packet,
                    self.envelope.of(route, path, packet),
                ),
                None => frames::send_connected(&mut self.links[id], packet, route.outbound),
            };
        }
    }

    fn lose(&self, counter: Counter) -> Option<LinkId> {
        self.accounts.count(counter);
        None
    }

    #[cold]
    fn lose_for_want(&self, error: &device::Error) -> Option<LinkId> {
        (self.accounts.home.report)(&format!("a packet of QP {} is lost: {error}", self.qp));
        self.lose(Counter::SendFailure)
    }
}
