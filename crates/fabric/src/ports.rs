//! What the daemon needs to know of a fabric's nodes and links, whatever their kind.

use crate::refusal::Refusal;
use crate::traffic::Volume;
pub use management::cm::Resolution;
use protocol::{DeviceDescription, NodeId, PortChange, Route};
use rustix::fd::BorrowedFd;
use std::cell::RefCell;
use std::rc::Rc;
use wire::{Address, Gid};

/// The daemon and its drivers each borrow the ports for the length of one call.
pub type SharedPorts = Rc<RefCell<dyn Ports>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortEvent {
    pub node: NodeId,
    pub port: u8,
    pub change: PortChange,
}

pub trait Ports {
    /// The host that `--node` names, or the default one; else the reason why not.
    fn find_node(&self, name: Option<&str>) -> Result<NodeId, String>;

    /// Every node that a program can run on.
    fn hosts(&self) -> Vec<NodeId> {
        self.find_node(None).into_iter().collect()
    }

    /// `None` unless `node` is a host of this fabric.
    fn describe(&self, node: NodeId) -> Option<DeviceDescription>;

    /// The node's description, as `node_desc` shows it.
    fn node_name(&self, node: NodeId) -> String;

    /// The host and the port that have `gid` in their table.
    fn locate(&self, gid: Gid) -> Option<(NodeId, u8)>;

    /// Where packets from `node` to `address` end up. The daemon fills in the meter and a
    /// group's members.
    fn route(&self, node: NodeId, address: &Address) -> Route;

    /// Checks an address that is about to be used. Only RoCE refuses one that leads nowhere.
    fn resolve(&self, _node: NodeId, _address: &Address) -> Result<Resolution, Refusal> {
        Ok(Resolution::Found { hop_limit: None })
    }

    /// That of the interface which a GID's entry names, unless it has been deleted.
    fn hardware_address(&self, _interface: u32) -> Option<[u8; 6]> {
        Some([0; 6])
    }

    /// Whether a multicast from `node` to `address` arrives at a subscribed port.
    fn floods(&self, _node: NodeId, _address: &Address, _subscriber: (NodeId, u8)) -> bool {
        true
    }

    /// `Some` if a description, a route or an interface may have changed since the last call.
    fn take_changes(&mut self) -> Option<Vec<PortEvent>>;

    /// Hears what `node` has sent to `address`, and got back, since the last call. All traffic
    /// is reported before a management file is operated.
    fn carry(&mut self, _node: NodeId, _address: &Address, _sent: Volume, _returned: Volume) {}

    /// Pulls or plugs the cable at a port of the named node, or of the default host.
    fn set_link(&mut self, node: Option<&str>, port: u8, up: bool) -> Result<(), String>;

    /// The index of the interface through which [`Reach::Network`](protocol::Reach) goes.
    fn network_interface(&self) -> Option<u32> {
        None
    }

    /// A descriptor that becomes readable when [`refresh`](Self::refresh) has work to do.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn refresh(&mut self) {}
}

/// The description of a node that stands for this machine.
pub fn host_description() -> String {
    format!("{} {}", rustix::system::uname().nodename().to_string_lossy(), protocol::device::NAME)
}
