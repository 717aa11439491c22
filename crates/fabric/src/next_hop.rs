//! Asks the kernel for the way to another host, as Linux's `addr_resolve` does.

use crate::ports::Resolution;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use os::interfaces::Interface;
use os::udp::Probe;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use std::io::{self, ErrorKind};
use std::net::IpAddr;

/// Starts a search for the next hop if the kernel does not know it, and does not wait.
pub fn resolve(interface: &Interface, to: IpAddr) -> io::Result<Resolution> {
    let probe = Probe::new(interface.index, to)?;
    let (mut next_hop, mut hop_limit) = (to, probe.default_hop_limit()?);
    for attribute in route(interface.index, to)?.attributes {
        match attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(ip))
            | RouteAttribute::Via(RouteVia::Inet(ip)) => next_hop = ip.into(),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip))
            | RouteAttribute::Via(RouteVia::Inet6(ip)) => next_hop = ip.into(),
            RouteAttribute::Metrics(metrics) => {
                for metric in metrics {
                    if let RouteMetric::Hoplimit(limit @ 1..=255) = metric {
                        hop_limit = limit as u8;
                    }
                }
            }
            _ => {}
        }
    }
    match interface.has_neighbours.then(|| neighbour(interface.index, next_hop)).transpose()? {
        Some(NeighbourState::Incomplete) => Ok(Resolution::Pending),
        Some(NeighbourState::None | NeighbourState::Failed) => {
            probe.solicit().map(|()| Resolution::Pending)
        }
        _ => Ok(Resolution::Found { hop_limit: Some(hop_limit) }),
    }
}

fn route(interface: u32, to: IpAddr) -> io::Result<RouteMessage> {
    let mut query = RouteMessage::default();
    query.header.address_family = family(to);
    query.header.destination_prefix_length = if to.is_ipv4() { 32 } else { 128 };
    query.attributes = vec![RouteAttribute::Destination(to.into()), RouteAttribute::Oif(interface)];
    match ask(RouteNetlinkMessage::GetRoute(query))? {
        RouteNetlinkMessage::NewRoute(route) => Ok(route),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}

fn neighbour(interface: u32, ip: IpAddr) -> io::Result<NeighbourState> {
    let mut query = NeighbourMessage::default();
    (query.header.family, query.header.ifindex) = (family(ip), interface);
    query.attributes = vec![NeighbourAttribute::Destination(ip.into())];
    match ask(RouteNetlinkMessage::GetNeighbour(query)) {
        Ok(RouteNetlinkMessage::NewNeighbour(neighbour)) => Ok(neighbour.header.state),
        Ok(_) => Err(ErrorKind::InvalidData.into()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(NeighbourState::None),
        Err(error) => Err(error),
    }
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The kernel has answered by the time that the query is sent.
fn ask(query: RouteNetlinkMessage) -> io::Result<RouteNetlinkMessage> {
    let mut message = NetlinkMessage::from(query);
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = [0; 4096];
    message.serialize(&mut bytes[..message.buffer_len()]);

    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::send(&socket, &bytes[..message.buffer_len()], SendFlags::empty())?;
    let (length, _) = net::recv(&socket, &mut bytes, RecvFlags::empty())?;
    match NetlinkMessage::deserialize(&bytes[..length]).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(answer) => Ok(answer),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}
