//! Asks the kernel what is mapped where, without touching the memory.
#![allow(unsafe_code)]

use rustix::fd::{AsRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MsyncFlags};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;

/// `PROCMAP_QUERY`, from Linux 6.11.
const QUERY: libc::c_ulong = 0xc068_6611;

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
    rest: [u64; 7],
}

/// One line of a `maps` file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Mapping {
    pub range: Range<u64>,
    pub readable: bool,
    pub writable: bool,
    pub shared: bool,
    pub offset: u64,
    pub inode: u64,
    pub name: Vec<u8>,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ((start, end), rights, offset) = (text()?.split_once('-')?, text()?, text()?);
        let (_device, inode) = (text()?, text()?);
        Some(Self {
            range: hex(start)?..hex(end)?,
            readable: rights.contains('r'),
            writable: rights.contains('w'),
            shared: rights.contains('s'),
            offset: hex(offset)?,
            inode: inode.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_ascii_start().to_vec(),
        })
    }

    /// All mappings in an open `maps` file, in rising order.
    pub fn list(maps: &OwnedFd) -> Result<Vec<Self>> {
        let (mut text, mut piece) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            match rustix::io::pread(maps, &mut piece[..], text.len() as u64)? {
                0 => {
                    return Ok(text.split(|&byte| byte == b'\n').filter_map(Self::parse).collect());
                }
                length => text.extend_from_slice(&piece[..length]),
            }
        }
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

    /// Changes nothing about the memory. Before Linux 6.11 it reads the whole list of mappings.
    pub fn examine(&self, range: Range<u64>, write: bool) -> Fit {
        if self.answers_queries {
            return fit(range, write, |address| self.query(address));
        }
        let mut list = self.list().unwrap_or_default().into_iter();
        fit(range, write, |address| list.find(|mapping| mapping.range.contains(&address)))
    }

    /// For memory that is about to be touched: a range around it that is safe to, if it is.
    pub fn probe(&self, range: Range<u64>, write: bool) -> Option<Range<u64>> {
        if !self.answers_queries && self.populates {
            return populate(range.clone(), write).ok().map(|()| whole_pages(range));
        }
        match self.examine(range, write) {
            Fit::Whole { known, .. } => Some(known),
            Fit::BreaksAt(_) => None,
        }
    }

    /// Whether nothing at all is mapped there. It reads the whole list of mappings.
    pub fn is_vacant(&self, range: Range<u64>) -> bool {
        let is_apart =
            |other: &Mapping| other.range.end <= range.start || range.end <= other.range.start;
        self.list().is_ok_and(|list| list.iter().all(is_apart))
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

    fn list(&self) -> Result<Vec<Mapping>> {
        let _alone = self.reading.lock();
        Mapping::list(&self.maps)
    }

    fn query(&self, address: u64) -> Option<Mapping> {
        let mut query = Query { size: size_of::<Query>() as u64, address, ..Query::default() };
        // SAFETY: the kernel writes only within `query`, whose size it is told.
        let failed =
            unsafe { libc::syscall(libc::SYS_ioctl, self.maps.as_raw_fd(), QUERY, &raw mut query) };
        (failed == 0).then(|| Mapping {
            range: query.start..query.end,
            readable: query.flags & 1 != 0,
            writable: query.flags & 2 != 0,
            shared: query.flags & 8 != 0,
            ..Mapping::default()
        })
    }
}

fn fit(range: Range<u64>, write: bool, mut mapping_at: impl FnMut(u64) -> Option<Mapping>) -> Fit {
    let (mut address, mut start) = (range.start, None);
    loop {
        let allows = |mapping: &Mapping| if write { mapping.writable } else { mapping.readable };
        let Some(mapping) = mapping_at(address).filter(allows) else {
            return Fit::BreaksAt(address);
        };
        let first = *start.get_or_insert(mapping.range.start);
        if mapping.range.end >= range.end {
            let shared = mapping.shared && address == range.start;
            return Fit::Whole { known: first..mapping.range.end, shared };
        }
        address = mapping.range.end;
    }
}

pub(super) fn whole_pages(range: Range<u64>) -> Range<u64> {
    let mask = rustix::param::page_size() as u64 - 1;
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
                Fit::Whole { known: start..second, shared: true }
            );
            assert_eq!(
                space.examine(start..third, false),
                Fit::Whole { known: start..third, shared: false }
            );
            assert_eq!(space.examine(start..second + 1, true), Fit::BreaksAt(second));
            assert_eq!(space.examine(start..third + 1, false), Fit::BreaksAt(third));
            assert_eq!(space.probe(start + 1..second, true), Some(start..second));
            assert_eq!(space.probe(start..second + 1, true), None);
        }
    }
}
