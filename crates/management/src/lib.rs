//! Connection and subnet management, without I/O or a clock.

pub mod cm;
