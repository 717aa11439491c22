//! The address space: what is mapped where, memory to share, and peers' memory.

mod buffers;
mod huge_pages;
mod mappings;
mod memfd;
mod view;

pub use buffers::SharedBuffers;
pub use huge_pages::HugePages;
pub use mappings::{AddressSpace, FileId, Fit, Mapping, page_size, whole_pages};
pub use memfd::empty_memfd;
pub use view::View;
