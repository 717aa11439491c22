//! Joining multicast groups. A join only names the group: `ibv_attach_mcast` subscribes to it.

use super::identifier::Stage;
use super::{ChannelId, Detail, Event, EventKind, Handle, Manager, PortSpace, Service};
use crate::cm::{Error, LocalPort, Path, SocketAddress};
use std::net::IpAddr;
use wire::{Gid, Lid, Mtu, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JoinHandle(pub u32);

impl JoinHandle {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

pub(super) struct Join {
    owner: Handle,
    pub user: u64,
    pub events_reported: u32,
}

/// How many multicast LIDs InfiniBand has.
const MULTICAST_LIDS: u64 = 0xffff - 0xc000;
/// What follows the scope in the MGID of an IPv4 group, an IPv6 group, and one that the subnet
/// has named (RFC 4391, section 4, and IBTA volume 1, section 4.1.1).
const IPV4_SIGNATURE: u16 = 0x401b;
const IPV6_SIGNATURE: u16 = 0x601b;
const ASSIGNED_SIGNATURE: u16 = 0xa01b;

impl Manager {
    pub(in crate::cm) fn join(
        &mut self,
        handle: Handle,
        user: u64,
        group: SocketAddress,
    ) -> Result<JoinHandle, Error> {
        let id = self.get(handle);
        let (Stage::Bound | Stage::AddressResolved, Some(device), Service::Datagram) =
            (id.stage, id.device, id.service)
        else {
            return Err(Error::Invalid("a join needs a UD identifier that is bound to a device"));
        };
        let join = JoinHandle(self.joins.vacant_key() as u32);
        let mgid = group_gid(group, &device, id.space, join)
            .filter(|mgid| mgid.is_multicast())
            .ok_or(Error::Invalid("the address names no multicast group"))?;
        let mut path = Path::routed(device.gid, mgid, Mtu::default());
        path.traffic_class = id.type_of_service;
        if !device.roce {
            let offset = mgid.interface_id() % MULTICAST_LIDS;
            (path.dlid, path.hop_limit) = (Lid(Lid::FIRST_MULTICAST.0 + offset as u32), 1);
        }
        let (qkey, address) = (id.qkey(), path.address(&device));
        self.joins.insert(Join { owner: handle, user, events_reported: 0 });
        self.get_mut(handle).joins.push(join);
        self.post(Event {
            join: Some(join),
            detail: Detail::Datagram { qpn: Qpn::MULTICAST, qkey, address },
            ..Event::new(handle, EventKind::MulticastJoin)
        });
        Ok(join)
    }

    /// Returns how many events the program was given about the join.
    pub(in crate::cm) fn leave(&mut self, channel: ChannelId, join: u32) -> Result<u32, Error> {
        let owner = self.joins.get(join as usize).ok_or(Error::UnknownHandle(join))?.owner;
        self.find(channel, owner.0)?;
        let join = JoinHandle(join);
        self.withdraw(owner, |event| event.join == Some(join));
        self.get_mut(owner).joins.retain(|&other| other != join);
        Ok(self.joins.remove(join.index()).events_reported)
    }
}

/// On RoCEv2 a group's GID is its IP address. On InfiniBand it is derived as IPoIB derives it.
fn group_gid(
    group: SocketAddress,
    device: &LocalPort,
    space: PortSpace,
    join: JoinHandle,
) -> Option<Gid> {
    let ip = match group {
        SocketAddress::Ib(address) if !group.is_wildcard() => return Some(address.gid),
        SocketAddress::Ip(address) if !group.is_wildcard() => Some(address.ip()),
        _ => None,
    };
    if device.roce {
        return ip.map(Gid::from);
    }
    let (signature, bits) = match ip {
        None => (ASSIGNED_SIGNATURE, u128::from(join.0) + 1),
        Some(ip) if !ip.is_multicast() => return None,
        Some(IpAddr::V6(ip)) if ip.segments()[1] == ASSIGNED_SIGNATURE => {
            return Some(Gid(ip.octets()));
        }
        Some(IpAddr::V4(ip)) => (IPV4_SIGNATURE, u128::from(ip.to_bits() & 0x0fff_ffff)),
        Some(IpAddr::V6(ip)) => (IPV6_SIGNATURE, ip.to_bits() & ((1 << 80) - 1)),
    };
    // Linux keeps these groups apart from IPoIB's own by changing the signature.
    let signature =
        if ip.is_some() && space == PortSpace::Udp { signature & 0xff00 | 1 } else { signature };
    let prefix = 0xff12 << 32 | u128::from(signature) << 16 | u128::from(device.pkey.0 | 0x8000);
    Some(Gid((prefix << 80 | bits).to_be_bytes()))
}
