//! Binding. All nodes share the host's IP addresses, so they share its ports too.

use super::identifier::Stage;
use super::{Handle, Identifier, Manager, PortSpace};
use crate::cm::{Directory, Error, LocalPort, SocketAddress};
use rustc_hash::FxHashMap;
use std::ops::Range;
use wire::NodeId;
use wire::cm::ServiceId;

/// Linux's default `ip_local_port_range`.
const EPHEMERAL: Range<u16> = 32768..61000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Port {
    space: PortSpace,
    number: u16,
}

impl Port {
    pub fn of(service: ServiceId) -> Option<Self> {
        Some(Self { space: PortSpace::from_code(service.0 >> 16)?, number: service.port() })
    }
}

pub(super) struct PortTable {
    holders: FxHashMap<Port, Vec<Handle>>,
    /// How many identifiers that requests to a port have made still exist, and their node.
    offspring: FxHashMap<Port, (u32, NodeId)>,
    random: fastrand::Rng,
}

impl PortTable {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { holders: FxHashMap::default(), offspring: FxHashMap::default(), random }
    }

    pub fn holders(&self, port: Port) -> &[Handle] {
        self.holders.get(&port).map_or(&[], Vec::as_slice)
    }

    pub fn release(&mut self, port: Port, handle: Handle) {
        let holders = self.holders.entry(port).or_default();
        holders.retain(|&holder| holder != handle);
        if holders.is_empty() {
            self.holders.remove(&port);
        }
    }

    pub fn add_offspring(&mut self, port: Port, node: NodeId) {
        let (count, _) = self.offspring.get(&port).copied().unwrap_or_default();
        self.offspring.insert(port, (count + 1, node));
    }

    pub fn remove_offspring(&mut self, port: Port) {
        if let Some((count @ 2.., node)) = self.offspring.remove(&port) {
            self.offspring.insert(port, (count - 1, node));
        }
    }

    fn ephemeral(&mut self, space: PortSpace) -> Option<Port> {
        let start = self.random.u16(EPHEMERAL);
        (start..EPHEMERAL.end)
            .chain(EPHEMERAL.start..start)
            .map(|number| Port { space, number })
            .find(|port| !self.holders.contains_key(port))
    }
}

impl Manager {
    pub(in crate::cm) fn bind(
        &mut self,
        handle: Handle,
        mut address: SocketAddress,
        directory: &impl Directory,
    ) -> Result<(), Error> {
        let id = self.get(handle);
        if id.stage != Stage::Idle {
            return Err(Error::Invalid("the identifier is bound already"));
        }
        let device = if address.is_wildcard() {
            None
        } else {
            Some(device_with(&address, id.node, directory).ok_or(Error::NotLocal(address))?)
        };
        let space = space_of(id, &address).ok_or(Error::NotLocal(address))?;
        let port = match address.port() {
            0 => self.ports.ephemeral(space).ok_or(Error::NoFreePort)?,
            number => Port { space, number },
        };
        match &mut address {
            SocketAddress::Ip(address) => address.set_port(port.number),
            SocketAddress::Ib(address) => {
                (address.service, address.service_mask) = (space.service_id(port.number), u64::MAX);
            }
        }
        self.check_sharing(handle, port, address, self.get(handle).reuse_address)?;
        self.ports.holders.entry(port).or_default().push(handle);
        let id = self.get_mut(handle);
        (id.stage, id.source, id.device) = (Stage::Bound, Some(address), device);
        id.held_port = Some(port);
        Ok(())
    }

    /// The node on which a program seems about to listen for `service`: it has bound the port, or
    /// has listened there before and still has a connection from that time.
    pub(super) fn likely_listener(&self, service: ServiceId) -> Option<NodeId> {
        let port = Port::of(service)?;
        let mut holders = self.ports.holders(port).iter().map(|&holder| self.get(holder));
        let bound = holders.find(|holder| holder.stage == Stage::Bound).map(|holder| holder.node);
        bound.or_else(|| self.ports.offspring.get(&port).map(|&(_, node)| node))
    }

    /// Whether the others who hold `port` leave room for `wanted`.
    pub(super) fn check_sharing(
        &self,
        handle: Handle,
        port: Port,
        wanted: SocketAddress,
        reuse: bool,
    ) -> Result<(), Error> {
        let keeps_to_family = self.get(handle).keeps_to_family(&wanted);
        for &holder in self.ports.holders(port).iter().filter(|&&holder| holder != handle) {
            let holder = self.get(holder);
            let held = holder.source.expect("a holder is bound");
            let apart =
                keeps_to_family && holder.keeps_to_family(&held) && !wanted.same_family(&held);
            if apart || (reuse && holder.reuse_address) {
                continue;
            }
            if wanted.is_wildcard() || held.is_wildcard() {
                return Err(Error::Overlap { wanted, held });
            }
            if wanted.same_host(&held) {
                return Err(Error::InUse(wanted));
            }
        }
        Ok(())
    }
}

/// The port of `node` that has a given address.
pub(super) fn device_with(
    address: &SocketAddress,
    node: NodeId,
    directory: &impl Directory,
) -> Option<LocalPort> {
    match address {
        SocketAddress::Ip(address) => directory.port_for_ip(node, address.ip().to_canonical()),
        SocketAddress::Ib(address) => {
            directory.port_with_gid(address.gid, address.partition()).filter(|at| at.node == node)
        }
    }
}

/// An `AF_IB` address can name a port space in its service id, and `RDMA_PS_IB` may use any.
fn space_of(id: &Identifier, address: &SocketAddress) -> Option<PortSpace> {
    let SocketAddress::Ib(address) = address else { return Some(id.space) };
    let choices: &[PortSpace] = match id.space {
        PortSpace::Ib => &[PortSpace::Ib, PortSpace::Tcp, PortSpace::Udp],
        _ => &[id.space],
    };
    let agrees = |space: &PortSpace| {
        ((space.service_id(0).0 ^ address.service.0) & address.service_mask) >> 16 == 0
    };
    choices.iter().copied().find(agrees)
}
