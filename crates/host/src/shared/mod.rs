//! Memory that processes share, and what lives in it.
//!
//! Any process can be killed or stopped at any instruction, so nothing here is a lock.

mod fabric_page;
mod ledger;
mod segment;

pub use fabric_page::{BlockOwner, FabricPage};
pub use ledger::{Counter, Ledger, Meter, Tally};
pub use segment::{Segment, Shareable, empty_memfd};
