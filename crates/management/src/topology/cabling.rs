//! Resolves the names in a file's records, and checks that they make one consistent subnet.

use super::line::AddressNote;
use super::reader::{NodeRecord, Place, Records, Target};
use super::{NodeKind, NodePlan, PortId, PortPlan, TopologyError, highest_lid};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::hash::Hash;
use wire::{Lid, LinkKind, NodeId};

type Checked<T> = Result<T, (Place, String)>;

pub fn connect(mut records: Records, link: LinkKind) -> Result<Vec<NodePlan>, TopologyError> {
    let mut nodes = std::mem::take(&mut records.nodes);
    nodes.sort_by_key(|node| node.plan.identity.kind as u8);
    let mut plans: Vec<_> = nodes.iter().map(|node| node.plan.clone()).collect();
    lay_cables(&nodes, &mut plans)
        .and_then(|()| check_guids(&nodes, &plans))
        .and_then(|()| set_lids(&nodes, &mut plans, link))
        .map_err(|(place, cause)| records.error(Some(place), cause))?;
    if plans.first().is_none_or(|node| node.identity.kind != NodeKind::Host) {
        return Err(records.error(None, "there is no Hca or Ca for programs to run on".into()));
    }
    Ok(plans)
}

/// Things that may occur only once in a topology, with where they do.
struct Unique<Key, Value>(FxHashMap<Key, (Value, Place)>);

impl<Key: Hash + Eq, Value: Copy> Unique<Key, Value> {
    fn new() -> Self {
        Self(FxHashMap::default())
    }

    fn add(&mut self, key: Key, value: Value, at: Place, name: impl Fn() -> String) -> Checked<()> {
        match self.0.insert(key, (value, at)) {
            Some((_, other)) => Err((at, format!("{} is also on line {}", name(), other.line))),
            None => Ok(()),
        }
    }

    fn get(&self, key: Key) -> Option<Value> {
        self.0.get(&key).map(|&(value, _)| value)
    }
}

fn port_of(plans: &mut [NodePlan], port: PortId) -> Option<&mut PortPlan> {
    let node = &mut plans[port.node.0 as usize];
    node.ports.get_mut(usize::from(port.number - node.identity.first_port()))
}

/// A cable needs to be listed at only one of its ends.
fn lay_cables(nodes: &[NodeRecord], plans: &mut [NodePlan]) -> Checked<()> {
    let numbered = || nodes.iter().zip((0..).map(NodeId));
    let (mut ids, mut aliases) = (Unique::new(), Unique::new());
    for (record, node) in numbered() {
        let id = &record.plan.identity.id;
        ids.add(id, node, record.place, || format!("the node {id:?}"))?;
        for port in &record.ports {
            if let Target::Alias(alias) = &port.target {
                let name = || format!("the alias {alias:?}");
                aliases.add(alias, PortId { node, number: port.number }, port.place, name)?;
            }
        }
    }
    let name = |port: PortId| {
        format!("{:?}[{}]", nodes[port.node.0 as usize].plan.identity.id, port.number)
    };
    for (record, node) in numbered() {
        for port in &record.ports {
            let fail = |cause: String| (port.place, cause);
            let near = PortId { node, number: port.number };
            let far = match &port.target {
                Target::Alias(_) => continue,
                Target::Aliased(alias) => aliases
                    .get(alias)
                    .ok_or_else(|| fail(format!("no port is called {alias:?}")))?,
                Target::Port { id, number } => PortId {
                    node: ids.get(id).ok_or_else(|| fail(format!("no node is called {id:?}")))?,
                    number: *number,
                },
            };
            if near == far {
                return Err(fail(format!("{} is cabled to itself", name(near))));
            }
            for (end, other) in [(near, far), (far, near)] {
                let missing = || fail(format!("there is no port {}", name(end)));
                let earlier = port_of(plans, end).ok_or_else(missing)?.peer.replace(other);
                if let Some(earlier) = earlier.filter(|&earlier| earlier != other) {
                    let [end, other, earlier] = [end, other, earlier].map(name);
                    return Err(fail(format!("{end} is cabled to both {other} and {earlier}")));
                }
            }
        }
    }
    Ok(())
}

/// A port may share its GUID with a node, and one without a cable is never seen.
fn check_guids(nodes: &[NodeRecord], plans: &[NodePlan]) -> Checked<()> {
    let (mut node_guids, mut port_guids) = (Unique::new(), Unique::new());
    for (record, NodePlan { identity, ports }) in nodes.iter().zip(plans) {
        let guid = identity.guid.0;
        node_guids.add(guid, (), record.place, || format!("a node with GUID {guid:#x}"))?;
        for (port, number) in ports.iter().zip(identity.first_port()..=u8::MAX) {
            if identity.is_reached_at(number, port) {
                let guid = port.guid.0;
                let line = record.ports.iter().find(|port| port.number == number);
                let place = line.map_or(record.place, |line| line.place);
                port_guids.add(guid, (), place, || format!("a port with GUID {guid:#x}"))?;
            }
        }
    }
    Ok(())
}

fn set_lids(nodes: &[NodeRecord], plans: &mut [NodePlan], link: LinkKind) -> Checked<()> {
    let mut ranges: BTreeMap<u32, (u32, Place)> = BTreeMap::new();
    for (record, plan) in nodes.iter().zip(plans) {
        let first = plan.identity.first_port();
        let notes = record.ports.iter().map(|port| (port.number, port.address, port.place));
        for (number, note, place) in notes.chain([(first, record.address, record.place)]) {
            let port = &mut plan.ports[usize::from(number - first)];
            let address = address(note, link).map_err(|cause| (place, cause))?;
            let Some((lid, lmc)) = address.filter(|_| port.lid == Lid::NONE) else { continue };
            let last = lid.0 + (1 << lmc) - 1;
            if let Some((_, (end, other))) = ranges.range(..=last).next_back()
                && *end >= lid.0
            {
                return Err((place, format!("lid {} is also given on line {}", lid.0, other.line)));
            }
            ranges.insert(lid.0, (last, place));
            (port.lid, port.lmc) = (lid, lmc);
        }
    }
    Ok(())
}

fn address(note: AddressNote, link: LinkKind) -> Result<Option<(Lid, u8)>, String> {
    let highest = highest_lid(link).0;
    match (note.lid.unwrap_or(0), note.lmc.unwrap_or(0)) {
        (0, _) => Ok(None),
        // Some adapters show this until a subnet manager has reached them.
        (0xffff, _) if !link.takes_opa_mads() => Ok(None),
        (lid, _) if lid > highest.into() => {
            Err(format!("lid {lid} is past {highest}, the highest for this kind of link"))
        }
        (_, lmc @ 8..) => Err(format!("lmc {lmc} is not from 0 to 7")),
        (lid, lmc) if lid % (1 << lmc) != 0 => {
            Err(format!("with lmc {lmc}, lid {lid} must be a multiple of {}", 1 << lmc))
        }
        (lid, lmc) => Ok(Some((Lid(lid as u32), lmc as u8))),
    }
}
