//! From addresses to ports, and from ports to a path.

use super::identifier::Stage;
use super::ports::device_with;
use super::{Event, EventKind, Handle, Identifier, Manager};
use crate::cm::{Directory, Error, IbAddress, LocalPort, Path, Resolution, SocketAddress};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};
use wire::cm::{PathRecord, TimeCode};
use wire::{Gid, Lid, Mtu};

/// Both ends, with every wildcard filled in.
struct Ends {
    source: SocketAddress,
    destination: SocketAddress,
    device: LocalPort,
    destination_gid: Gid,
}

/// An identifier's wait for the next hop towards its destination.
pub(super) struct Search {
    pub handle: Handle,
    ends: Ends,
    began: Instant,
    timeout: Duration,
    pub next_look: Instant,
}

impl Manager {
    pub(in crate::cm) fn resolve_address(
        &mut self,
        handle: Handle,
        (source, destination): (Option<SocketAddress>, SocketAddress),
        timeout_ms: u32,
        directory: &impl Directory,
    ) -> Result<(), Error> {
        let source = self.get(handle).source.or(source).unwrap_or(destination.wildcard());
        if !source.same_family(&destination) {
            return Err(Error::Invalid("the source and the destination differ in family"));
        }
        match self.get(handle).stage {
            Stage::Idle => self.bind(handle, source, directory)?,
            Stage::Bound => {}
            _ => return Err(Error::Invalid("the identifier is listening or resolved already")),
        }
        match self.find_ends(self.get(handle), destination, directory) {
            Ok(ends) => {
                let (began, timeout) =
                    (self.protocol.now(), Duration::from_millis(timeout_ms.into()));
                self.get_mut(handle).stage = Stage::Searching;
                self.pursue(Search { handle, ends, began, timeout, next_look: began }, directory);
            }
            Err(cause) => self.fail_to_resolve(handle, destination, libc::EHOSTUNREACH, &cause),
        }
        Ok(())
    }

    /// Looks again for the next hops that have not answered.
    pub fn pursue_searches(&mut self, directory: &impl Directory) {
        let now = self.protocol.now();
        let due = Vec::from_iter(self.searches.extract_if(.., |search| search.next_look <= now));
        due.into_iter().for_each(|search| self.pursue(search, directory));
    }

    /// As `process_one_req` does. A subnet is asked only for the route.
    fn pursue(&mut self, search: Search, directory: &impl Directory) {
        let Search { handle, began, timeout, .. } = search;
        let Ends { source, destination, device, destination_gid } = search.ends;
        let resolution = match device.roce && !destination_gid.is_multicast() {
            true => directory.resolve(&device, destination_gid),
            false => Ok(Resolution::Found { hop_limit: None }),
        };
        let waited = self.protocol.now() - began;
        match resolution {
            Ok(Resolution::Found { hop_limit }) => {
                let id = self.get_mut(handle);
                (id.source, id.destination) = (Some(source), Some(destination));
                (id.device, id.destination_gid) = (Some(device), destination_gid);
                (id.stage, id.hop_limit) = (Stage::AddressResolved, hop_limit);
                self.post(Event::new(handle, EventKind::AddressResolved));
            }
            Ok(Resolution::Pending) if waited < timeout => {
                let next_look = began + timeout.min(waited + wire::roce::pause_in_search(waited));
                self.searches.push(Search { next_look, ..search });
            }
            Ok(Resolution::Pending) => {
                let cause = "neither it nor a router to it answers on the network";
                self.fail_to_resolve(handle, destination, libc::ETIMEDOUT, cause);
            }
            Err(cause) => self.fail_to_resolve(handle, destination, libc::EHOSTUNREACH, &cause),
        }
    }

    fn fail_to_resolve(&mut self, handle: Handle, address: SocketAddress, errno: i32, cause: &str) {
        self.get_mut(handle).stage = Stage::Bound;
        let cause = format!("cannot resolve {address}: {cause}");
        self.post(Event::failure(handle, EventKind::AddressError, -errno, cause));
    }

    fn find_ends(
        &self,
        id: &Identifier,
        destination: SocketAddress,
        directory: &impl Directory,
    ) -> Result<Ends, String> {
        match (id.source.expect("it is bound"), destination) {
            (SocketAddress::Ip(source), SocketAddress::Ip(destination)) => {
                self.find_ip_ends(id, source, destination, directory)
            }
            (SocketAddress::Ib(source), SocketAddress::Ib(destination)) => {
                find_ib_ends(id, source, destination, directory)
            }
            _ => unreachable!("the families agree"),
        }
    }

