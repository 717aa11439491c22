//! What the connection manager needs to know about the fabric around it.

use std::net::IpAddr;
use wire::cm::TimeCode;
use wire::mad::MAD_SIZE;
use wire::{Address, Gid, GlobalRoute, Guid, Lid, Mtu, NodeId, PKey};

/// Answers questions about ports and routes as they are now.
pub trait Directory {
    /// The port through which `node` uses `ip`, if that is one of this host's addresses.
    fn port_for_ip(&self, node: NodeId, ip: IpAddr) -> Option<LocalPort>;

    /// The port, on any node, that has `gid` and belongs to the partition of `pkey`.
    fn port_with_gid(&self, gid: Gid, pkey: PKey) -> Option<LocalPort>;

    /// The address from which `node` would send to `destination`, or why there is none.
    fn source_for(&self, node: NodeId, destination: IpAddr) -> Result<IpAddr, String>;

    /// The path to a unicast GID, or why there is none.
    fn path(&self, from: &LocalPort, to: Gid) -> Result<Path, String>;

    /// Looks for the next hop towards a unicast GID on RoCE, without waiting.
    fn resolve(&self, from: &LocalPort, to: Gid) -> Result<Resolution, String>;

    /// That of a [`LocalPort::interface`], unless it has been deleted.
    fn hardware_address(&self, interface: u32) -> Option<[u8; 6]>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// The next hop has not answered yet.
    Pending,
    Found {
        /// The route's, if it is an IP route.
        hop_limit: Option<u8>,
    },
}

/// A port of this fabric, with one of its GIDs and one of its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalPort {
    pub node: NodeId,
    pub node_guid: Guid,
    pub number: u8,
    /// Its GIDs are IP addresses.
    pub roce: bool,
    pub gid: Gid,
    pub gid_index: u8,
    pub pkey: PKey,
    pub pkey_index: u16,
    /// The network interface that has the GID.
    pub interface: u32,
    pub hardware_address: [u8; 6],
}

/// The way from one port to another, as its source sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub sgid: Gid,
    pub dgid: Gid,
    pub slid: Lid,
    pub dlid: Lid,
    pub pkey: PKey,
    pub service_level: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    /// Above 1, packets carry a GRH or an IP header.
    pub hop_limit: u8,
    pub mtu: Mtu,
    pub lifetime: TimeCode,
}

impl Path {
    /// Linux assumes 268 ms on RoCE, and subnet managers say much the same.
    const LIFETIME: TimeCode = TimeCode(16);
    /// That of a route which nobody has configured.
    pub const HOP_LIMIT: u8 = 64;

    /// A path inside an InfiniBand or Omni-Path subnet.
    pub fn switched(source: (Gid, Lid), destination: (Gid, Lid), pkey: PKey, mtu: Mtu) -> Self {
        let ((sgid, slid), (dgid, dlid)) = (source, destination);
        Self { slid, dlid, pkey, hop_limit: 0, ..Self::routed(sgid, dgid, mtu) }
    }

    /// A RoCEv2 path.
    pub fn routed(sgid: Gid, dgid: Gid, mtu: Mtu) -> Self {
        Self {
            sgid,
            dgid,
            slid: Lid::NONE,
            dlid: Lid::NONE,
            pkey: PKey::DEFAULT,
            service_level: 0,
            flow_label: 0,
            traffic_class: 0,
            hop_limit: Self::HOP_LIMIT,
            mtu,
            lifetime: Self::LIFETIME,
        }
    }

    #[must_use]
    pub fn reversed(&self) -> Self {
        Self { sgid: self.dgid, dgid: self.sgid, slid: self.dlid, dlid: self.slid, ..*self }
    }

    /// The address vector that sends along this path from `port`.
    pub fn address(&self, port: &LocalPort) -> Address {
        let needs_gid = self.hop_limit > 1 || self.dgid.is_multicast() || self.is_extended();
        let global = (port.roce || needs_gid).then(|| GlobalRoute {
            dgid: self.visible_gids().1,
            sgid_index: port.gid_index,
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
        });
        let (dlid, service_level) = (self.dlid, self.service_level);
        Address { port: port.number, dlid, service_level, global, ..Address::default() }
    }

    /// The source and destination LIDs of a path record, which has no room for extended ones.
    pub(super) fn short_lids(&self) -> (u16, u16) {
        if self.is_extended() { (0, 0) } else { (self.slid.to_short(), self.dlid.to_short()) }
    }

    /// The source and destination GIDs of a path record. They carry the LIDs that it cannot.
    pub(super) fn visible_gids(&self) -> (Gid, Gid) {
        if self.is_extended() {
            let carrying = |gid: Gid, lid| Gid::opa(gid.subnet_prefix(), lid);
            (carrying(self.sgid, self.slid), carrying(self.dgid, self.dlid))
        } else {
            (self.sgid, self.dgid)
        }
    }

    fn is_extended(&self) -> bool {
        self.slid.is_extended() || self.dlid.is_extended()
    }
}

/// A connection MAD on its way from one QP1 to another.
#[derive(Clone, Debug)]
pub struct Datagram {
    /// As the sender sees it.
    pub path: Path,
    pub mad: [u8; MAD_SIZE],
}
