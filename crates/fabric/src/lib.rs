//! The daemon that joins programs into a fabric: one thread that never waits for a program.

mod assembly;
mod daemon;
mod faults;
mod files;
mod journal;
mod members;
mod network;
mod next_hop;
mod poller;
mod ports;
mod rdma_cm;
mod refusal;
mod requests;
mod roce;
mod status;
mod subnet;
mod sysfs;
mod traffic;
mod xrc;

pub use assembly::StartError;
pub use daemon::Daemon;
pub use sysfs::remove_unlocked;
