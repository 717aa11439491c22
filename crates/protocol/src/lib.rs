//! What a fabric's daemon, its members and the command line say to each other.

pub mod device;
pub mod environment;
pub mod faults;
pub mod files;
mod messages;
pub mod narrow;
mod numbers;
pub mod status;
pub mod xrc;

pub use messages::*;
pub use numbers::*;
pub use wire::{LinkKind, NodeId, PortChange, PortState, QpBlock};
