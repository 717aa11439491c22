//! Which files a device has, and what they say. The shape and the formats are Linux's.

use super::directory::{Entry, Listing};
use crate::traffic::Totals;
use os::interfaces;
use protocol::device::Rate;
use protocol::device::{self, NAME, PCI_ADDRESS, PCI_BUS};
use protocol::files::DeviceFile;
use protocol::{DeviceDescription, LinkKind, NodeId, PortDescription, PortState};
use std::fmt::Display;
use wire::Counter;
use wire::Gid;

/// Counters that Linux shows, for things that cannot happen here.
const IDLE_COUNTERS: [&str; 4] =
    ["port_rcv_errors", "port_xmit_discards", "port_xmit_wait", "symbol_error"];

/// Adds entries under one directory of a listing.
struct Folder<'a> {
    listing: &'a mut Listing,
    path: String,
}

impl<'a> Folder<'a> {
    fn new(listing: &'a mut Listing, path: impl Into<String>) -> Self {
        Self { listing, path: path.into() }
    }

    fn text(&mut self, name: impl Display, value: impl Display) {
        self.listing.insert(format!("{}/{name}", self.path), Entry::Text(format!("{value}\n")));
    }

    /// A relative link to `target`, which is given from the tree's root.
    fn link(&mut self, name: impl Display, target: &str) {
        let path = format!("{}/{name}", self.path);
        let up = "../".repeat(path.matches('/').count() - 1);
        let target = target.strip_prefix("sys/").unwrap_or(target);
        self.listing.insert(path, Entry::Link(format!("{up}{target}")));
    }

    /// A link out of the tree, into the host's own sysfs.
    fn host_link(&mut self, name: impl Display, target: impl Into<String>) {
        self.listing.insert(format!("{}/{name}", self.path), Entry::Link(target.into()));
    }
}

fn function_path() -> String {
    format!("sys/devices/{PCI_BUS}/{PCI_ADDRESS}")
}

fn port_path(port: u8) -> String {
    format!("{}/infiniband/{NAME}/ports/{port}", function_path())
}

pub fn attributes(description: &DeviceDescription, node_name: &str) -> Listing {
    let mut listing = Listing::new();
    add_pci_function(&mut listing, description);

    let mut adapter = add_class_device(&mut listing, "infiniband", NAME);
    adapter.text("node_type", "1: CA");
    adapter.text("node_desc", node_name);
    adapter.text("node_guid", hex_groups(&description.node_guid.0.to_be_bytes()));
    adapter.text("sys_image_guid", hex_groups(&description.system_image_guid.0.to_be_bytes()));
    adapter.text("fw_ver", device::FIRMWARE_VERSION);
    adapter.text("hw_rev", "0x0");
    adapter.text("hca_type", "softhca");
    adapter.text("board_id", "softhca");

    let mut verbs = add_device_file(&mut listing, "infiniband_verbs", DeviceFile::Uverbs);
    verbs.text("ibdev", NAME);
    verbs.text("abi_version", 1);
    add_device_file(&mut listing, "misc", DeviceFile::RdmaCm).text("abi_version", 4);
    let mut classes = Folder::new(&mut listing, "sys/class");
    classes.text("infiniband_verbs/abi_version", 6);
    classes.text("infiniband_mad/abi_version", 5);

    for (port, number) in description.ports.iter().zip(1..) {
        add_port(Folder::new(&mut listing, port_path(number)), port);
        if port.link != LinkKind::Roce {
            for file in [DeviceFile::Umad(number - 1), DeviceFile::Issm(number - 1)] {
                let mut folder = add_device_file(&mut listing, "infiniband_mad", file);
                folder.text("ibdev", NAME);
                folder.text("port", number);
            }
        }
    }
    listing
}

pub fn counters(node: NodeId, description: &DeviceDescription, totals: &Totals) -> Listing {
    let mut listing = Listing::new();
    for number in 1..=description.ports.len() as u8 {
        let mut folder = Folder::new(&mut listing, port_path(number));
        let traffic = totals.port(node, number);
        for (direction, volume) in [("xmit", traffic.sent), ("rcv", traffic.received)] {
            // Data is counted in words of four bytes.
            folder.text(format!("counters/port_{direction}_data"), volume.bytes / 4);
            folder.text(format!("counters/port_{direction}_packets"), volume.packets);
        }
        for name in IDLE_COUNTERS {
            folder.text(format!("counters/{name}"), 0);
        }
        for &counter in Counter::ALL {
            folder.text(format!("hw_counters/{}", counter.name()), totals.count(node, counter));
        }
    }
    listing
}

