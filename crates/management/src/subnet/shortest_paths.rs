//! The subnet's own manager, for fabrics that need no other.
//!
//! Routes are worked out when they are first used, so a large fabric starts at once, and
//! forwarding tables for 24-bit LIDs take no memory.

use super::Subnet;
use crate::topology::PortId;
use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use wire::{Lid, NodeId, PortState};

pub struct ShortestPaths {
    /// End ports by their base LIDs.
    owners: BTreeMap<Lid, PortId>,
    /// For each switch, how many links lie between it and every other.
    distances: Vec<OnceCell<Vec<u16>>>,
}

impl ShortestPaths {
    /// The port by which `switch` sends to `lid`. LIDs spread over equally short paths.
    pub fn exit(&self, subnet: &Subnet, switch: NodeId, lid: Lid) -> Option<u8> {
        let (_, &owner) = self.owners.range(..=lid).next_back()?;
        if !subnet.endpoint(owner).owns(lid) {
            return None;
        }
        let last = if owner.number == 0 { owner } else { subnet.port(owner).neighbor()? };
        if last.node == switch {
            return Some(last.number);
        }
        let distances =
            self.distances[last.node.0 as usize].get_or_init(|| distances_from(subnet, last.node));
        let distance = |node: NodeId| distances[node.0 as usize];
        let nearer =
            || links(subnet, switch).filter(|&(_, next)| distance(next) < distance(switch));
        let choice = (lid.0 as usize).checked_rem(nearer().count())?;
        nearer().nth(choice).map(|(number, _)| number)
    }
}

/// The ports of a switch that lead to other switches, with those switches.
fn links(subnet: &Subnet, switch: NodeId) -> impl Iterator<Item = (u8, NodeId)> {
    let node = subnet.node(switch);
    node.numbers().filter_map(move |number| {
        let next = node.port(number).neighbor()?.node;
        (subnet.is_switch(switch) && subnet.is_switch(next)).then_some((number, next))
    })
}

fn distances_from(subnet: &Subnet, origin: NodeId) -> Vec<u16> {
    let mut distances = vec![u16::MAX; subnet.nodes.len()];
    distances[origin.0 as usize] = 0;
    let mut frontier = VecDeque::from([origin]);
    while let Some(switch) = frontier.pop_front() {
        for (_, next) in links(subnet, switch) {
            if distances[next.0 as usize] == u16::MAX {
                distances[next.0 as usize] = distances[switch.0 as usize] + 1;
                frontier.push_back(next);
            }
        }
    }
    distances
}

impl Subnet {
    /// Activates every link, with the first host standing as the place of the manager.
    pub(super) fn manage_itself(&mut self) {
        self.plan_routes();
        let lids = self.port_ids().map(|port| self.endpoint(port).lid);
        let sm_lid = { lids }.find(|&lid| lid != Lid::NONE).unwrap_or_default();
        for id in self.port_ids().collect::<Vec<_>>() {
            self.endpoint_mut(id).sm_lid = sm_lid;
            let port = self.port_mut(id);
            if port.state == PortState::Init {
                port.state = PortState::Active;
            }
        }
    }

    /// To be called when a link or a LID has changed.
    pub(super) fn reroute(&mut self) {
        if self.own_routes.is_some() {
            self.plan_routes();
        }
    }

    /// Writes the routes into the switches' tables, and leaves them to another manager.
    pub(super) fn hand_over(&mut self) {
        if self.own_routes.is_none() {
            return;
        }
        for node in (0..self.nodes.len() as u32).map(NodeId) {
            let Some(switch) = &self.node(node).switch else { continue };
            let table = (0..=switch.linear_top.0).map(|lid| self.linear_entry(node, Lid(lid)));
            let table = table.collect();
            self.node_mut(node).switch.get_or_insert_default().linear = table;
        }
        self.own_routes = None;
    }

    fn plan_routes(&mut self) {
        let end_ports = self.port_ids().filter(|id| self.node(id.node).is_end_port(id.number));
        let owners: BTreeMap<_, _> = end_ports.map(|id| (self.endpoint(id).lid, id)).collect();
        let top = owners.last_key_value().map(|(_, &id)| self.endpoint(id).source_lid(u8::MAX));
        for switch in self.nodes.iter_mut().filter_map(|node| node.switch.as_mut()) {
            switch.linear_top = top.unwrap_or_default();
        }
        let distances = vec![OnceCell::new(); self.nodes.len()];
        self.own_routes = Some(ShortestPaths { owners, distances });
    }
}
