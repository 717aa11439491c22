//! Management datagrams (MADs).

mod header;

pub use header::{Class, MAD_SIZE, MadHeader, Method, Status};
