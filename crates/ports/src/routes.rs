//! Where each address leads. The daemon is asked before an address is used, and again when the
//! fabric changes, so a port never has to ask.

use device::Resolved;
use os::lock::lock;
use protocol::{DeviceDescription, LinkKind, NodeId, Reach, Route};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, MutexGuard};
use transport::{Path, SourceTag};
use wire::Address;
use wire::roce::Envelope;

pub struct CachedRoute {
    address: Address,
    pub route: Route,
    pub link: LinkKind,
    /// The tags of frames on this route, and of those that come back along it.
    pub outbound: SourceTag,
    pub inbound: SourceTag,
}

impl CachedRoute {
    fn new(node: NodeId, link: LinkKind, address: Address, route: Route) -> Arc<Self> {
        // On RoCE the GIDs are the addresses; elsewhere a port has many.
        let gids = route.gids.filter(|_| link == LinkKind::Roce).unwrap_or_default();
        let tag = |from, to| SourceTag::local(FxBuildHasher.hash_one((from, to)));
        let (outbound, inbound) = match route.reach {
            Reach::Port { node: far_node, port } => {
                let (near, far) = ((node, address.port, gids.0), (far_node, port, gids.1));
                (tag(near, far), tag(far, near))
            }
            _ => (SourceTag::NOWHERE, SourceTag::NOWHERE),
        };
        Arc::new(Self { address, route, link, outbound, inbound })
    }

    /// The IP and UDP headers of packets on this route.
    pub fn envelope(&self, path: &Path, source_port: u16) -> Envelope {
        let (source, destination) = self.route.gids.unwrap_or_default();
        let Path { traffic_class, hop_limit, flow_label, .. } = *path;
        Envelope { source, destination, source_port, traffic_class, hop_limit, flow_label }
    }
}

struct Contents {
    device: Arc<DeviceDescription>,
    routes: Vec<Arc<CachedRoute>>,
    resolved: FxHashMap<Address, Resolved>,
}

/// All routes of a member, by number.
pub struct RouteTable {
    node: NodeId,
    contents: Mutex<Contents>,
}

impl RouteTable {
    pub fn new(node: NodeId, device: DeviceDescription) -> Self {
        let contents =
            Contents { device: device.into(), routes: Vec::new(), resolved: FxHashMap::default() };
        Self { node, contents: contents.into() }
    }

    /// An address that has come to lead nowhere must be resolved again.
    pub fn find(&self, address: &Address) -> Option<Resolved> {
        let Contents { routes, resolved, .. } = &*self.lock();
        let leads_nowhere = |found: &Resolved| {
            let cached = &routes[found.route as usize];
            cached.link == LinkKind::Roce && matches!(cached.route.reach, Reach::Nowhere { .. })
        };
        resolved.get(address).copied().filter(|found| !leads_nowhere(found))
    }

    pub fn add(&self, address: Address, route: Route, hop_limit: Option<u8>) -> Resolved {
        let Contents { device, routes, resolved } = &mut *self.lock();
        *resolved.entry(address).or_insert_with(|| {
            routes.push(CachedRoute::new(self.node, device.ports[0].link, address, route));
            Resolved { route: routes.len() as u32 - 1, hop_limit }
        })
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.lock().routes.iter().map(|cached| cached.address).collect()
    }

    /// Takes new routes for the [`addresses`](Self::addresses). Returns whether anything that
    /// concerns a connection has changed.
    pub fn replace(&self, device: DeviceDescription, routes: Vec<Route>) -> bool {
        let contents = &mut *self.lock();
        let mut has_changed = *contents.device != device;
        for (cached, route) in
            contents.routes.iter_mut().zip(routes).filter(|(cached, route)| cached.route != *route)
        {
            has_changed |= !matches!(route.reach, Reach::Group { .. });
            *cached = CachedRoute::new(self.node, cached.link, cached.address, route);
        }
        contents.device = device.into();
        has_changed
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }
}

/// The part of the table that one port has used, which it reads without a lock.
pub struct Routes {
    table: &'static RouteTable,
    pub device: Arc<DeviceDescription>,
    used: Vec<Option<Arc<CachedRoute>>>,
}

impl Routes {
    pub fn new(table: &'static RouteTable) -> Self {
        Self { table, device: table.lock().device.clone(), used: Vec::new() }
    }

    pub fn forget(&mut self) {
        *self = Self::new(self.table);
    }

    #[inline(always)]
    pub fn get(&mut self, path: &Path) -> &CachedRoute {
        let number = path.route as usize;
        if number >= self.used.len() {
            self.used.resize(number + 1, None);
        }
        self.used[number].get_or_insert_with(|| self.table.lock().routes[number].clone())
    }
}
