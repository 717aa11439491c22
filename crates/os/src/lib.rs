//! What softhca needs from the operating system.

pub mod capture;
pub mod control;
pub mod interfaces;
pub mod kept;
pub mod loader;
pub mod lock;
pub mod memory;
pub mod process;
pub mod thread;
pub mod udp;
pub mod wait;
