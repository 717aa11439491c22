//! End-to-end tests: real programs under `softhca run`, a module for each area.
//!
//! `scripts/test` installs what they need. C sources are in `tests/c`.

#[allow(dead_code, unused_imports)]
mod harness;

mod behaviour;
mod command_line;
mod layout;
mod lifecycle;
mod linking;
mod pyverbs;
mod subnets;
mod sysfs;
mod verbs_programs;
mod capture;
mod faults;
mod network;
mod soft_roce;
