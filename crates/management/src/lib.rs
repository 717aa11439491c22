//! Connection and subnet management, without I/O or a clock.

pub mod cm;

pub mod subnet;
pub mod topology;
pub mod umad;
