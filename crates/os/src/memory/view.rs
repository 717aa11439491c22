//! Maps memory that a peer already shares: a file, a memfd or a System V segment.
#![allow(unsafe_code)]

use super::mappings::{Mapping, whole_pages};
use rustix::fd::OwnedFd;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

/// A peer's memory, mapped here.
#[derive(Debug)]
pub struct View {
    start: usize,
    /// `None` for a System V segment, which is attached whole.
    length: Option<usize>,
    /// What to add to the peer's addresses.
    shift: u64,
}

impl View {
    /// Maps what `thread`'s process has at `range`, if that can be found and opened.
    pub fn of(thread: u32, range: Range<u64>) -> Option<Self> {
        let maps = fs::open(format!("/proc/{thread}/maps"), OFlags::CLOEXEC, Mode::empty()).ok()?;
        let (mapping, name) = Mapping::find(&maps, |mapping, name| {
            let holds = mapping.range.start <= range.start && range.end <= mapping.range.end;
            (holds && mapping.shared).then(|| (mapping, name.to_vec()))
        })?;
        let pages = whole_pages(range);
        let offset = mapping.offset + (pages.start - mapping.range.start);
        if name.starts_with(b"/SYSV") {
            return Self::attach(thread, &mapping);
        }
        let length = (pages.end - pages.start) as usize;
        let file = open_backing(thread, (&mapping, &name), offset + length as u64)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address, and the advice covers only that mapping.
        let start = unsafe {
            let start = mmap(null_mut(), length, rights, MapFlags::SHARED, file, offset).ok()?;
            let _ = madvise(start, length, Advice::LinuxDontFork);
            start.expose_provenance()
        };
        Some(Self { start, length: Some(length), shift: (start as u64).wrapping_sub(pages.start) })
    }

    fn attach(thread: u32, mapping: &Mapping) -> Option<Self> {
        // The inode is the segment's id, which means something only in its own namespace.
        let namespace = |process: &str| {
            fs::stat(format!("/proc/{process}/ns/ipc")).ok().map(|stat| stat.st_ino)
        };
        if namespace("self")? != namespace(&thread.to_string())? {
            return None;
        }
        // SAFETY: the kernel picks an unused address.
        let start = usize::try_from(unsafe {
            libc::syscall(libc::SYS_shmat, mapping.file.inode, 0usize, 0usize)
        })
        .ok()?;
        let shift = (start as u64 + mapping.offset).wrapping_sub(mapping.range.start);
        Some(Self { start, length: None, shift })
    }

    /// Where the peer's `address` is in this process.
    #[inline]
    pub fn translate(&self, address: u64) -> u64 {
        address.wrapping_add(self.shift)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let start: *mut c_void = with_exposed_provenance_mut(self.start);
        // SAFETY: this is the view's own mapping, and its addresses are not used after it.
        unsafe {
            match self.length {
                Some(length) => drop(munmap(start, length)),
                None => drop(libc::syscall(libc::SYS_shmdt, start)),
            }
        }
    }
}

/// Opens the mapped file by its name or, if it has none, through the peer's descriptor for it.
fn open_backing(thread: u32, (mapping, path): (&Mapping, &[u8]), end: u64) -> Option<OwnedFd> {
    let page = rustix::param::page_size() as u64;
    let suits = |stat: Stat| {
        FileType::from_raw_mode(stat.st_mode).is_file()
            && stat.st_ino == mapping.file.inode
            && (stat.st_size as u64).next_multiple_of(page) >= end
    };
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY;
    let name = [format!("/proc/{thread}/root").as_bytes(), path].concat();
    let file = if fs::stat(&name[..]).is_ok_and(suits) {
        fs::open(&name[..], flags, Mode::empty()).ok()?
    } else {
        let directory = fs::open(
            format!("/proc/{thread}/fd"),
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        let entry = fs::Dir::read_from(&directory).ok()?.flatten().find(|entry| {
            let target = fs::readlinkat(&directory, entry.file_name(), Vec::new());
            target.is_ok_and(|target| target.as_bytes() == path)
                && fs::statat(&directory, entry.file_name(), AtFlags::empty()).is_ok_and(suits)
        })?;
        fs::openat(&directory, entry.file_name(), flags, Mode::empty()).ok()?
    };
    // The name or the descriptor may have been reused meanwhile.
    fs::fstat(&file).is_ok_and(suits).then_some(file)
}
