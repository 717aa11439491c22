//! The RDMA device inside a program.
//!
//! A process has one [`Adapter`], whose methods are the verbs. Behind one lock it holds the queue
//! pairs, the [`resources`] that they use and the [`paths`] that carry their packets. Whoever
//! holds the lock does the device's work: a thread of the program inside a verb, or else the
//! [`engine`] thread.

mod capture;
mod carrier;
mod causes;
mod daemon;
mod device;
mod direct;
mod engine;
mod error;
mod faults;
mod home;
mod inspection;
mod network;
mod paths;
mod pool;
mod progress;
mod queue_pairs;
mod resources;
mod routes;
mod verbs;

pub use causes::report;
pub use daemon::describe;
pub use device::{Adapter, Cookie, Event};
pub use error::{Error, Result};
pub use faults::check_call;
pub use os::memory::ProgramMemory;
pub use resources::keys::WindowKind;
pub use verbs::data::{Receiver, Sender};
pub use verbs::memory::{Backing, Registration};
pub use verbs::queues::{FileIdentity, SrqAttributes, XrcdOpening};
