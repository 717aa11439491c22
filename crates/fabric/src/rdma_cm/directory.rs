//! Answers the connection manager's questions from the fabric's ports and the host's addresses.

use crate::ports::SharedPorts;
use management::cm::{Directory, LocalPort, Path, Resolution};
use os::interfaces;
use os::udp::Probe;
use protocol::{LinkKind, NodeId, PortDescription, PortState, Reach};
use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use wire::{Gid, PKey};

pub struct FabricDirectory {
    ports: SharedPorts,
    /// The host's addresses when one was last missed. Only ports that lack them as GIDs ask.
    addresses: RefCell<Vec<IpAddr>>,
}

impl FabricDirectory {
    pub fn new(ports: SharedPorts) -> Self {
        Self { ports, addresses: RefCell::default() }
    }

    pub fn locate(&self, gid: Gid) -> Option<(NodeId, u8)> {
        self.ports.borrow().locate(gid)
    }

    /// Where a packet on `path` ends up, unless no port could send it.
    pub fn reach(&self, path: &Path) -> Option<Reach> {
        let (node, number) = self.ports.borrow().locate(path.sgid)?;
        // An answer must get out even if the port is not in the partition that it was asked in.
        let (from, _) = self.port(node, number, |gid| gid == path.sgid, |_| true)?;
        Some(self.ports.borrow().route(node, &path.address(&from)).reach)
    }

    /// A port with the first of its GIDs and the first of its keys that suit.
    fn port(
        &self,
        node: NodeId,
        number: u8,
        suits_gid: impl Fn(Gid) -> bool,
        suits_pkey: impl Fn(PKey) -> bool,
    ) -> Option<(LocalPort, PortDescription)> {
        let device = self.ports.borrow().describe(node)?;
        let port = device.ports.into_iter().nth(usize::from(number).checked_sub(1)?)?;
        let gid_index = port.gids.iter().position(|at| at.gid != Gid::ZERO && suits_gid(at.gid))?;
        let pkey_index =
            port.pkeys.iter().position(|&pkey| pkey.partition() != 0 && suits_pkey(pkey))?;
        let interface = port.gids[gid_index].interface_index;
        let local = LocalPort {
            node,
            node_guid: device.node_guid,
            number,
            roce: port.link == LinkKind::Roce,
            gid: port.gids[gid_index].gid,
            gid_index: gid_index as u8,
            pkey: port.pkeys[pkey_index],
            pkey_index: pkey_index as u16,
            interface,
            hardware_address: self.hardware_address(interface).unwrap_or_default(),
        };
        Some((local, port))
    }

    /// The node's first active port, or else its first.
    fn default_port(&self, node: NodeId) -> Option<LocalPort> {
        let ports = self.ports.borrow().describe(node)?.ports;
        let index = ports.iter().position(|port| port.state == PortState::Active).unwrap_or(0);
        Some(self.port(node, index as u8 + 1, |_| true, |_| true)?.0)
    }

    fn is_host_address(&self, ip: IpAddr) -> bool {
        let mut known = self.addresses.borrow_mut();
        if !ip.is_loopback() && !known.contains(&ip) {
            let interfaces = interfaces::list().unwrap_or_default();
            *known = interfaces.into_iter().flat_map(|interface| interface.addresses).collect();
        }
        ip.is_loopback() || known.contains(&ip)
    }
}

impl Directory for FabricDirectory {
    fn port_for_ip(&self, node: NodeId, ip: IpAddr) -> Option<LocalPort> {
        let default = self.default_port(node)?;
        if !default.roce {
            return self.is_host_address(ip).then_some(default);
        }
        let with = |suits: &dyn Fn(Gid) -> bool| {
            self.port(node, default.number, suits, |_| true).map(|(port, _)| port)
        };
        // Loopback borrows a GID, as in `cma_bind_loopback`. UCX needs one of the same family.
        let borrowed = || with(&|gid| gid.to_ip().is_ipv4() == ip.is_ipv4()).unwrap_or(default);
        with(&|gid| gid == ip.into()).or_else(|| ip.is_loopback().then(borrowed))
    }

    fn port_with_gid(&self, gid: Gid, pkey: PKey) -> Option<LocalPort> {
        let (node, number) = self.ports.borrow().locate(gid)?;
        Some(self.port(node, number, |own| own == gid, |own| own.admits(pkey))?.0)
    }

    fn source_for(&self, node: NodeId, destination: IpAddr) -> Result<IpAddr, String> {
        if self.port_for_ip(node, destination).is_some() {
            return Ok(destination);
        }
        let Some(default) = self.default_port(node).filter(|port| port.roce) else {
            return Ok(loopback_like(destination));
        };
        // The table has the most useful addresses first, after one that is made from the GUID.
        let is_link_local = matches!(destination, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let suits = |gid: Gid| {
            (gid == default.gid) == is_link_local && gid.to_ip().is_ipv4() == destination.is_ipv4()
        };
        let (first, _) = self
            .port(node, default.number, suits, |_| true)
            .ok_or("the host has no address of that family")?;
        if destination.is_multicast() {
            return Ok(first.gid.to_ip());
        }
        self.path(&first, destination.into())?;
        // Packets leave through the fabric's interface, even if the kernel would choose another.
        let routed = Probe::new(first.interface, destination).and_then(|probe| probe.source());
        let routed = routed.ok().filter(|&ip| self.port_for_ip(node, ip).is_some());
        Ok(routed.unwrap_or(first.gid.to_ip()))
    }

    fn path(&self, from: &LocalPort, to: Gid) -> Result<Path, String> {
        let describe = |node, number| Some(self.port(node, number, |_| true, |_| true)?.1);
        let near = describe(from.node, from.number).ok_or("the port has no GID or no P_Key")?;
        let path = if from.roce {
            Path::routed(from.gid, to, near.mtu)
        } else {
            let far = self.ports.borrow().locate(to).and_then(|(node, port)| describe(node, port));
            let far = far.ok_or_else(|| format!("no port has the GID {to}"))?;
            Path::switched((from.gid, near.lid), (to, far.lid), from.pkey, near.mtu.min(far.mtu))
        };
        match self.ports.borrow().route(from.node, &path.address(from)).reach {
            Reach::Nowhere { cause } => Err(cause),
            _ => Ok(path),
        }
    }

    fn resolve(&self, from: &LocalPort, to: Gid) -> Result<Resolution, String> {
        let address = self.path(from, to)?.address(from);
        self.ports.borrow().resolve(from.node, &address).map_err(|refusal| refusal.cause)
    }

    fn hardware_address(&self, interface: u32) -> Option<[u8; 6]> {
        self.ports.borrow().hardware_address(interface)
    }
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}
