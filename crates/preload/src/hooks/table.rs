//! Which descriptors are ours. An unrelated one costs a single load.
//!
//! A descriptor can be closed in ways that no wrapper sees, so an entry also holds the file's inode
//! number, and counts only while that matches.

use libc::c_int;
use protocol::files::{DeviceFile, FileId};
use rustix::fd::BorrowedFd;
use rustix::io::{Errno, Result};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

static TABLE: [AtomicU64; 1 << 17] = [const { AtomicU64::new(0) }; _];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device(DeviceFile),
    /// A sysfs counter, to be refreshed before each read.
    Counter,
    Netlink,
}

impl Kind {
    fn pack(self) -> u16 {
        u16::from_be_bytes(match self {
            Self::Device(DeviceFile::RdmaCm) => [1, 0],
            Self::Device(DeviceFile::Umad(number)) => [2, number],
            Self::Device(DeviceFile::Issm(number)) => [3, number],
            Self::Device(DeviceFile::Uverbs) => [4, 0],
            Self::Counter => [5, 0],
            Self::Netlink => [6, 0],
        })
    }

    fn unpack(code: u16) -> Self {
        match code.to_be_bytes() {
            [1, _] => Self::Device(DeviceFile::RdmaCm),
            [2, number] => Self::Device(DeviceFile::Umad(number)),
            [3, number] => Self::Device(DeviceFile::Issm(number)),
            [4, _] => Self::Device(DeviceFile::Uverbs),
            [5, _] => Self::Counter,
            _ => Self::Netlink,
        }
    }
}

/// The inode number of whatever `descriptor` is now.
pub fn identify(descriptor: c_int) -> Result<FileId> {
    // SAFETY: callers pass no negative number, and at worst the kernel answers EBADF.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) })?;
    Ok(FileId(status.st_ino as u32))
}

pub fn mark(descriptor: c_int, kind: Kind) -> Result<()> {
    let slot = TABLE.get(descriptor as usize).ok_or(Errno::MFILE)?;
    slot.store(u64::from(kind.pack()) << 32 | u64::from(identify(descriptor)?.0), Relaxed);
    Ok(())
}

#[inline]
pub fn look_up(descriptor: c_int) -> Option<(Kind, FileId)> {
    let slot = TABLE.get(descriptor as usize)?;
    match slot.load(Relaxed) {
        0 => None,
        entry => confirm(descriptor, slot, entry),
    }
}

/// Leaves a stale entry alone in a child of `vfork`, or it would take it from the parent too.
#[inline(never)]
fn confirm(descriptor: c_int, slot: &AtomicU64, entry: u64) -> Option<(Kind, FileId)> {
    let file = FileId(entry as u32);
    if identify(descriptor) == Ok(file) {
        return Some((Kind::unpack((entry >> 32) as u16), file));
    }
    if !shares_memory_with_parent() {
        let _ = slot.compare_exchange(entry, 0, Relaxed, Relaxed);
    }
    None
}

/// Whether this is a child of `vfork`, which runs on the thread of its parent as libc knows it.
fn shares_memory_with_parent() -> bool {
    let mut clock = 0;
    // SAFETY: the thread is our own. libc derives the clock from the thread id that it recorded.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &raw mut clock) };
    !(clock >> 3) != rustix::thread::gettid().as_raw_nonzero().get()
}

/// Marks `copy`, the result of a call that duplicates `original`, and gives it back.
#[inline]
pub fn duplicated(original: c_int, copy: c_int) -> c_int {
    if let Some((kind, _)) = look_up(original) {
        let _ = mark(copy, kind);
    }
    copy
}
