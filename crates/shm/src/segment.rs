//! A typed mapping of a memfd.
#![allow(unsafe_code)]

use os::memory::empty_memfd;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::ftruncate;
use rustix::io::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};

/// A type that can live in memory that other processes change.
///
/// # Safety
/// Every bit pattern must be valid, and every byte must be padding or lie in an atomic or an
/// `UnsafeCell`.
pub unsafe trait Shareable: Sync {}

/// One `T` in shared memory. It starts as zeros, and only touched pages take memory.
pub struct Segment<T: Shareable>(NonNull<T>);

// SAFETY: the segment only gives out `&T`, and `T` is `Sync`.
unsafe impl<T: Shareable> Send for Segment<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Segment<T> {}

impl<T: Shareable> Segment<T> {
    /// Makes a new segment, and the descriptor by which others map it.
    pub fn create(name: &str) -> Result<(Self, OwnedFd)> {
        let memfd = empty_memfd(name)?;
        Ok((Self::map(&memfd)?, memfd))
    }

    pub fn map(memfd: impl AsFd) -> Result<Self> {
        ftruncate(&memfd, size_of::<T>() as u64)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address, and the advice covers only that mapping.
        let start = unsafe {
            let start = mmap(null_mut(), size_of::<T>(), protection, MapFlags::SHARED, memfd, 0)?;
            // A forked child must not keep the memory alive, nor a core dump fill it in.
            let _ = madvise(start, size_of::<T>(), Advice::LinuxDontFork);
            let _ = madvise(start, size_of::<T>(), Advice::LinuxDontDump);
            start
        };
        NonNull::new(start.cast()).map(Self).ok_or(rustix::io::Errno::NOMEM)
    }
}

impl<T: Shareable> Deref for Segment<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; see `Shareable`.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Segment<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
