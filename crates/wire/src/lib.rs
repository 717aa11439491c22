//! RDMA formats and addresses, without I/O.
#![forbid(unsafe_code)]

mod address;
pub mod mad;
mod numbers;
mod port;

pub use address::{Address, Gid, GlobalRoute, Guid, Lid, PKey};
pub use numbers::{Key, Mtu, Psn, QKey, Qpn};
pub use port::{LinkKind, NodeId, PortChange, PortState};
