//! RDMA formats and addresses, without I/O.
#![forbid(unsafe_code)]

mod address;
mod numbers;

pub use address::{Address, Gid, GlobalRoute, Guid, Lid, PKey};
pub use numbers::{Key, Mtu, Psn, QKey, Qpn};
