//! Looks through the loaded code for a way past the hooks.
//!
//! The sanitizers, Go and some allocators make their system calls by themselves. What they unmap
//! cannot be kept, but it can be probed for, so that a peer's request fails and the program lives.
#![allow(unsafe_code)]

use crate::bytes::pointer;
use crate::machine;
use libc::{PF_R, PF_X, PT_LOAD};
use os::loader::{any_object, is_called};

/// Reading more code than this would hold up the first registration.
const MOST_BYTES: u64 = 16 << 20;
/// The parts of the C library, and the kernel's own code.
const FAMILIAR: [&str; 5] = ["libc.so", "libpthread.so", "librt.so", "ld-linux", "linux-vdso"];

/// Whether anything may unmap memory unseen.
pub fn is_possible() -> bool {
    let (ours, mut bytes) = (is_possible as fn() -> bool as usize as u64, 0);
    machine::is_under_valgrind()
        || any_object(|object, path| {
            // SAFETY: the loader lists this many.
            let headers =
                unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
            let mut code = headers
                .iter()
                .filter(|header| header.p_type == PT_LOAD && header.p_flags & PF_X != 0);
            !FAMILIAR.iter().any(|name| is_called(path, name))
                && code.any(|header| {
                    let (start, length) = (object.dlpi_addr + header.p_vaddr, header.p_filesz);
                    if (start..start + length).contains(&ours) {
                        return false;
                    }
                    bytes += length;
                    // SAFETY: the segment is readable, and stays loaded during the visit.
                    let read =
                        || unsafe { std::slice::from_raw_parts(pointer(start), length as usize) };
                    bytes > MOST_BYTES
                        || header.p_flags & PF_R == 0
                        || machine::makes_system_calls(read())
                })
        })
}
