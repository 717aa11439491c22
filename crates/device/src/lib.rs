//! An RDMA device without I/O or a clock.
//!
//! The methods of a [`Device`] are the verbs. It sends and receives through [`Port`]s, and has the
//! time, the fabric and the program's memory from a [`Host`].
//!
//! Its queues live in [`Shard`]s, each with a lock and a port of its own. A queue pair goes where
//! its completion queues are, so threads that share no queue share no lock. Whoever holds a shard's
//! lock does that shard's work. Whatever may be slow is put off until the lock has been let go.
#![forbid(unsafe_code)]

mod agenda;
pub mod causes;
mod common;
mod completion_queue;
mod device;
mod error;
mod events;
mod held;
mod host;
mod inspection;
mod key_table;
mod keys;
mod pool;
mod port;
mod qp;
mod queues;
mod registry;
mod resources;
mod service;
mod shard;
mod shards;
mod shared_receivers;
mod sparse;
mod summary;
mod verbs;

pub use device::{Device, Locked};
pub use error::{Error, Result};
pub use events::{Cookie, Event};
pub use held::KeptPacket;
pub use host::{Host, Memory, Resolved, Tables};
pub use key_table::{Found, KeyTable};
pub use keys::WindowKind;
pub use port::{Allowance, Delivery, Ends, Look, PeerAddress, Port, Revocation, Sent, Sink};
pub use shard::Shard;
pub use summary::{Life, Notes, Seen, domain_of_queue};
pub use verbs::data::{Receiver, Sender};
pub use verbs::memory::{Backing, Registration};
pub use verbs::queue_pairs::QpHandle;
pub use verbs::queues::{CqHandle, SrqAttributes, SrqHandle};
