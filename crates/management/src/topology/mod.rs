//! Which nodes a subnet has and how they are cabled, read from the files that `ibnetdiscover`
//! writes and ibsim reads.

mod cabling;
mod line;
mod rate;
mod reader;
#[cfg(test)]
mod tests;

pub use rate::Rates;

use std::path::{Path, PathBuf};
use std::{fmt, io};
use wire::{Guid, Lid, LinkKind, NodeId};

/// The most text that a topology may have, with its includes.
pub const MAX_BYTES: usize = 64 << 20;
/// As many as InfiniBand has unicast LIDs.
pub const MAX_NODES: usize = 0xbfff;
pub const MAX_PORTS: usize = 1 << 20;

/// The discriminants are NodeInfo's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Host = 1,
    Switch = 2,
    Router = 3,
}

/// A port of a node. A switch's own address belongs to its port 0, which has no cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PortId {
    pub node: NodeId,
    pub number: u8,
}

/// What never changes about a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub kind: NodeKind,
    /// The name by which the file's cables refer to it.
    pub id: String,
    pub description: String,
    pub guid: Guid,
    pub system_image_guid: Guid,
    pub vendor_id: u32,
    pub device_id: u16,
    pub enhanced_port_0: bool,
}

impl Identity {
    pub fn is_switch(&self) -> bool {
        self.kind == NodeKind::Switch
    }

    pub fn first_port(&self) -> u8 {
        u8::from(!self.is_switch())
    }

    /// Whether other nodes can address this port, so that it needs a GUID and LID of its own.
    fn is_reached_at(&self, number: u8, port: &PortPlan) -> bool {
        if self.is_switch() { number == 0 } else { port.peer.is_some() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePlan {
    pub identity: Identity,
    /// From [`Identity::first_port`] up.
    pub ports: Vec<PortPlan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub guid: Guid,
    pub lid: Lid,
    pub lmc: u8,
    pub best_rate: Rates,
    pub peer: Option<PortId>,
}

/// Checked: it has a host, cables agree at both ends, and no name, GUID or LID occurs twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    link: LinkKind,
    /// Hosts come first, in the file's order.
    nodes: Vec<NodePlan>,
}

/// Why a topology is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct TopologyError {
    pub file: PathBuf,
    pub line: Option<u32>,
    pub cause: String,
}

impl fmt::Display for TopologyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.cause)
    }
}

/// Gives a file's contents. It may stop once it has more than [`MAX_BYTES`].
pub type ReadFile<'a> = dyn FnMut(&Path) -> io::Result<Vec<u8>> + 'a;

impl Topology {
    /// Reads `file`, and the files that it includes, through `read`.
    pub fn load(file: &Path, link: LinkKind, read: &mut ReadFile) -> Result<Self, TopologyError> {
        let nodes = cabling::connect(reader::read(file, read)?, link)?;
        Ok(Self { link, nodes })
    }

    pub fn parse(text: &[u8], link: LinkKind) -> Result<Self, TopologyError> {
        let mut text = Some(text.to_vec());
        let mut read = |_: &Path| text.take().ok_or(io::ErrorKind::NotFound.into());
        Self::load(Path::new("topology"), link, &mut read)
    }

    /// One host, cabled to a switch so that its link is up.
    pub fn single_host(description: &str, link: LinkKind) -> Self {
        let text = b"Hca 1 \"host\"\n[1] \"switch\"[1]\nSwitch 1 \"switch\"";
        let mut topology = Self::parse(text, link).expect("the text is a valid topology");
        topology.nodes[0].identity.description = description.into();
        topology
    }

    /// Gives the free LIDs from `first` up to the switches and cabled ports that have none.
    pub fn assign_lids(&mut self, first: Lid) -> Result<(), String> {
        let last = highest_lid(self.link);
        let ports = self.nodes.iter().flat_map(|node| &node.ports);
        let taken: std::collections::BTreeMap<_, _> =
            ports.map(|port| (port.lid.0, 1 << port.lmc)).collect();
        let mut free = (first.0..=last.0).filter(|&lid| {
            taken.range(1..=lid).next_back().is_none_or(|(base, count)| lid - base >= *count)
        });
        for NodePlan { identity, ports } in &mut self.nodes {
            for (port, number) in ports.iter_mut().zip(identity.first_port()..=u8::MAX) {
                if identity.is_reached_at(number, port) && port.lid == Lid::NONE {
                    let lid = (first != Lid::NONE).then(|| free.next()).flatten();
                    port.lid = lid.map(Lid).ok_or_else(|| {
                        format!("LIDs counted from {first} do not fit between 0x1 and {last}")
                    })?;
                }
            }
        }
        Ok(())
    }

    pub fn link(&self) -> LinkKind {
        self.link
    }

    pub fn into_nodes(self) -> Vec<NodePlan> {
        self.nodes
    }
}

/// The highest LID that a port can have as its own.
pub fn highest_lid(link: LinkKind) -> Lid {
    Lid(if link.takes_opa_mads() { 0xef_ffff } else { 0xbfff })
}
