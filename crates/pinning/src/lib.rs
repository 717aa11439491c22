//! Keeps a region's pages for it, whatever the program does to its address space.
//!
//! User space cannot pin a page. But it can see the system calls that would take one away, and move
//! the page aside first. A *pin* is a list of *extents* that says where a region's pages are now,
//! and every copy to or from a region goes by it.
//!
//! A hook may run inside `free` or a signal handler. So nothing that it calls or waits for allocates.

mod aside;
mod bypass;
mod bytes;
mod calls;
mod extents;
mod forced;
mod gate;
mod hooks;
mod kernel;
#[cfg_attr(target_arch = "x86_64", path = "machine/x86_64.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "machine/other.rs")]
mod machine;
mod memory;
mod obstacle;
mod pins;
mod tree;

pub use hooks::{Pinning, check};
pub use memory::{InPlace, ProgramMemory};
pub use obstacle::Obstacle;
pub use pins::{Pins, Visitor};
