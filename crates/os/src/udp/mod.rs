//! RoCEv2 through ordinary UDP sockets.
//!
//! The daemon's [`SharedPort`] gives each member a socket on port 4791, to read with a
//! [`Receiver`]. A [`Transmitter`] sends from sockets of its own, one for each source port.

mod ancillary;
mod probe;
mod receiver;
mod shared_port;
mod socket;
mod source_ports;
mod transmitter;

pub use probe::Probe;
pub use receiver::Receiver;
pub use shared_port::{SharedPort, join_group, leave_port};
pub use source_ports::SourcePort;
pub use transmitter::Transmitter;
