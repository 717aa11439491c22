//! RDMA formats and addresses, without I/O.
#![forbid(unsafe_code)]

mod address;
pub mod capture;
pub mod cm;
mod counter;
pub mod grh;
mod layout;
pub mod link;
pub mod mad;
mod numbers;
pub mod packet;
mod port;
mod qp_block;
pub mod quirks;
pub mod roce;
mod span;
mod status;

pub use address::{Address, Gid, GlobalRoute, Guid, Lid, PKey};
pub use counter::Counter;
pub use numbers::{Key, Mtu, Psn, QKey, Qpn};
pub use port::{LinkKind, NodeId, PortChange, PortState};
pub use qp_block::QpBlock;
pub use span::{Pin, Span};
pub use status::Status;
