//! An InfiniBand or Omni-Path subnet: its hosts and switches, with the agents inside them.
//!
//! Packets take no time here. [`Subnet::send`] carries a MAD to its end at once, and whatever is
//! for a host's software, the answers of SMAs and PMAs included, waits in
//! [`Subnet::next_arrival`]. Verbs traffic goes another way: it only asks for its
//! [`Subnet::path`] and reports what it has sent for [`Subnet::credit`].

mod counters;
mod delivery;
mod forwarding;
mod links;
mod node;
mod partitions;
mod paths;
mod pma;
mod shortest_paths;
mod sma;
#[cfg(test)]
pub(crate) mod tests;
mod traps;

pub use counters::Traffic;
pub use delivery::{Mad, Peer, Unsendable};
pub use node::{Endpoint, Node, Port};
pub use paths::Path;

use crate::topology::{NodeKind, PortId, Topology};
use shortest_paths::ShortestPaths;
use std::collections::VecDeque;
use wire::{Gid, Guid, LinkKind, NodeId, PKey, PortChange};

pub type Observer = Box<dyn Fn(&Path, PKey, &Mad)>;

pub struct Subnet {
    link: LinkKind,
    nodes: Vec<Node>,
    /// Present while the subnet manages itself.
    own_routes: Option<ShortestPaths>,
    arrivals: VecDeque<Mad>,
    /// Ports that are to train again, once the SMP that asked for it has been answered.
    retraining: Vec<PortId>,
    changes: Option<Vec<(PortId, PortChange)>>,
    traps_sent: u64,
    /// Sees every MAD that is sent, whether or not it arrives.
    pub observer: Option<Observer>,
}

impl Subnet {
    /// A subnet whose ports wait in Init for a subnet manager.
    pub fn new(topology: Topology) -> Self {
        let link = topology.link();
        let mut subnet = Self {
            link,
            nodes: topology.into_nodes().into_iter().map(|plan| Node::new(plan, link)).collect(),
            own_routes: None,
            arrivals: VecDeque::new(),
            retraining: Vec::new(),
            changes: None,
            traps_sent: 0,
            observer: None,
        };
        for port in subnet.port_ids().collect::<Vec<_>>() {
            subnet.train(port);
        }
        subnet.changes = None;
        subnet
    }

    /// A subnet that is active from the start, with the topology's LIDs, and keeps itself routed.
    pub fn self_managed(topology: Topology) -> Self {
        let mut subnet = Self::new(topology);
        subnet.manage_itself();
        subnet
    }

    pub fn link(&self) -> LinkKind {
        self.link
    }

    pub fn host(&self, node: NodeId) -> Option<&Node> {
        self.nodes.get(node.0 as usize).filter(|node| node.identity.kind == NodeKind::Host)
    }

    /// Port `number` of a host, if it has one.
    pub fn host_port(&self, node: NodeId, number: u8) -> Option<PortId> {
        self.host(node)?.has_port(number).then_some(PortId { node, number })
    }

    pub fn find_host(&self, name: &str) -> Result<NodeId, String> {
        let node = self.find(name)?;
        self.host(node)
            .map(|_| node)
            .ok_or_else(|| format!("{name:?} is not a host, so it runs nothing"))
    }

    /// The node with this id, description or GUID, or whose description starts with this word.
    fn find(&self, name: &str) -> Result<NodeId, String> {
        let digits = name.trim_start_matches("0x").replace(':', "");
        let guid = u64::from_str_radix(&digits, 16).ok().map(Guid);
        let tests: [&dyn Fn(&Node) -> bool; 5] = [
            &|node| node.identity.id == name,
            &|node| node.identity.description == name,
            &|node| node.identity.description.split(' ').next() == Some(name),
            &|node| Some(node.identity.guid) == guid,
            &|node| guid.is_some_and(|guid| node.has_port_guid(guid)),
        ];
        for test in tests {
            let mut found = self.nodes.iter().zip((0..).map(NodeId)).filter(|(node, _)| test(node));
            match (found.next(), found.next()) {
                (None, _) => {}
                (Some((_, id)), None) => return Ok(id),
                (Some((first, _)), Some((second, _))) => {
                    let ids = (&first.identity.id, &second.identity.id);
                    return Err(format!("{name:?} could be {:?} or {:?}", ids.0, ids.1));
                }
            }
        }
        Err(format!("no node has the id, description or GUID {name:?}"))
    }

    /// The host's port that has `gid` in its table.
    pub fn port_with_gid(&self, gid: Gid) -> Option<PortId> {
        let of_hosts = self.port_ids().take_while(|port| self.host(port.node).is_some());
        let mut cabled =
            of_hosts.filter(|&port| gid != Gid::ZERO && self.port(port).peer.is_some());
        cabled.find(|&port| self.endpoint(port).gids(self.link).contains(&gid))
    }

    /// `Some` if anything has been configured since the last call, with the events at hosts.
    pub fn take_events(&mut self) -> Option<Vec<(PortId, PortChange)>> {
        self.changes.take()
    }

    fn note_change(&mut self) {
        self.changes.get_or_insert_default();
    }

    fn raise(&mut self, port: PortId, change: PortChange) {
        let is_host = self.host(port.node).is_some();
        self.changes.get_or_insert_default().extend(is_host.then_some((port, change)));
    }

    fn port_ids(&self) -> impl Iterator<Item = PortId> {
        let nodes = self.nodes.iter().zip((0..).map(NodeId));
        nodes.flat_map(|(node, id)| node.numbers().map(move |number| PortId { node: id, number }))
    }

    fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node.0 as usize]
    }

    fn node_mut(&mut self, node: NodeId) -> &mut Node {
        &mut self.nodes[node.0 as usize]
    }

    fn port(&self, port: PortId) -> &Port {
        self.node(port.node).port(port.number)
    }

    fn port_mut(&mut self, port: PortId) -> &mut Port {
        self.node_mut(port.node).port_mut(port.number)
    }

    fn endpoint(&self, port: PortId) -> &Endpoint {
        self.node(port.node).endpoint(port.number)
    }

    fn endpoint_mut(&mut self, port: PortId) -> &mut Endpoint {
        self.node_mut(port.node).endpoint_mut(port.number)
    }

    fn is_switch(&self, node: NodeId) -> bool {
        self.node(node).switch.is_some()
    }
}
