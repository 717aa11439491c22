//! Typed mappings of parts of a file.
#![allow(unsafe_code)]

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

/// A type that can live in memory that other processes change.
///
/// # Safety
/// Every bit pattern must be valid, which rules out `AtomicBool`. Every byte must be padding or lie
/// in an atomic or an `UnsafeCell`.
pub unsafe trait Shareable: Sync {}

struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: it is only a range of addresses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: BorrowedFd, offset: u64, length: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address, and the advice covers only that mapping.
        let start = unsafe {
            let start = mmap(null_mut(), length, protection, MapFlags::SHARED, file, offset)?;
            // A forked child must not keep the memory alive, nor a core dump fill it in.
            let _ = madvise(start, length, Advice::LinuxDontFork);
            let _ = madvise(start, length, Advice::LinuxDontDump);
            start
        };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, length })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: this is the mapping that `new` made, and no borrow of it outlives `self`.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), self.length) };
        }
    }
}

/// One `T` in shared memory. It starts as zeros, and only touched pages take memory. It stays mapped
/// as long as any clone lasts.
pub struct Segment<T: Shareable> {
    start: NonNull<T>,
    mapping: Arc<Mapping>,
}

// SAFETY: it gives only shared references, and `T` is `Sync`.
unsafe impl<T: Shareable> Send for Segment<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Segment<T> {}

impl<T: Shareable> Segment<T> {
    /// The file must be long enough.
    pub fn map(file: impl AsFd, offset: u64) -> Result<Self> {
        let mapping = Mapping::new(file.as_fd(), offset, size_of::<T>())?;
        Ok(Self { start: mapping.start.cast(), mapping: mapping.into() })
    }
}

impl<T: Shareable> Clone for Segment<T> {
    fn clone(&self) -> Self {
        Self { start: self.start, mapping: self.mapping.clone() }
    }
}

impl<T: Shareable + 'static> Segment<T> {
    /// Keeps it mapped for good.
    pub fn leak(self) -> &'static T {
        // LeakSanitizer would report the `Arc`.
        std::mem::forget(Arc::try_unwrap(self.mapping));
        // SAFETY: the mapping does not move, and nothing will unmap it.
        unsafe { self.start.as_ref() }
    }
}

impl<T: Shareable + 'static> Table<T> {
    /// Maps all entries, for good.
    pub fn leak(mut self) -> Result<&'static [T]> {
        self.extend_to(usize::MAX)?;
        // SAFETY: as above.
        Ok(unsafe { &*std::ptr::from_ref::<[T]>(&std::mem::ManuallyDrop::new(self)) })
    }
}

impl<T: Shareable> Deref for Segment<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; see `Shareable`.
        unsafe { self.start.as_ref() }
    }
}

/// An array in shared memory, which is mapped only as far as it has been needed.
pub struct Table<T: Shareable> {
    file: Arc<OwnedFd>,
    offset: u64,
    capacity: usize,
    mapping: Mapping,
    entries: PhantomData<T>,
}

impl<T: Shareable> Table<T> {
    const FEWEST: usize = 1024;

    /// The capacity must be a power of two.
    pub(crate) fn new(file: Arc<OwnedFd>, offset: u64, capacity: usize) -> Self {
        Self {
            file,
            offset,
            capacity,
            mapping: Mapping { start: NonNull::<T>::dangling().cast(), length: 0 },
            entries: PhantomData,
        }
    }

    /// Maps the first `count` entries, or all if there are fewer.
    #[inline(always)]
    pub fn extend_to(&mut self, count: usize) -> Result<()> {
        if count <= self.len() { Ok(()) } else { self.remap(count) }
    }

    #[cold]
    fn remap(&mut self, count: usize) -> Result<()> {
        let count = count.min(self.capacity).next_power_of_two().max(Self::FEWEST);
        self.mapping = Mapping::new(self.file.as_fd(), self.offset, count * size_of::<T>())?;
        Ok(())
    }
}

impl<T: Shareable> Deref for Table<T> {
    type Target = [T];

    /// The entries that are mapped.
    #[inline(always)]
    fn deref(&self) -> &[T] {
        let Mapping { start, length } = self.mapping;
        // SAFETY: the mapping is page-aligned, and stays while `self` is borrowed; see `Shareable`.
        unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), length / size_of::<T>()) }
    }
}
