//! Memory that processes share, and what lives in it.
//!
//! A fabric has one [`Arena`], in which each member has a place of its own. Any process can be
//! killed or stopped at any instruction, so nothing here is a lock.

mod arena;
mod board;
mod channel;
mod fabric_page;
mod joint_copy;
mod lease;
mod ledger;
mod mailbox;
mod owed_ack;
mod peer_memory;
mod record;
pub mod ring;
mod roster;
mod segment;

// The tests in `tests/interleavings` put loom's atomics in their place.
use std::sync::atomic;

pub use arena::Arena;
pub use board::{Board, Doorbell, Identity, KeyHeader};
pub use channel::{Channel, ChannelId, Inbox, Outbox, SharedPool};
pub use fabric_page::{BlockOwner, FabricPage, SharedReceiver};
pub use joint_copy::JointCopy;
pub use lease::{Holding, Lease, Subject, Withdrawn};
pub use ledger::{Ledger, Meter, Tally};
pub use mailbox::{Attention, Mailbox};
pub use owed_ack::OwedAck;
pub use peer_memory::{Direction, PeerMemory, admit_peers};
pub use record::Record;
pub use segment::{Segment, Shareable, Table};
