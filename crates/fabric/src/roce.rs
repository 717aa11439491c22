//! The one port of a RoCE fabric, whose GIDs follow the host's IP addresses.

use crate::assembly::StartError;
use crate::next_hop;
use crate::ports::{PortEvent, Ports, Resolution, host_description};
use crate::refusal::Refusal;
use management::cm::Path;
use os::interfaces::{self, Interface, Watcher};
use protocol::{
    DeviceDescription, FabricOptions, GidEntry, LinkKind, NodeId, PortChange, PortDescription,
    PortState, Reach, Route,
};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::Errno;
use std::net::IpAddr;
use wire::roce::mtu_within;
use wire::{Address, Gid, GlobalRoute, Guid, Lid, Mtu, PKey};

const NODE: NodeId = NodeId(0);
const PORT: u8 = 1;
/// The GID table grows by this many entries, up to what an address vector can index.
const GID_TABLE_STEP: usize = 16;
const LONGEST_GID_TABLE: usize = 256;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// Locally administered, for a host whose interfaces have no hardware address.
const DEFAULT_GUID: Guid = Guid(0x0273_6f66_7468_6361);
/// Connection management is supported, and GIDs are IP addresses.
const CAPABILITIES: u32 = 1 << 16 | 1 << 26;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;

pub struct Roce {
    watcher: Watcher,
    /// All that the host has.
    interfaces: Vec<Interface>,
    /// The interface that `--netdev` names, as it was last seen.
    netdev: Option<Interface>,
    /// A fault has taken the port down.
    unplugged: bool,
    guid: Guid,
    port: PortDescription,
    changes: Option<Vec<PortEvent>>,
}

impl Roce {
    pub fn new(options: &FabricOptions) -> Result<Self, StartError> {
        if options.topology.is_some() || options.lid.is_some() {
            let cause = "--topology and --lid need --link ib or --link opa";
            return Err(StartError::Options(cause.into()));
        }
        let watcher = Watcher::new()?;
        let interfaces = interfaces::list()?;
        let netdev =
            options.netdev.as_ref().map(|name| find_netdev(&interfaces, name)).transpose()?;
        let used = in_use(&interfaces, netdev.as_ref());
        // Connection managers tell hosts apart by GUID.
        let unnamed =
            if netdev.is_some() { Guid(2 << 56 | fastrand::u64(..1 << 56)) } else { DEFAULT_GUID };
        let guid = used.first().and_then(guid_of).unwrap_or(unnamed);
        let port = PortDescription {
            link: LinkKind::Roce,
            state: PortState::Active,
            physical_state: LINK_UP,
            mtu: Mtu::B4096,
            lid: Lid::NONE,
            lid_mask_count: 0,
            sm_lid: Lid::NONE,
            sm_service_level: 0,
            subnet_timeout: 0,
            capability_mask: CAPABILITIES,
            width: WIDTH_4X,
            speed: SPEED_EDR,
            pkeys: vec![PKey::DEFAULT],
            gids: Vec::new(),
        };
        let mut roce =
            Self { watcher, interfaces, netdev, unplugged: false, guid, port, changes: None };
        roce.follow();
        Ok(roce)
    }

    /// Makes the port reflect the interfaces in use.
    fn follow(&mut self) {
        let interfaces = &in_use(&self.interfaces, self.netdev.as_ref());
        update_table(&mut self.port.gids, &gids_of(self.guid, interfaces, self.netdev.is_some()));
        let mut is_up = !self.unplugged;
        if let Some(netdev) = &mut self.netdev {
            let found = interfaces.iter().find(|interface| interface.index == netdev.index);
            *netdev = found.cloned().unwrap_or(Interface { running: false, ..netdev.clone() });
            let mtu = netdev.mtu().ok().and_then(mtu_within);
            self.port.mtu = mtu.unwrap_or(Mtu::B256);
            is_up &= netdev.running && mtu.is_some();
        }
        (self.port.state, self.port.physical_state) =
            if is_up { (PortState::Active, LINK_UP) } else { (PortState::Down, DISABLED) };
    }

    /// Looks at the interfaces again, and notes what has changed.
    fn survey(&mut self) {
        let Ok(interfaces) = interfaces::list() else { return };
        let before = (self.port.clone(), std::mem::replace(&mut self.interfaces, interfaces));
        self.follow();
        if (&self.port, &self.interfaces) != (&before.0, &before.1) {
            let is_active = self.port.state == PortState::Active;
            let changes = [
                (self.port.gids != before.0.gids, PortChange::Gids),
                (
                    self.port.state != before.0.state,
                    if is_active { PortChange::Active } else { PortChange::Down },
                ),
            ];
            let events = changes.into_iter().filter(|(happened, _)| *happened);
            let events = events.map(|(_, change)| PortEvent { node: NODE, port: PORT, change });
            self.changes.get_or_insert_default().extend(events);
        }
    }

