//! Nodes, and what their ports are and do.

use serde::{Deserialize, Serialize};

/// A host or switch of the fabric. Without a topology, programs run on node 0.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct NodeId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkKind {
    Roce,
    InfiniBand,
    OmniPath,
}

impl LinkKind {
    /// Whether the port takes Omni-Path's MADs, and so has its 32-bit LIDs and OPA GIDs.
    pub const fn takes_opa_mads(self) -> bool {
        matches!(self, Self::OmniPath)
    }
}

/// The discriminants are InfiniBand's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortState {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortChange {
    Active,
    Down,
    Lid,
    PKeys,
    Gids,
    SubnetManager,
    ClientReregister,
}