fn add_pci_function(listing: &mut Listing, description: &DeviceDescription) {
    Folder::new(listing, "sys/bus/pci/devices").link(PCI_ADDRESS, &function_path());
    let mut function = Folder::new(listing, function_path());
    function.text("vendor", format_args!("{:#06x}", device::VENDOR_ID & 0xffff));
    function.text("device", format_args!("{:#06x}", wire::quirks::PART_ID));
    function.text("numa_node", -1);
    let default_gid = description.ports.first().and_then(|port| port.gids.first());
    if let Some(name) = default_gid.and_then(|entry| interfaces::name_of(entry.interface_index)) {
        function.host_link(format_args!("net/{name}"), format!("/sys/class/net/{name}"));
    }
}

/// Makes the directory of a device in a class, with its links in both directions.
fn add_class_device<'a>(listing: &'a mut Listing, class: &str, name: &str) -> Folder<'a> {
    let path = format!("{}/{class}/{name}", function_path());
    Folder::new(listing, format!("sys/class/{class}")).link(name, &path);
    let mut folder = Folder::new(listing, path);
    folder.link("device", &function_path());
    folder
}

fn add_device_file<'a>(listing: &'a mut Listing, class: &str, file: DeviceFile) -> Folder<'a> {
    // The library reports it as a character device.
    listing.insert(format!("dev/infiniband/{}", file.name()), Entry::Text(String::new()));
    let mut folder = add_class_device(listing, class, &file.name());
    let (major, minor) = file.numbers();
    folder.text("dev", format_args!("{major}:{minor}"));
    folder
}

fn add_port(mut folder: Folder, port: &PortDescription) {
    let is_roce = port.link == LinkKind::Roce;
    folder.text("link_layer", if is_roce { "Ethernet" } else { "InfiniBand" });
    folder.text("state", format_args!("{}: {}", port.state as u8, state_name(port.state)));
    let physical = port.physical_state;
    folder.text("phys_state", format_args!("{physical}: {}", physical_state_name(physical)));
    folder.text("rate", rate(port.width, port.speed));
    folder.text("lid", port.lid);
    folder.text("lid_mask_count", port.lid_mask_count);
    folder.text("sm_lid", port.sm_lid);
    folder.text("sm_sl", port.sm_service_level);
    folder.text("cap_mask", format_args!("{:#010x}", port.capability_mask));
    for (index, pkey) in port.pkeys.iter().enumerate() {
        folder.text(format_args!("pkeys/{index}"), format_args!("{:#06x}", pkey.0));
    }
    for (index, entry) in port.gids.iter().enumerate() {
        folder.text(format_args!("gids/{index}"), hex_groups(&entry.gid.0));
        if entry.gid != Gid::ZERO {
            let kind = if is_roce { "RoCE v2" } else { "IB/RoCE v1" };
            folder.text(format_args!("gid_attrs/types/{index}"), kind);
        }
        if let Some(name) = interfaces::name_of(entry.interface_index) {
            folder.text(format_args!("gid_attrs/ndevs/{index}"), name);
        }
    }
}

fn hex_groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

fn state_name(state: PortState) -> &'static str {
    match state {
        PortState::Down => "DOWN",
        PortState::Init => "INIT",
        PortState::Armed => "ARMED",
        PortState::Active => "ACTIVE",
    }
}

fn physical_state_name(code: u8) -> &'static str {
    match code {
        1 => "Sleep",
        2 => "Polling",
        3 => "Disabled",
        4 => "PortConfigurationTraining",
        5 => "LinkUp",
        6 => "LinkErrorRecovery",
        7 => "Phy Test",
        _ => "<unknown>",
    }
}

fn rate(width: u8, speed: u8) -> String {
    let Rate { gigabits, lanes, name } = Rate::of(width, speed);
    format!("{gigabits} Gb/sec ({lanes}X {name})")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_linux_writes_them() {
        assert_eq!(rate(1, 1), "2.5 Gb/sec (1X SDR)");
        assert_eq!(rate(2, 32), "100 Gb/sec (4X EDR)");
    }
}
