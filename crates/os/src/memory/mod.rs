//! Reaching registered memory: the program's own, and its peers'.
//!
//! Someone else may change such memory at any time, so it never becomes a Rust slice.

mod buffers;
mod huge_pages;
mod mappings;
mod memfd;
mod own;
mod view;

pub use buffers::SharedBuffers;
pub use huge_pages::HugePages;
pub use mappings::{AddressSpace, Fit};
pub use memfd::empty_memfd;
pub use own::ProgramMemory;
pub use view::View;
