//! Asks the kernel what is mapped where, without touching the memory or allocating any.
#![allow(unsafe_code)]

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, makedev};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Updater, ioctl};
use rustix::mm::{Advice, MsyncFlags};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// `PROCMAP_QUERY`, from Linux 6.11, and its flag `COVERING_OR_NEXT_VMA`.
const QUERY: Opcode = 0xc068_6611;
const OR_NEXT: u64 = 0x10;

/// `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    rest: [u64; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// One line of a `maps` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    pub offset: u64,
    /// All zeros for private memory that has no file.
    pub file: FileId,
}

impl Mapping {
    /// Also gives the name.
    fn parse(line: &[u8]) -> Option<(Self, &[u8])> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ((start, end), rights, offset) = (text()?.split_once('-')?, text()?, text()?);
        let ((major, minor), inode) = (text()?.split_once(':')?, text()?);
        let mapping = Self {
            range: hex(start)?..hex(end)?,
            readable: rights.contains('r'),
            writable: rights.contains('w'),
            shared: rights.contains('s'),
            offset: hex(offset)?,
            file: FileId {
                device: makedev(hex(major)? as u32, hex(minor)? as u32),
                inode: inode.parse().ok()?,
            },
        };
        Some((mapping, fields.next().unwrap_or_default().trim_ascii_start()))
    }

    /// Goes through an open `maps` file in rising order, until `visit` gives something for a mapping
    /// and its name. A very long name is cut short.
    pub(super) fn find<T>(
        maps: &OwnedFd,
        mut visit: impl FnMut(Self, &[u8]) -> Option<T>,
    ) -> Option<T> {
        let (mut piece, mut line, mut length, mut position) = ([0; 1024], [0; 512], 0, 0);
        loop {
            let count =
                rustix::io::pread(maps, &mut piece, position).ok().filter(|&count| count > 0)?;
            position += count as u64;
            for part in piece[..count].split_inclusive(|&byte| byte == b'\n') {
                let (text, ends) =
                    part.strip_suffix(b"\n").map_or((part, false), |text| (text, true));
                let kept = text.len().min(line.len() - length);
                line[length..][..kept].copy_from_slice(&text[..kept]);
                length += kept;
                if ends
                    && let Some((mapping, name)) = Self::parse(&line[..std::mem::take(&mut length)])
                    && let Some(found) = visit(mapping, name)
                {
                    return Some(found);
                }
            }
        }
    }

    pub fn has_file(&self) -> bool {
        self.shared || self.file.inode != 0
    }
}

/// How a range of addresses is mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fit {
    /// All of it allows the access, and so does the rest of `known`.
    Whole {
        known: Range<u64>,
        /// It lies in one shared mapping, which a peer may be able to map too.
        shared: bool,
        /// Some of it has a file behind it, which may lack pages.
        has_file: bool,
    },
    /// This address is unmapped or does not allow the access.
    BreaksAt(u64),
}

/// This process's address space.
#[derive(Debug)]
pub struct AddressSpace {
    maps: OwnedFd,
    /// The kernel keeps one place in the text for each open file.
    reading: Mutex<()>,
    answers_queries: bool,
    populates: bool,
}

impl AddressSpace {
    pub fn open() -> Result<Self> {
        let maps = rustix::fs::open("/proc/self/maps", OFlags::CLOEXEC, Mode::empty())?;
        let mut space = Self {
            maps: crate::kept::keep(maps),
            reading: Mutex::new(()),
            answers_queries: false,
            populates: false,
        };
        let here = std::ptr::from_ref(&space).addr() as u64;
        space.answers_queries = space.query(here).is_some();
        space.populates = populate(here..here + 1, false).is_ok();
        Ok(space)
    }

    /// Those that overlap `range`, in rising order. Before Linux 6.11, each takes a search through
    /// the whole list.
    pub fn mappings(&self, mut range: Range<u64>) -> impl Iterator<Item = Mapping> {
        std::iter::from_fn(move || {
            let mapping = match (range.is_empty(), self.answers_queries) {
                (true, _) => None,
                (_, true) => self.query(range.start),
                _ => self.search(range.start),
            };
            mapping
                .filter(|mapping| mapping.range.start < range.end)
                .inspect(|mapping| range.start = mapping.range.end)
        })
    }

    /// Changes nothing about the memory.
    pub fn examine(&self, range: Range<u64>, write: bool) -> Fit {
        let (mut address, mut start, mut has_file) = (range.start, None, false);
        for mapping in self.mappings(range.clone()) {
            if mapping.range.start > address
                || !if write { mapping.writable } else { mapping.readable }
            {
                break;
            }
            let first = *start.get_or_insert(mapping.range.start);
            has_file |= mapping.has_file();
            if mapping.range.end >= range.end {
                let shared = mapping.shared && address == range.start;
                return Fit::Whole { known: first..mapping.range.end, shared, has_file };
            }
            address = mapping.range.end;
        }
        Fit::BreaksAt(address)
    }

