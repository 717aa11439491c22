//! The ports of an InfiniBand or Omni-Path fabric.

mod files;

pub use files::ManagementFiles;

use crate::assembly::StartError;
use crate::ports::{PortEvent, Ports, host_description};
use crate::traffic::Volume;
use management::subnet::{Subnet, Traffic};
use management::topology::{MAX_BYTES, Topology};
use protocol::{DeviceDescription, FabricOptions, GidEntry, PortDescription, Reach, Route};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use wire::{Address, Gid, Lid, LinkKind, NodeId};

/// Only an InfiniBand topology waits for a subnet manager.
pub fn build(options: &FabricOptions, link: LinkKind) -> Result<Subnet, StartError> {
    if options.netdev.is_some() {
        return Err(StartError::Options("--netdev needs --link roce".into()));
    }
    let mut topology = match &options.topology {
        Some(file) => Topology::load(file, link, &mut read_topology)
            .map_err(|error| StartError::Options(error.to_string()))?,
        None => Topology::single_host(&host_description(), link),
    };
    let manages_itself = options.topology.is_none() || link.takes_opa_mads();
    if let Some(first) = options.lid.or(manages_itself.then_some(Lid(1))) {
        topology.assign_lids(first).map_err(StartError::Options)?;
    }
    Ok(if manages_itself { Subnet::self_managed(topology) } else { Subnet::new(topology) })
}

fn read_topology(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut contents)?;
    Ok(contents)
}

impl Ports for Subnet {
    fn find_node(&self, name: Option<&str>) -> Result<NodeId, String> {
        name.map_or(Ok(NodeId(0)), |name| self.find_host(name))
    }

    fn hosts(&self) -> Vec<NodeId> {
        (0..).map(NodeId).take_while(|&node| self.host(node).is_some()).collect()
    }

    fn describe(&self, node: NodeId) -> Option<DeviceDescription> {
        let host = self.host(node)?;
        let ports = host.numbers().map(|number| {
            let (port, endpoint) = (host.port(number), host.endpoint(number));
            PortDescription {
                link: self.link(),
                state: port.state,
                physical_state: port.physical_state(),
                mtu: port.mtu,
                lid: endpoint.lid,
                lid_mask_count: endpoint.lmc,
                sm_lid: endpoint.sm_lid,
                sm_service_level: endpoint.sm_service_level,
                subnet_timeout: endpoint.subnet_timeout,
                capability_mask: endpoint.capability_mask,
                width: port.rate.widths,
                speed: port.rate.speeds,
                pkeys: endpoint.pkeys.clone(),
                gids: endpoint
                    .gids(self.link())
                    .map(|gid| GidEntry { gid, interface_index: 0 })
                    .into(),
            }
        });
        Some(DeviceDescription {
            node_guid: host.identity.guid,
            system_image_guid: host.identity.system_image_guid,
            ports: ports.collect(),
        })
    }

    fn node_name(&self, node: NodeId) -> String {
        self.host(node).map(|host| host.identity.description.clone()).unwrap_or_default()
    }

    fn locate(&self, gid: Gid) -> Option<(NodeId, u8)> {
        self.port_with_gid(gid).map(|port| (port.node, port.number))
    }

    fn route(&self, node: NodeId, address: &Address) -> Route {
        let Some(from) = self.host_port(node, address.port) else {
            let reach = Reach::Nowhere { cause: format!("the host has no port {}", address.port) };
            return Route { reach, slid: Lid::NONE, dlid: address.dlid, gids: None, meter: 0 };
        };
        let (path, end) = self.path(from, address);
        let reach = match end {
            Ok(_) if path.is_multicast() => Reach::Group { members: Vec::new(), network: false },
            Ok(port) => Reach::Port { node: port.node, port: port.number },
            Err(cause) => Reach::Nowhere { cause },
        };
        Route { reach, slid: path.slid, dlid: path.dlid, gids: path.gids, meter: 0 }
    }

    fn floods(&self, node: NodeId, address: &Address, subscriber: (NodeId, u8)) -> bool {
        let ends =
            self.host_port(node, address.port).zip(self.host_port(subscriber.0, subscriber.1));
        ends.is_some_and(|(from, to)| self.multicast_reaches(from, address, to))
    }

    fn take_changes(&mut self) -> Option<Vec<PortEvent>> {
        let events = self.take_events()?.into_iter();
        Some(
            events
                .map(|(at, change)| PortEvent { node: at.node, port: at.number, change })
                .collect(),
        )
    }

    fn set_link(&mut self, node: Option<&str>, port: u8, up: bool) -> Result<(), String> {
        self.set_plugged(node, port, up)
    }

    fn carry(&mut self, node: NodeId, address: &Address, sent: Volume, returned: Volume) {
        let traffic = |Volume { packets, bytes }| Traffic { packets, bytes };
        if let Some(from) = self.host_port(node, address.port) {
            self.credit(from, address, traffic(sent), traffic(returned));
        }
    }
}
