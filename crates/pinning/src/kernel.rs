//! System calls that go past the hooks.
#![allow(unsafe_code)]

use crate::bytes::pointer;
use crate::machine::system_call;
use libc::{c_int, c_long};
use os::memory::FileId;
use rustix::fd::BorrowedFd;
use rustix::fs::{OFlags, SealFlags, fcntl_get_seals, fcntl_getfl, fstat};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::ops::Range;

/// One that the program is about to make. Only a hook gets hold of one.
#[repr(C)]
pub struct Call {
    pub number: c_long,
    pub arguments: [u64; 6],
    _private: (),
}

impl Call {
    pub fn make(&self) -> c_long {
        // SAFETY: the program was about to.
        unsafe { system_call(self.number, self.arguments) }
    }
}

pub fn error(result: c_long) -> Option<Errno> {
    (-4095..0).contains(&result).then(|| Errno::from_raw_os_error(-result as c_int))
}

fn address_of<T>(place: &mut T) -> u64 {
    std::ptr::from_mut(place).expose_provenance() as u64
}

pub fn program_break() -> u64 {
    // SAFETY: this only asks.
    unsafe { system_call(libc::SYS_brk, [0; 6]) as u64 }
}

/// Of a System V segment.
pub fn segment_size(id: c_int) -> Option<u64> {
    // SAFETY: the structure is plain numbers, and the call writes only within it.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        let result = system_call(
            libc::SYS_shmctl,
            [id as u64, libc::IPC_STAT as u64, address_of(&mut status), 0, 0, 0],
        );
        (result == 0).then_some(status.shm_segsz as u64)
    }
}

/// The file of a descriptor of the program's, if truncating it to `size` would shorten it.
pub fn file_that_shrinks(descriptor: c_int, size: u64) -> Option<FileId> {
    // SAFETY: the program is about to use it, and if it is closed the calls fail.
    let file = (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) })?;
    let status = fstat(file).ok().filter(|status| status.st_size as u64 > size)?;
    let is_sealed = fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let is_writable = fcntl_getfl(file).ok()?.intersects(OFlags::WRONLY | OFlags::RDWR);
    (is_writable && !is_sealed).then_some(FileId { device: status.st_dev, inode: status.st_ino })
}

/// Returns the start of an inaccessible mapping.
pub fn reserve(hint: u64, length: u64) -> Result<u64> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe {
        mmap_anonymous(pointer(hint).cast(), length as usize, ProtFlags::empty(), flags)?
    };
    Ok(start.expose_provenance() as u64)
}

/// For what has been [reserved](reserve), and is in no extent.
pub fn unmap_own(pages: Range<u64>) {
    // SAFETY: nothing refers to such pages.
    let _ = unsafe { munmap(pointer(pages.start).cast(), (pages.end - pages.start) as usize) };
}

/// While it lasts, no signal handler runs on the thread. Afterwards its `errno` is as before.
pub struct Undisturbed {
    mask: u64,
    errno: c_int,
}

impl Undisturbed {
    pub fn new() -> Self {
        // SAFETY: each thread has its own.
        Self { mask: swap_signal_mask(u64::MAX), errno: unsafe { *libc::__errno_location() } }
    }
}

impl Drop for Undisturbed {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { *libc::__errno_location() = self.errno };
        swap_signal_mask(self.mask);
    }
}

fn swap_signal_mask(mut mask: u64) -> u64 {
    let mut before = 0u64;
    let arguments =
        [libc::SIG_SETMASK as u64, address_of(&mut mask), address_of(&mut before), 8, 0, 0];
    // SAFETY: both sets have the size that it is told.
    unsafe { system_call(libc::SYS_rt_sigprocmask, arguments) };
    before
}