    /// The source and destination of the packets for an address.
    fn gids(&self, address: &Address) -> Option<(Gid, Gid)> {
        let GlobalRoute { sgid_index, dgid, .. } = address.global?;
        let source = self.port.gids.get(usize::from(sgid_index))?.gid;
        // As with IP, what goes to loopback comes from there, whether or not the table shows it.
        let is_loopback =
            dgid.to_ip().is_loopback() && source.to_ip().is_ipv4() == dgid.to_ip().is_ipv4();
        (source != Gid::ZERO).then_some((if is_loopback { dgid } else { source }, dgid))
    }

    /// Where an address leads while the port is up. The errors are those of `rdma_resolve_ip`.
    fn reach(&self, address: &Address) -> Result<Reach, Refusal> {
        let refuse = |errno, cause: String| Err(Refusal::new(errno, cause));
        let Some((source, destination)) = self.gids(address) else {
            return refuse(Errno::INVAL, "the address names no source GID in use".into());
        };
        let (from, to) = (source.to_ip(), destination.to_ip());
        let reach = match &self.netdev {
            _ if to.is_unspecified() => refuse(Errno::INVAL, "the destination GID is zero".into()),
            _ if from.is_ipv4() != to.is_ipv4() => refuse(
                Errno::INVAL,
                format!("the source GID, {from}, and the destination, {to}, differ in IP version"),
            ),
            _ if self.locate(destination).is_some() || to.is_loopback() => {
                Ok(Reach::Port { node: NODE, port: PORT })
            }
            None => refuse(
                Errno::NETUNREACH,
                format!("{to} is not on this host, and the fabric has no --netdev"),
            ),
            Some(Interface { name, addresses, .. }) if !addresses.contains(&from) => refuse(
                Errno::NETUNREACH,
                format!(
                    "the source GID, {from}, is not an address of {name}; use another GID index"
                ),
            ),
            Some(_) => Ok(Reach::Network),
        };
        if to.is_multicast() {
            return Ok(Reach::Group { members: Vec::new(), network: reach.is_ok() });
        }
        reach
    }
}

impl Ports for Roce {
    fn find_node(&self, name: Option<&str>) -> Result<NodeId, String> {
        name.map_or(Ok(NODE), |_| Err("--node needs a fabric with a --topology".into()))
    }

    fn describe(&self, node: NodeId) -> Option<DeviceDescription> {
        (node == NODE).then(|| DeviceDescription {
            node_guid: self.guid,
            system_image_guid: self.guid,
            ports: vec![self.port.clone()],
        })
    }

    fn node_name(&self, _node: NodeId) -> String {
        host_description()
    }

    fn locate(&self, gid: Gid) -> Option<(NodeId, u8)> {
        let known = gid != Gid::ZERO && self.port.gids.iter().any(|entry| entry.gid == gid);
        known.then_some((NODE, PORT))
    }

    fn route(&self, _node: NodeId, address: &Address) -> Route {
        let reach = match self.reach(address) {
            _ if self.port.state != PortState::Active => {
                Reach::Nowhere { cause: "the port is down".into() }
            }
            reach => reach.unwrap_or_else(|refusal| Reach::Nowhere { cause: refusal.cause }),
        };
        Route { reach, slid: Lid::NONE, dlid: Lid::NONE, gids: self.gids(address), meter: 0 }
    }

    /// As `ib_resolve_eth_dmac` does.
    fn resolve(&self, _node: NodeId, address: &Address) -> Result<Resolution, Refusal> {
        match (self.reach(address)?, &self.netdev, address.global) {
            (Reach::Network, Some(netdev), Some(global)) => {
                let to = global.dgid.to_ip();
                next_hop::resolve(netdev, to).map_err(|error| {
                    let cause = format!("cannot find a way to {to} on {}: {error}", netdev.name);
                    Refusal::new(Errno::from_io_error(&error).unwrap_or(Errno::IO), cause)
                })
            }
            (Reach::Port { .. }, ..) => Ok(Resolution::Found { hop_limit: Some(Path::HOP_LIMIT) }),
            _ => Ok(Resolution::Found { hop_limit: None }),
        }
    }

    fn hardware_address(&self, interface: u32) -> Option<[u8; 6]> {
        let found = self.interfaces.iter().find(|known| known.index == interface)?;
        Some(found.hardware_address.unwrap_or_default())
    }

    fn take_changes(&mut self) -> Option<Vec<PortEvent>> {
        self.changes.take()
    }

    fn network_interface(&self) -> Option<u32> {
        self.netdev.as_ref().map(|netdev| netdev.index)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.watcher.as_fd())
    }

    fn refresh(&mut self) {
        self.watcher.drain();
        self.survey();
    }

    fn set_link(&mut self, node: Option<&str>, port: u8, up: bool) -> Result<(), String> {
        if node.is_some() || port != PORT {
            return Err(
                "a RoCE fabric has one port and no topology: use port=down or port=up".into()
            );
        }
        self.unplugged = !up;
        self.survey();
        Ok(())
    }
}

