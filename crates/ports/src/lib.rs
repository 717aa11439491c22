//! The ways that packets travel.
//!
//! A lane's [`Router`] sends each packet where its route leads: through shared memory to a process
//! of the same fabric, or as RoCEv2 to another host. [`Faulty`] goes round any port.
#![forbid(unsafe_code)]

mod accelerations;
mod accounts;
mod capture;
mod faults;
mod home;
mod local;
mod network;
mod packets;
mod router;
mod routes;

pub use accelerations::{Accelerations, Setting};
pub use faults::{Faults, Faulty, check_call};
pub use home::Home;
pub use local::copier::execute_atomic;
pub use router::Router;
pub use routes::RouteTable;
