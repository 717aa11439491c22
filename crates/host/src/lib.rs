//! What softhca needs from the operating system. The home of `unsafe`, with `preload`.

pub mod capture;
pub mod control;
pub mod courtesy;
pub mod device;
pub mod doorbell;
pub mod environment;
pub mod faults;
pub mod files;
pub mod interfaces;
pub mod kept;
pub mod lock;
pub mod memory;
pub mod narrow;
pub mod process;
pub mod protocol;
pub mod shared;
pub mod thread;
pub mod udp;
