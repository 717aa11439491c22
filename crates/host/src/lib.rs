//! What softhca needs from the operating system. The home of `unsafe`, with `preload`.

pub mod control;
pub mod environment;
pub mod files;
pub mod narrow;
pub mod protocol;
pub mod shared;
