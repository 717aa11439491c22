//! End-to-end tests: real programs under `softhca run`, a module for each area.
//!
//! `scripts/test` installs what they need. C sources are in `tests/c`.

mod harness;

mod accelerations;
mod behaviour;
mod capture;
mod causes;
mod command_line;
mod contention;
mod faults;
mod layout;
mod lifecycle;
mod linking;
mod network;
mod package;
mod pinning;
mod pyverbs;
mod random_walk;
mod rdma_cm;
mod reliability;
mod scale;
mod soft_roce;
mod stacks;
mod status;
mod subnets;
mod sysfs;
mod verbs_programs;
