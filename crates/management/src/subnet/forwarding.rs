//! How switches pass packets on by their LIDs.

use super::Subnet;
use crate::topology::PortId;
use rustc_hash::{FxHashMap, FxHashSet};
use wire::{Lid, NodeId, PortState};

/// In a linear forwarding table, the entry for a LID that goes nowhere.
pub const NO_PORT: u8 = 0xff;
pub const LINEAR_CAP: u16 = 0xc000;
pub const MULTICAST_CAP: u16 = 4096;

/// A bit for each port, in groups of 16.
pub type PortMask = [u16; 16];

#[derive(Default)]
pub struct Switch {
    /// By LID, and only as long as a manager has made it.
    pub linear: Vec<u8>,
    pub linear_top: Lid,
    /// By the LID's distance from the first multicast one. No mask is empty.
    pub multicast: FxHashMap<u32, PortMask>,
    pub multicast_top: u16,
    pub default_ports: [u8; 3],
    pub lifetime: u8,
    pub port_state_change: bool,
}

/// Why a packet is lost at a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    PortNotReady,
    NoEntry,
    Loop,
    WrongHost,
}

/// The port at which a packet arrives, or the one at which it is lost.
pub type End = Result<PortId, (PortId, Hazard)>;

/// The way that a packet takes.
pub struct Trace {
    /// The sending and receiving port of each link. A port that loops back is both.
    pub hops: Vec<(PortId, PortId)>,
    pub end: End,
}

impl Trace {
    pub fn of(walk: impl FnOnce(&mut Vec<(PortId, PortId)>) -> End) -> Self {
        let mut hops = Vec::new();
        let end = walk(&mut hops);
        Self { hops, end }
    }
}

impl Subnet {
    /// Crosses the link of `from`. SMPs need only [`PortState::Init`], and all else `Active`.
    pub(super) fn cross(
        &self,
        from: PortId,
        needed: PortState,
        hops: &mut Vec<(PortId, PortId)>,
    ) -> End {
        let port = self.port(from);
        let to = port.peer.filter(|_| port.state >= needed).ok_or((from, Hazard::PortNotReady))?;
        if self.port(to).state < needed.min(PortState::Armed) {
            return Err((to, Hazard::PortNotReady));
        }
        hops.push((from, to));
        Ok(to)
    }

    /// Follows the forwarding tables from the node of `from` to `dlid`.
    pub(super) fn forward(
        &self,
        from: PortId,
        dlid: Lid,
        needed: PortState,
        hops: &mut Vec<(PortId, PortId)>,
    ) -> End {
        let mut at = from;
        if !self.is_switch(from.node) {
            if self.endpoint(from).owns(dlid) && self.port(from).state >= needed {
                hops.push((from, from));
                return Ok(from);
            }
            at = self.cross(from, needed, hops)?;
        }
        for _ in 0..self.nodes.len() {
            if self.endpoint(at).owns(dlid) {
                return Ok(at);
            }
            if !self.is_switch(at.node) {
                return Err((at, Hazard::WrongHost));
            }
            let number = self.linear_entry(at.node, dlid);
            let switch = self.node(at.node);
            let in_table = switch.switch.as_ref().is_some_and(|switch| dlid <= switch.linear_top);
            if !in_table || number == 0 || !switch.has_port(number) {
                return Err((at, Hazard::NoEntry));
            }
            at = self.cross(PortId { node: at.node, number }, needed, hops)?;
        }
        Err((at, Hazard::Loop))
    }

    pub(super) fn linear_entry(&self, switch: NodeId, lid: Lid) -> u8 {
        let entry = match (&self.own_routes, &self.node(switch).switch) {
            (Some(routes), _) => routes.exit(self, switch, lid),
            (None, Some(switch)) => switch.linear.get(lid.0 as usize).copied(),
            (None, None) => None,
        };
        entry.unwrap_or(NO_PORT)
    }

    /// The links that a multicast from a host crosses, if a manager has set up its LID there.
    pub(super) fn flood(&self, from: PortId, mlid: Lid) -> Option<Vec<(PortId, PortId)>> {
        let index = mlid.0.checked_sub(Lid::FIRST_MULTICAST.0)?;
        let mask_at = |node| self.node(node).switch.as_ref()?.multicast.get(&index);
        let mut hops = Vec::new();
        mask_at(self.cross(from, PortState::Active, &mut hops).ok()?.node)?;

        let mut visited = FxHashSet::default();
        let mut next = 0;
        while let Some(&(_, PortId { node, number: entry })) = hops.get(next) {
            next += 1;
            let Some(mask) = mask_at(node).filter(|_| visited.insert(node)) else { continue };
            for number in self.node(node).numbers().filter(|&number| number != entry) {
                if mask[usize::from(number / 16)] >> (number % 16) & 1 != 0 {
                    // A link that is down loses only its own copy.
                    let _ = self.cross(PortId { node, number }, PortState::Active, &mut hops);
                }
            }
        }
        Some(hops)
    }
}
