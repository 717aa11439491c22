//! The ports, and where each address leads. Both are asked of the daemon once and kept until the
//! fabric changes.

use crate::daemon::Daemon;
use crate::home::Home;
use crate::{Error, Result, require};
use protocol::{DeviceDescription, LinkKind, PortDescription, Reach, Route};
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::Errno;
use std::hash::BuildHasher;
use transport::Path;
use wire::roce::Envelope;
use wire::{Address, Gid, GlobalRoute, Lid};

pub struct Known {
    pub address: Address,
    pub route: Route,
    pub link: LinkKind,
    /// Stands for the two ends' addresses in a frame. A connected QP hears only frames whose tag
    /// is its own route's, reversed.
    pub outbound_tag: u32,
    pub inbound_tag: u32,
    epoch: u64,
}

impl Known {
    /// The IP and UDP headers of packets on this route.
    pub fn envelope(&self, path: &Path, source_port: u16) -> Envelope {
        let (source, destination) = self.route.gids.unwrap_or_default();
        let Path { traffic_class, hop_limit, flow_label, .. } = *path;
        Envelope { source, destination, source_port, traffic_class, hop_limit, flow_label }
    }
}

pub struct Routes {
    home: &'static Home,
    pub device: DeviceDescription,
    epoch: u64,
    known: Vec<Known>,
    by_address: FxHashMap<Address, u32>,
}

impl Routes {
    pub fn new(home: &'static Home, daemon: &Daemon) -> Result<Self> {
        let epoch = home.fabric.epoch();
        let device = daemon.describe(home.node)?;
        Ok(Self { home, device, epoch, known: Vec::new(), by_address: FxHashMap::default() })
    }

    #[inline(always)]
    pub fn are_outdated(&self) -> bool {
        self.home.fabric.epoch() != self.epoch
    }

    /// Returns whether the ports have changed. Each route is asked for again when next used.
    pub fn refresh(&mut self, daemon: &Daemon) -> bool {
        self.epoch = self.home.fabric.epoch();
        let device = daemon.describe(self.home.node);
        device.is_ok_and(|device| std::mem::replace(&mut self.device, device) != self.device)
    }

    pub fn port(&self, number: u8) -> Result<&PortDescription> {
        let ports = &self.device.ports;
        ports.get(usize::from(number).wrapping_sub(1)).ok_or_else(|| {
            Error::new(
                Errno::INVAL,
                format!("there is no port {number}; ports go from 1 to {}", ports.len()),
            )
        })
    }

    /// Checks an address against its port.
    pub fn path(&mut self, address: &Address, daemon: &Daemon) -> Result<Path> {
        let port = self.port(address.port)?;
        let global = address.global.unwrap_or_default();
        if address.global.is_some() {
            let index = global.sgid_index;
            let in_use =
                port.gids.get(usize::from(index)).is_some_and(|entry| entry.gid != Gid::ZERO);
            require!(in_use, INVAL, "port {} has no GID at sgid_index {index}", address.port);
        } else {
            require!(
                port.link != LinkKind::Roce,
                INVAL,
                "a RoCE address needs a GRH: set is_global, grh.dgid and grh.sgid_index"
            );
        }
        // Connections that differ only in what does not steer them share a route.
        let steering = GlobalRoute {
            dgid: global.dgid,
            sgid_index: global.sgid_index,
            ..GlobalRoute::default()
        };
        let address =
            Address { static_rate: 0, global: address.global.map(|_| steering), ..*address };
        let route = match self.by_address.get(&address) {
            Some(&route) => route,
            None => {
                let route = self.known.len() as u32;
                self.known.push(self.ask(address, daemon));
                self.by_address.insert(address, route);
                route
            }
        };
        let GlobalRoute { flow_label, hop_limit, traffic_class, .. } = global;
        Ok(Path {
            route,
            flow_label,
            hop_limit,
            traffic_class,
            service_level: address.service_level,
        })
    }

    #[inline(always)]
    pub fn get(&mut self, path: &Path, daemon: &Daemon) -> &Known {
        let index = path.route as usize;
        if self.known[index].epoch != self.epoch {
            self.known[index] = self.ask(self.known[index].address, daemon);
        }
        &self.known[index]
    }

    #[cold]
    fn ask(&self, address: Address, daemon: &Daemon) -> Known {
        let route = daemon.route(address).unwrap_or_else(|error| Route {
            reach: Reach::Nowhere { cause: error.to_string() },
            slid: Lid::NONE,
            dlid: Lid::NONE,
            gids: None,
            meter: 0,
        });
        let link = self.port(address.port).map_or(LinkKind::Roce, |port| port.link);
        // On RoCE the GIDs are the addresses; elsewhere a port has many.
        let gids = route.gids.filter(|_| link == LinkKind::Roce).unwrap_or_default();
        let far = match route.reach {
            Reach::Port { node, port } => Some((node, port)),
            _ => None,
        };
        let (near, far) = ((Some((self.home.node, address.port)), gids.0), (far, gids.1));
        let tag = |from, to| FxBuildHasher.hash_one((from, to)) as u32;
        Known {
            address,
            route,
            link,
            outbound_tag: tag(near, far),
            inbound_tag: tag(far, near),
            epoch: self.epoch,
        }
    }
}