    /// Makes sure that the files behind some memory have its pages, if the kernel is Linux 5.14 or
    /// later. Memory without a file is left as it is, and so is a private mapping's own share.
    pub fn claim_files(&self, range: Range<u64>, write: bool) -> Result<()> {
        self.mappings(range.clone())
            .filter(|mapping| mapping.has_file() && self.populates)
            .try_for_each(|mapping| {
                populate(
                    mapping.range.start.max(range.start)..mapping.range.end.min(range.end),
                    write && mapping.shared,
                )
            })
    }

    /// For memory that is about to be touched: a range around it that is safe to, if it is.
    /// `is_claimed` says that its files are known to have its pages.
    pub fn probe(&self, range: Range<u64>, write: bool, is_claimed: bool) -> Option<Range<u64>> {
        let touch = || populate(range.clone(), write).ok().map(|()| whole_pages(range.clone()));
        if !self.answers_queries && self.populates {
            return touch();
        }
        match self.examine(range.clone(), write) {
            Fit::Whole { has_file: true, .. } if self.populates && !is_claimed => touch(),
            Fit::Whole { known, .. } => Some(known),
            Fit::BreaksAt(_) => None,
        }
    }

    /// Faults the pages in ahead of their use.
    pub fn prefetch(&self, range: Range<u64>, write: bool) {
        // It is only advice.
        let _ = populate(range, write);
    }

    /// Writes the pages back to the file that they map, if any.
    pub fn persist(&self, range: Range<u64>) {
        let (start, length) = page_pointer(range);
        // SAFETY: it changes no byte of memory. Unmapped pages have nothing to write back.
        let _ = unsafe { rustix::mm::msync(start, length, MsyncFlags::SYNC) };
    }

    /// Each of these two gives the first mapping that ends after `address`.
    fn search(&self, address: u64) -> Option<Mapping> {
        let _alone = self.reading.lock();
        Mapping::find(&self.maps, |mapping, _| {
            Some(mapping).filter(|mapping| mapping.range.end > address)
        })
    }

    fn query(&self, address: u64) -> Option<Mapping> {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            query_flags: OR_NEXT,
            address,
            ..Query::default()
        };
        // SAFETY: the kernel writes only within `query`, whose size it is told.
        unsafe { ioctl(&self.maps, Updater::<QUERY, _>::new(&mut query)) }.ok()?;
        Some(Mapping {
            range: query.start..query.end,
            readable: query.flags & 1 != 0,
            writable: query.flags & 2 != 0,
            shared: query.flags & 8 != 0,
            offset: query.offset,
            file: FileId { device: makedev(query.device[0], query.device[1]), inode: query.inode },
        })
    }
}

/// It takes no lock, even the first time.
#[inline]
pub fn page_size() -> u64 {
    static SIZE: AtomicU64 = AtomicU64::new(0);
    if SIZE.load(Relaxed) == 0 {
        SIZE.store(rustix::param::page_size() as u64, Relaxed);
    }
    SIZE.load(Relaxed)
}

#[inline]
pub fn whole_pages(range: Range<u64>) -> Range<u64> {
    let mask = page_size() - 1;
    range.start & !mask..range.end.saturating_add(mask) & !mask
}

fn page_pointer(range: Range<u64>) -> (*mut c_void, usize) {
    let pages = whole_pages(range);
    (std::ptr::without_provenance_mut(pages.start as usize), (pages.end - pages.start) as usize)
}

fn populate(range: Range<u64>, write: bool) -> std::result::Result<(), Errno> {
    let (start, length) = page_pointer(range);
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no byte, and fails on memory that would fault.
    unsafe { rustix::mm::madvise(start, length, advice) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    #[test]
    fn every_way_of_asking_finds_the_same_protections() {
        let page = rustix::param::page_size();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the pages are this test's own.
        let start = unsafe {
            let start =
                mmap_anonymous(std::ptr::null_mut(), 3 * page, rights, MapFlags::SHARED).unwrap();
            mprotect(start.byte_add(page), page, MprotectFlags::READ).unwrap();
            mprotect(start.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
            start.addr() as u64
        };
        let [second, third] = [1, 2].map(|pages| start + pages * page as u64);
        let best = AddressSpace::open().unwrap();
        for (answers_queries, populates) in
            [(best.answers_queries, true), (false, best.populates), (false, false)]
        {
            let space =
                AddressSpace { answers_queries, populates, ..AddressSpace::open().unwrap() };
            assert_eq!(
                space.examine(start + 1..second, true),
                Fit::Whole { known: start..second, shared: true, has_file: true }
            );
            assert_eq!(
                space.examine(start..third, false),
                Fit::Whole { known: start..third, shared: false, has_file: true }
            );
            assert!(space.mappings(start..third).eq(best.mappings(start..third)));
            assert_eq!(space.examine(start..second + 1, true), Fit::BreaksAt(second));
            assert_eq!(space.examine(start..third + 1, false), Fit::BreaksAt(third));
            assert_eq!(space.probe(start + 1..second, true, true), Some(start..second));
            assert_eq!(space.probe(start..second + 1, true, true), None);
        }
    }
}
