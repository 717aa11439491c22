//! The connection manager of a whole fabric, in the three layers that Linux has.
//!
//! - `ucma` decodes the commands that librdmacm writes to `/dev/infiniband/rdma_cm`.
//! - `rdma` keeps their identifiers, addresses, ports and events.
//! - `ib` runs InfiniBand's connection protocol. Both ends of a local connection exchange real
//!   MADs too, so a peer on the network is no special case.
//!
//! The caller first tells the time with [`Manager::advance`], then passes in a command or a
//! datagram, then drains [`Manager::next_datagram`] and [`Manager::next_stirred_channel`], and
//! sleeps no longer than [`Manager::deadline`].

mod address;
mod directory;
mod error;
mod ib;
mod rdma;
#[cfg(test)]
mod tests;
mod ucma;

pub use address::{IbAddress, SocketAddress};
pub use directory::{Datagram, Directory, LocalPort, Path, Resolution};
pub use error::Error;
pub use rdma::{ChannelId, Manager, PortSpace, Summary};
pub use ucma::Response;
