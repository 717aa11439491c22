//! A connected queue pair's way to a peer in this fabric, worked out once.

use super::frames;
use super::links::{Link, LinkId};
use super::summary::Life;
use crate::carrier::{meter_returned, meter_sent};
use crate::paths::Paths;
use crate::queue_pairs::Qp;
use shm::Meter;
use shm::ring::LONGEST_BODY;
use transport::{Access, Carrier, Packet, Shortcut};
use wire::packet::RemoteAddress;
use wire::{Key, Lid, Mtu};

#[derive(Clone, Copy)]
pub struct Hop {
    /// It holds while this is the links' generation.
    generation: u64,
    pub link: LinkId,
    /// The peer QP's place on its owner's board.
    pub peer_index: u32,
    pub life: Life,
    pub outbound_tag: u32,
    pub inbound_tag: u32,
    pub peer_lid: Lid,
    pub service_level: u8,
    meter: &'static Meter,
}

impl Paths {
    #[inline(always)]
    pub fn is_current(&self, hop: &Hop) -> bool {
        hop.generation == self.links.generation()
    }

    /// There is none while packets must be looked at one by one.
    #[inline(never)]
    pub fn find_hop(&mut self, qp: &Qp) -> Option<Hop> {
        let path = qp.path.filter(|_| !self.packetwise)?;
        let (link, peer_index) = self.link_to_peer(qp)?;
        let known = self.routes.get(&path, &self.daemon);
        Some(Hop {
            generation: self.links.generation(),
            link,
            peer_index,
            life: qp.published.life(),
            outbound_tag: known.outbound_tag,
            inbound_tag: known.inbound_tag,
            peer_lid: known.route.dlid,
            service_level: path.service_level,
            meter: self.home.ledger.meter(known.route.meter),
        })
    }
}

pub struct HopCarrier<'a> {
    pub hop: &'a Hop,
    pub link: &'a mut Link,
}

impl Carrier for HopCarrier<'_> {
    #[inline(always)]
    fn burst(&self, mtu: Mtu) -> u32 {
        mtu.packets(LONGEST_BODY)
    }

    #[inline(always)]
    fn loan_burst(&self, key: Key, length: u32, mtu: Mtu) -> Option<u32> {
        self.link.loan_burst(key, length, mtu)
    }

    #[inline(always)]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let tag = self.hop.outbound_tag;
        let taken = match packet.lent_under {
            None => frames::send_connected(self.link, packet, tag),
            Some(key) => {
                let loan = self.link.loan_of(packet.payload[0], key, self.hop);
                frames::send_loan(self.link, (*packet.header, packet.mtu), loan, tag)
            }
        };
        if taken {
            meter_sent(self.hop.meter, packet.mtu, packet.length);
        }
        taken
    }

    #[inline]
    fn is_shortcut_worth_a_wait(&self, remote: RemoteAddress, length: u32) -> bool {
        self.link.outruns_the_ring(remote.key, length)
    }

    #[inline]
    fn take_shortcut(&mut self, shortcut: &Shortcut<'_>) -> bool {
        let taken = self.link.take_shortcut(shortcut, self.hop);
        let (meter, mtu) = (self.hop.meter, shortcut.qp.attributes().path_mtu);
        if taken && shortcut.needed == Access::REMOTE_READ {
            meter_sent(meter, mtu, 0);
            meter_returned(meter, mtu, shortcut.length);
        } else if taken {
            meter_sent(meter, mtu, shortcut.length);
        }
        taken
    }
}
