//! The one port of a RoCE fabric, whose GIDs follow the host's IP addresses.

use crate::assembly::StartError;
use crate::ports::{PortEvent, Ports};
use host::interfaces::{self, Interface, Watcher};
use host::protocol::{
    DeviceDescription, FabricOptions, GidEntry, LinkKind, NodeId, PortChange, PortDescription,
    PortState, Reach, Route,
};
use rustix::fd::{AsFd, BorrowedFd};
use std::net::IpAddr;
use wire::{Address, Gid, Guid, Lid, Mtu, PKey};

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
const LINK_UP: u8 = 5;
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;

pub struct Roce {
    watcher: Watcher,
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
        let interfaces = by_preference(interfaces::list()?);
        let guid = interfaces.first().and_then(guid_of).unwrap_or(DEFAULT_GUID);
        let mut port = PortDescription {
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
        update_table(&mut port.gids, &gids_of(guid, &interfaces));
        Ok(Self { watcher, guid, port, changes: None })
    }

    fn reach(&self, destination: Gid) -> Reach {
        let is_local = self.locate(destination).is_some();
        if destination.is_multicast() {
            Reach::Group { members: Vec::new(), network: false }
        } else if is_local || destination.to_ip().is_loopback() {
            Reach::Port { node: NODE, port: PORT }
        } else {
            let address = destination.to_ip();
            let cause = format!("{address} is not on this host, and the fabric has no --netdev");
            Reach::Nowhere { cause }
        }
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
        format!("{} {}", rustix::system::uname().nodename().to_string_lossy(), host::device::NAME)
    }

    fn locate(&self, gid: Gid) -> Option<(NodeId, u8)> {
        let known = gid != Gid::ZERO && self.port.gids.iter().any(|entry| entry.gid == gid);
        known.then_some((NODE, PORT))
    }

    fn route(&self, _node: NodeId, address: &Address) -> Route {
        let gids = address.global.and_then(|global| {
            let source = self.port.gids.get(usize::from(global.sgid_index))?.gid;
            (source != Gid::ZERO).then_some((source, global.dgid))
        });
        let reach = match gids {
            Some((_, destination)) => self.reach(destination),
            None => Reach::Nowhere { cause: "the address names no source GID in use".into() },
        };
        Route { reach, slid: Lid::NONE, dlid: Lid::NONE, gids, meter: 0 }
    }

    fn take_changes(&mut self) -> Option<Vec<PortEvent>> {
        self.changes.take()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.watcher.as_fd())
    }

    fn refresh(&mut self) {
        self.watcher.drain();
        let Ok(interfaces) = interfaces::list() else { return };
        let before = self.port.gids.clone();
        update_table(&mut self.port.gids, &gids_of(self.guid, &by_preference(interfaces)));
        if self.port.gids != before {
            let event = PortEvent { node: NODE, port: PORT, change: PortChange::Gids };
            self.changes.get_or_insert_default().push(event);
        }
    }
}

/// The interfaces that have addresses, with the one that best stands for the host first.
fn by_preference(mut interfaces: Vec<Interface>) -> Vec<Interface> {
    interfaces.retain(|interface| !interface.addresses.is_empty());
    interfaces.sort_by_key(|interface| {
        (!interface.running, interface.loopback, !interface.addresses.iter().any(IpAddr::is_ipv4))
    });
    interfaces
}

/// The modified EUI-64 of the interface's hardware address.
fn guid_of(interface: &Interface) -> Option<Guid> {
    let [a, b, c, d, e, f] = interface.hardware_address?;
    Some(Guid(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])))
}

/// As on hardware, a link-local GID made from the GUID comes first, and IPv4 next.
fn gids_of(guid: Guid, interfaces: &[Interface]) -> Vec<GidEntry> {
    let default = GidEntry {
        gid: Gid::new(LINK_LOCAL_PREFIX, guid.0),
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
