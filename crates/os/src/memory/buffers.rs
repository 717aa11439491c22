//! Memory that softhca allocates for the program, which peers can therefore map.
#![allow(unsafe_code)]

use crate::memory::empty_memfd;
use rustix::fd::OwnedFd;
use rustix::fs::ftruncate;
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use std::collections::HashMap;
use std::ptr::{null_mut, with_exposed_provenance_mut};

/// All buffers lie in one sparse memfd, whose offsets are never reused.
#[derive(Debug, Default)]
pub struct SharedBuffers {
    memfd: Option<OwnedFd>,
    end: u64,
    /// Each buffer's length, by its address.
    live: HashMap<u64, usize>,
}

impl SharedBuffers {
    /// Returns the address of `length` zeroed bytes, aligned to a page.
    pub fn allocate(&mut self, length: usize) -> Result<u64> {
        let length =
            length.checked_next_multiple_of(rustix::param::page_size()).ok_or(Errno::NOMEM)?;
        let end = self.end.checked_add(length as u64).ok_or(Errno::NOMEM)?;
        let memfd = match &mut self.memfd {
            Some(memfd) => memfd,
            none => none.insert(crate::kept::keep(empty_memfd("softhca-buffers")?)),
        };
        ftruncate(&memfd, end).map_err(|_| Errno::NOMEM)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(null_mut(), length, rights, MapFlags::SHARED, memfd, self.end)? };
        let address = start.expose_provenance() as u64;
        self.live.insert(address, length);
        self.end = end;
        Ok(address)
    }

    /// `INVAL` if no buffer starts at `address`.
    pub fn free(&mut self, address: u64) -> Result<()> {
        let length = self.live.remove(&address).ok_or(Errno::INVAL)?;
        let start = with_exposed_provenance_mut(address as usize);
        // SAFETY: `allocate` made this mapping, and only the program had pointers into it. These
        // calls go through libc, so that a region which is still on the buffer keeps its pages.
        unsafe {
            libc::madvise(start, length, libc::MADV_REMOVE);
            libc::munmap(start, length);
        }
        Ok(())
    }
}
