//! A host with one RoCE port and one address. The `rdma_cm` fuzz target uses it too.

use super::{Directory, LocalPort, Path};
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
            gid: ip.into(),
            gid_index: 1,
            pkey: PKey::DEFAULT,
            pkey_index: 0,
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
}
