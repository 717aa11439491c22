//! What softhca needs from the operating system. The home of `unsafe`, with `preload`.

pub mod protocol;
pub mod shared;