fn find_netdev(interfaces: &[Interface], name: &str) -> Result<Interface, StartError> {
    let Some(found) = interfaces.iter().find(|interface| interface.name == name) else {
        let names: Vec<_> = interfaces.iter().map(|interface| interface.name.as_str()).collect();
        let cause =
            format!("there is no network interface {name}; this host has {}", names.join(", "));
        return Err(StartError::Options(cause));
    };
    match found.mtu()? {
        mtu if mtu_within(mtu).is_some() => Ok(found.clone()),
        mtu => Err(StartError::Options(format!("{name}'s MTU of {mtu} is too small for RoCE"))),
    }
}

/// The interfaces whose addresses are GIDs, with the one that best stands for the host first.
fn in_use(all: &[Interface], netdev: Option<&Interface>) -> Vec<Interface> {
    let mut interfaces = all.to_vec();
    if let Some(netdev) = netdev {
        interfaces.retain(|interface| interface.index == netdev.index);
        return interfaces;
    }
    // No adapter has a loopback GID, so programs do not know to pass one over.
    if all.iter().flat_map(|interface| &interface.addresses).any(|ip| !ip.is_loopback()) {
        interfaces
            .iter_mut()
            .for_each(|interface| interface.addresses.retain(|ip| !ip.is_loopback()));
    }
    interfaces.retain(|interface| !interface.addresses.is_empty());
    interfaces
        .sort_by_key(|interface| (!interface.running, interface.loopback, !has_ipv4(interface)));
    interfaces
}

fn has_ipv4(interface: &Interface) -> bool {
    interface.addresses.iter().any(IpAddr::is_ipv4)
}

/// The modified EUI-64 of the interface's hardware address.
fn guid_of(interface: &Interface) -> Option<Guid> {
    let [a, b, c, d, e, f] = interface.hardware_address?;
    Some(Guid(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])))
}

/// As on hardware, a link-local GID comes first, and IPv4 next. The first is made from the GUID,
/// unless it must work on a network and the interface has such an address.
fn gids_of(guid: Guid, interfaces: &[Interface], networked: bool) -> Vec<GidEntry> {
    let own =
        interfaces.first().filter(|_| networked).into_iter().flat_map(|first| &first.addresses);
    let link_local =
        own.map(|&ip| Gid::from(ip)).find(|gid| gid.subnet_prefix() == LINK_LOCAL_PREFIX);
    let default = GidEntry {
        gid: link_local.unwrap_or(Gid::new(LINK_LOCAL_PREFIX, guid.0)),
        interface_index: interfaces.first().map_or(1, |interface| interface.index),
    };
    let addresses = interfaces.iter().flat_map(|interface| {
        let entry = |&ip: &IpAddr| GidEntry { gid: ip.into(), interface_index: interface.index };
        interface.addresses.iter().map(entry)
    });
    let mut entries: Vec<_> = addresses.filter(|entry| entry.gid != default.gid).collect();
    entries.sort_by_key(|entry| {
        (entry.gid.to_ip().is_ipv6(), entry.gid.subnet_prefix() == LINK_LOCAL_PREFIX)
    });
    entries.insert(0, default);
    entries
}

/// Makes `table` hold `wanted`. An entry that stays keeps its index, which QPs may be using.
fn update_table(table: &mut Vec<GidEntry>, wanted: &[GidEntry]) {
    for entry in table.iter_mut().filter(|entry| !wanted.contains(entry)) {
        *entry = GidEntry::default();
    }
    let length = wanted.len().next_multiple_of(GID_TABLE_STEP).min(LONGEST_GID_TABLE);
    table.resize(length.max(table.len()), GidEntry::default());
    for entry in wanted {
        if !table.contains(entry)
            && let Some(free) = table.iter_mut().find(|slot| slot.gid == Gid::ZERO)
        {
            *free = *entry;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(ip: &str) -> GidEntry {
        GidEntry { gid: ip.parse::<IpAddr>().unwrap().into(), interface_index: 1 }
    }

    #[test]
    fn a_gid_keeps_its_index_while_others_come_and_go() {
        let [a, b, c, d] = ["fe80::1", "10.0.0.1", "10.0.0.2", "10.0.0.3"].map(entry);
        let mut table = Vec::new();
        update_table(&mut table, &[a, b, c]);
        update_table(&mut table, &[a, c]);
        assert_eq!(table[..3], [a, GidEntry::default(), c]);
        update_table(&mut table, &[a, c, d]);
        assert_eq!((&table[..3], table.len()), (&[a, d, c][..], GID_TABLE_STEP));
    }
}
