//! How links go up and down.

use super::Subnet;
use super::counters::Count;
use super::node::physical;
use crate::topology::PortId;
use wire::mad::Status;
use wire::{NodeId, PortChange, PortState};

/// The states that a Set of PortInfo asks for, checked against those that the port is in.
#[derive(Clone, Copy)]
pub struct StateRequest {
    advance_to: Option<PortState>,
    /// The link is to go down, and to stay so if this holds `true`.
    disable: Option<bool>,
}

impl Subnet {
    /// Pulls the cable out of a port of the node with this name, or plugs it in again.
    pub fn set_plugged(
        &mut self,
        name: Option<&str>,
        number: u8,
        plugged: bool,
    ) -> Result<(), String> {
        let node = name.map_or(Ok(NodeId(0)), |name| self.find(name))?;
        let port = PortId { node, number };
        let peer = self.node(node).has_port(number).then(|| self.port(port).peer).flatten();
        let name = &self.node(node).identity.description;
        let peer = peer.ok_or_else(|| format!("{name:?} has no cable in port {number}"))?;
        if self.port(port).plugged != plugged {
            self.port_mut(port).plugged = plugged;
            self.port_mut(peer).plugged = plugged;
            self.retrain(port);
        }
        Ok(())
    }

    /// Takes PortInfo's codes, in which 0 asks for no change.
    pub(super) fn check_states(
        &self,
        id: PortId,
        logical: u8,
        physical: u8,
    ) -> Result<StateRequest, Status> {
        let port = self.port(id);
        let (advance_to, goes_down) = match (logical, port.state) {
            (0, _) => (None, false),
            (1, _) => (None, true),
            (code, state) if code == state as u8 => (None, false),
            (3, PortState::Init) => (Some(PortState::Armed), false),
            (4, PortState::Armed) => (Some(PortState::Active), false),
            _ => return Err(Status::BadField),
        };
        let disable = match physical {
            0 => goes_down.then_some(port.disabled),
            physical::SLEEP | physical::POLLING => Some(false),
            physical::DISABLED => Some(true),
            _ => return Err(Status::BadField),
        };
        // A switch's port 0 has no link to take down.
        Ok(StateRequest { advance_to, disable: disable.filter(|_| id.number != 0) })
    }

    pub(super) fn apply_states(&mut self, id: PortId, request: StateRequest) {
        if let Some(state) = request.advance_to {
            self.set_state(id, state);
        }
        if let Some(disabled) = request.disable {
            self.port_mut(id).disabled = disabled;
            self.retraining.push(id);
        }
    }

    /// The codes of the logical and physical state. A link that is about to go down shows so.
    pub(super) fn shown_states(&self, id: PortId) -> (u8, u8) {
        let port = self.port(id);
        let state = if self.retraining.contains(&id) { PortState::Down } else { port.state };
        (state as u8, port.physical_state_in(state))
    }

    /// Takes the port's link down, and up again if it can be.
    pub(super) fn retrain(&mut self, port: PortId) {
        let was_up = self.port(port).neighbor();
        for end in was_up.into_iter().flat_map(|peer| [port, peer]) {
            self.set_state(end, PortState::Down);
            self.port_mut(end).counters.add(Count::LinkDowned, 1);
        }
        self.note_change();
        let peer = self.train(port).or(was_up);
        self.reroute();
        for end in peer.into_iter().flat_map(|peer| [port, peer]) {
            self.report_link_change(end);
        }
    }

    /// Brings up the link of a port that is down, if both ends are willing. Gives the other end.
    pub(super) fn train(&mut self, port: PortId) -> Option<PortId> {
        let peer = self.port(port).peer?;
        let (near, far) = (self.port(port), self.port(peer));
        if near.state != PortState::Down || !near.plugged || near.disabled || far.disabled {
            return None;
        }
        let rate = near.enabled.negotiate(far.enabled)?;
        let state = if self.own_routes.is_some() { PortState::Active } else { PortState::Init };
        for end in [port, peer] {
            self.port_mut(end).rate = rate;
            self.set_state(end, state);
        }
        Some(peer)
    }

    fn set_state(&mut self, port: PortId, state: PortState) {
        let before = std::mem::replace(&mut self.port_mut(port).state, state);
        match (before, state) {
            (_, PortState::Active) => self.raise(port, PortChange::Active),
            (PortState::Active, _) => self.raise(port, PortChange::Down),
            _ => self.note_change(),
        }
        if let Some(switch) = &mut self.node_mut(port.node).switch {
            switch.port_state_change |= before == PortState::Down || state == PortState::Down;
        }
    }
}