    fn find_ip_ends(
        &self,
        id: &Identifier,
        mut source: SocketAddr,
        mut destination: SocketAddr,
        directory: &impl Directory,
    ) -> Result<Ends, String> {
        if destination.ip().is_unspecified() {
            destination.set_ip(match source.ip() {
                ip if !ip.is_unspecified() => ip,
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        let ip = destination.ip().to_canonical();
        if source.ip().is_unspecified() {
            source.set_ip(match (directory.source_for(id.node, ip)?, destination) {
                (IpAddr::V4(chosen), SocketAddr::V6(_)) => chosen.to_ipv6_mapped().into(),
                (chosen, _) => chosen,
            });
        }
        let (source, destination) = (SocketAddress::Ip(source), SocketAddress::Ip(destination));
        let device = device_with(&source, id.node, directory)
            .ok_or_else(|| Error::NotLocal(source).to_string())?;
        let destination_gid = match self.peer_port(id, &destination, directory) {
            Some(peer) => peer.gid,
            None if source.is_loopback() && !ip.is_multicast() => {
                return Err(format!("{source} reaches only this host"));
            }
            None if device.roce || ip.is_multicast() => Gid::from(ip),
            None => return Err("only this host's addresses lead into its subnet".into()),
        };
        Ok(Ends { source, destination, device, destination_gid })
    }

    /// The port behind one of the host's addresses: on the node that listens there, if any does.
    fn peer_port(
        &self,
        id: &Identifier,
        destination: &SocketAddress,
        directory: &impl Directory,
    ) -> Option<LocalPort> {
        let service = id.service_id(destination);
        let listener = self.listeners(service).find(|(_, listener)| {
            listener.source.is_some_and(|bound| listener.serves(&bound, destination))
        });
        let node =
            listener.map(|(_, listener)| listener.node).or_else(|| self.likely_listener(service));
        device_with(destination, node.unwrap_or(id.node), directory)
    }

    pub(in crate::cm) fn resolve_route(
        &mut self,
        handle: Handle,
        directory: &impl Directory,
    ) -> Result<(), Error> {
        let event = match find_path(self.awaiting_route(handle)?, directory) {
            Ok(path) => self.take_path(handle, path),
            Err(cause) => Event::failure(handle, EventKind::RouteError, -libc::ENETUNREACH, cause),
        };
        self.post(event);
        Ok(())
    }

    /// Takes a path that the program has found by itself.
    pub(in crate::cm) fn set_route(
        &mut self,
        handle: Handle,
        record: &PathRecord,
    ) -> Result<(), Error> {
        let id = self.awaiting_route(handle)?;
        let lid = |gid: Gid, short| gid.opa_lid().unwrap_or(Lid::from_short(short));
        let path = Path {
            sgid: id.device.expect("the address is resolved").gid,
            dgid: id.destination_gid,
            slid: lid(record.sgid, record.slid),
            dlid: lid(record.dgid, record.dlid),
            pkey: record.pkey,
            service_level: record.service_level,
            flow_label: record.flow_label,
            traffic_class: record.traffic_class,
            hop_limit: record.hop_limit,
            mtu: Mtu::from_code(record.mtu_code.into())
                .ok_or(Error::Invalid("the path record has no valid MTU"))?,
            lifetime: record.lifetime,
        };
        let event = self.take_path(handle, path);
        self.post(event);
        Ok(())
    }

    /// Follows a listener that has appeared on another node since the route was resolved.
    pub(super) fn follow_listener(&mut self, handle: Handle, directory: &impl Directory) {
        let id = self.get(handle);
        let Some(destination @ SocketAddress::Ip(_)) = id.destination else { return };
        let Some(peer) = self.peer_port(id, &destination, directory) else { return };
        if peer.gid != id.destination_gid {
            let id = self.get_mut(handle);
            id.destination_gid = peer.gid;
            id.path = find_path(id, directory).ok().or(id.path);
        }
    }

    fn awaiting_route(&self, handle: Handle) -> Result<&Identifier, Error> {
        Some(self.get(handle))
            .filter(|id| id.stage == Stage::AddressResolved)
            .ok_or(Error::Invalid("a route is resolved once, after the address"))
    }

    fn take_path(&mut self, handle: Handle, path: Path) -> Event {
        let id = self.get_mut(handle);
        (id.path, id.stage) = (Some(path), Stage::RouteResolved);
        Event::new(handle, EventKind::RouteResolved)
    }
}

fn find_ib_ends(
    id: &Identifier,
    source: IbAddress,
    mut destination: IbAddress,
    directory: &impl Directory,
) -> Result<Ends, String> {
    let pkey = destination.partition();
    let device = id
        .device
        .or_else(|| device_with(&SocketAddress::Ib(destination), id.node, directory))
        .or_else(|| directory.port_for_ip(id.node, Ipv4Addr::LOCALHOST.into()))
        .and_then(|port| directory.port_with_gid(port.gid, pkey))
        .ok_or_else(|| format!("no port is in partition {:#06x}", pkey.0))?;
    if SocketAddress::Ib(destination).is_wildcard() {
        destination.gid = device.gid;
    }
    Ok(Ends {
        source: SocketAddress::Ib(IbAddress { gid: device.gid, pkey: device.pkey, ..source }),
        destination: SocketAddress::Ib(destination),
        device,
        destination_gid: destination.gid,
    })
}

fn find_path(id: &Identifier, directory: &impl Directory) -> Result<Path, String> {
    let (Some(device), Some(source), Some(destination)) = (id.device, id.source, id.destination)
    else {
        unreachable!("the address is resolved");
    };
    let mut path = directory
        .path(&device, id.destination_gid)
        .map_err(|cause| format!("no route to {destination}: {cause}"))?;
    if device.roce {
        path.traffic_class = id.type_of_service;
        path.flow_label = flow_label(&source, destination.port());
        path.hop_limit = id.hop_limit.unwrap_or(path.hop_limit);
    }
    if let Some(timeout) = id.ack_timeout {
        path.lifetime = TimeCode(timeout.0.saturating_sub(1)).min(TimeCode::MAX);
    }
    Ok(path)
}

/// Spreads connections over UDP source ports by the rule that Linux uses.
fn flow_label(source: &SocketAddress, destination_port: u16) -> u32 {
    const MASK: u32 = 0xf_ffff;
    match source {
        SocketAddress::Ip(SocketAddr::V6(source)) if source.flowinfo() & MASK != 0 => {
            source.flowinfo() & MASK
        }
        _ => (31 * u32::from(source.port()) + u32::from(destination_port)) & MASK,
    }
}
