//! Hands a queue pair's packets to the path that their route names.

use crate::capture::record_local;
use crate::direct::frames::{self, Envelope};
use crate::direct::links::LinkId;
use crate::paths::Paths;
use crate::routes::Known;
use protocol::Reach;
use shm::Meter;
use shm::ring::LONGEST_BODY;
use smallvec::SmallVec;
use transport::{Carrier, Packet, Path, QueuePair};
use wire::{Counter, Mtu, Qpn};

/// Looks up each packet's route: for datagrams, for capture and faults, and for lost causes.
pub struct QpCarrier<'a> {
    paths: &'a mut Paths,
    qp: Qpn,
    /// The way to a connected queue pair's peer.
    path: Option<Path>,
    /// The link that had no room.
    pub blocked_on: Option<LinkId>,
    /// How many frames the link had carried after the last one that went through here.
    pub sent_upto: Option<u32>,
}

impl<'a> QpCarrier<'a> {
    #[inline(always)]
    pub fn new(paths: &'a mut Paths, qp: &QueuePair, path: Option<Path>) -> Self {
        Self { paths, qp: qp.number(), path, blocked_on: None, sent_upto: None }
    }

    /// Gives every member of a group its copy, or none of them.
    #[cold]
    fn send_to_group(&mut self, packet: &Packet<'_>, path: &Path) -> bool {
        let Paths { home, daemon, routes, links, network, .. } = &mut *self.paths;
        let known = routes.get(path, daemon);
        let Reach::Group { members, network: goes_out } = &known.route.reach else { return true };
        let targets: SmallVec<[LinkId; 8]> =
            members.iter().filter_map(|&member| links.reach_member(member, daemon)).collect();
        let length = packet.length + Envelope::LENGTH;
        self.blocked_on =
            targets.iter().copied().find(|&link| !links[link].outbox.can_take(length));
        if self.blocked_on.is_none() {
            if let (Some(capture), false) = (&home.capture, goes_out) {
                record_local(home, capture, known, path, self.qp, packet);
            }
            let envelope = Envelope::new(known, path, packet);
            for link in targets {
                frames::send_datagram(&mut links[link], packet, &envelope);
            }
            if let (true, Some(network)) = (goes_out, network) {
                network.send_datagram(known, path, packet);
            }
            meter(home, known, packet.mtu, packet.length);
        }
        self.blocked_on.is_none()
    }
}

#[inline(always)]
pub fn meter(home: &crate::home::Home, known: &Known, mtu: Mtu, length: u32) {
    meter_sent(home.ledger.meter(known.route.meter), mtu, length);
}

#[inline(always)]
pub fn meter_sent(meter: &Meter, mtu: Mtu, length: u32) {
    meter.sent_packets.add(mtu.packets(length).into());
    meter.sent_bytes.add(length.into());
}

#[inline(always)]
pub fn meter_returned(meter: &Meter, mtu: Mtu, length: u32) {
    meter.returned_packets.add(mtu.packets(length).into());
    meter.returned_bytes.add(length.into());
}

impl Carrier for QpCarrier<'_> {
    #[inline(always)]
    fn burst(&self, mtu: Mtu) -> u32 {
        if self.paths.packetwise { 1 } else { mtu.packets(LONGEST_BODY) }
    }

    #[inline(always)]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let Some(path) = packet.datagram.map(|datagram| datagram.path).or(self.path) else {
            return true;
        };
        let Paths { home, daemon, routes, links, network, .. } = &mut *self.paths;
        let known = routes.get(&path, daemon);
        let target = match known.route.reach {
            Reach::Port { node, .. } => links.reach_qp(packet.header.destination, node, daemon),
            Reach::Group { .. } if packet.header.destination == Qpn::MULTICAST => {
                return self.send_to_group(packet, &path);
            }
            Reach::Network if let (Some(network), Some(_)) = (network, packet.datagram) => {
                network.send_datagram(known, &path, packet);
                meter(home, known, packet.mtu, packet.length);
                return true;
            }
            Reach::Group { .. } | Reach::Network | Reach::Nowhere { .. } => {
                home.count(Counter::NoRoute);
                return true;
            }
        };
        if let Some(capture) = &home.capture {
            // The record must come before that of any answer.
            let length = packet.length + Envelope::LENGTH;
            if let Some((id, _)) = target.filter(|&(id, _)| !links[id].outbox.can_take(length)) {
                self.blocked_on = Some(id);
                return false;
            }
            record_local(home, capture, known, &path, self.qp, packet);
        }
        if let Some((id, _)) = target {
            let link = &mut links[id];
            let taken = match packet.datagram {
                None => frames::send_connected(link, packet, known.outbound_tag),
                Some(_) => {
                    frames::send_datagram(link, packet, &Envelope::new(known, &path, packet))
                }
            };
            if !taken {
                self.blocked_on = Some(id);
                return false;
            }
            self.sent_upto = Some(link.outbox.pushed());
        } else {
            home.count(Counter::UnknownQp);
        }
        meter(home, known, packet.mtu, packet.length);
        true
    }
}
