//! Reaching registered memory: the program's own, and its peers'.
//!
//! Someone else may change such memory at any time, so it never becomes a Rust slice.

mod buffers;
mod huge_pages;
mod mappings;
mod own;
mod peer;
mod view;

pub use buffers::SharedBuffers;
pub use huge_pages::HugePages;
pub use mappings::{AddressSpace, Fit};
pub use own::ProgramMemory;
pub use peer::{Direction, PeerMemory, admit_peers};
pub use view::View;
