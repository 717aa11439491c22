//! Memory that processes share, and what lives in it.
//!
//! Any process can be killed or stopped at any instruction, so nothing here is a lock.

mod board;
mod fabric_page;
mod joint_copy;
mod lease;
mod ledger;
mod link;
mod owed_ack;
mod peer_memory;
pub mod ring;
mod segment;

// The tests in `tests/interleavings` put loom's atomics in their place.
use os::thread;
use std::sync::atomic;

pub use board::{Attention, Board, Identity, Record};
pub use fabric_page::{BlockOwner, FabricPage};
pub use joint_copy::JointCopy;
pub use lease::{Lease, Withdrawn};
pub use ledger::{Counter, Ledger, Meter, Tally};
pub use link::{Copying, Inbox, LinkEnd, Outbox, Part};
pub use owed_ack::OwedAck;
pub use peer_memory::{Direction, PeerMemory, admit_peers};
pub use segment::{Segment, Shareable};
