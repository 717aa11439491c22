//! What runs a device inside a program: its threads, its memory, and the daemon's client.
//!
//! A process has one [`Adapter`]. Its work is done by a thread of the program that is [`polling`],
//! or else by the [`engine`] thread.
#![forbid(unsafe_code)]

mod adapter;
mod alarm;
mod daemon;
mod engine;
mod huge_pages;
mod member;
mod memory;
mod notices;
mod polling;
mod pulse;
mod report;
mod start;

pub use adapter::Adapter;
pub use daemon::describe;
pub use member::{Audience, Member};
pub use pinning::ProgramMemory;
pub use ports::check_call;
pub use report::report;
pub use start::open;
