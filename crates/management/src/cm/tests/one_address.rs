//! A host with one RoCE port and one address. The `rdma_cm` fuzz target uses it too.

use super::{Directory, LocalPort, Path, Resolution};
use std::net::IpAddr;
use wire::{Gid, Guid, Mtu, NodeId, PKey};

pub struct OneAddress(pub IpAddr);

impl Directory for OneAddress {
    fn port_for_ip(&self, node: NodeId, ip: IpAddr) -> Option<LocalPort> {
        (ip == self.0 || ip.is_loopback()).then(|| LocalPort {
            node,
            node_guid: Guid(1),
            number: 1,
            roce: true,
            gid: self.0.into(),
            gid_index: 1,
            pkey: PKey::DEFAULT,
            pkey_index: 0,
            interface: 2,
            hardware_address: [2; 6],
        })
    }

    fn port_with_gid(&self, gid: Gid, _: PKey) -> Option<LocalPort> {
        self.port_for_ip(NodeId(0), gid.to_ip())
    }

    fn source_for(&self, _: NodeId, _: IpAddr) -> Result<IpAddr, String> {
        Ok(self.0)
    }

    fn path(&self, from: &LocalPort, to: Gid) -> Result<Path, String> {
        Ok(Path::routed(from.gid, to, Mtu::B1024))
    }

    /// Hosts whose addresses end in 99 never answer.
    fn resolve(&self, _: &LocalPort, to: Gid) -> Result<Resolution, String> {
        Ok(if to.0[15] == 99 {
            Resolution::Pending
        } else {
            Resolution::Found { hop_limit: Some(64) }
        })
    }

    fn hardware_address(&self, _: u32) -> Option<[u8; 6]> {
        Some([2; 6])
    }
}
