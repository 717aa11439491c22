//! Runs of pinned pages, in memory that comes straight from the kernel and is never given back.
//!
//! So any number that has ever named an extent can be followed, by any thread and with no lock.
#![allow(unsafe_code)]

use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::ops::{Index, Range};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64};
use wire::Pin;

const IN_A_CHUNK: usize = 1 << 14;
const CHUNKS: usize = Pin::COUNT / IN_A_CHUNK;

/// Names an extent. A pin has the name of its first.
pub type Id = Pin;

/// A place for an [`Id`].
#[derive(Default)]
pub struct Link(AtomicU32);

impl Link {
    pub fn get(&self) -> Option<Id> {
        Some(Pin(self.0.load(Relaxed))).filter(|&id| id != Pin::NONE)
    }

    pub fn set(&self, id: Option<Id>) {
        self.0.store(id.unwrap_or(Pin::NONE).0, Relaxed);
    }
}

/// Where an extent's pages are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In a mapping of the program's.
    Program,
    /// In one that the program has protected.
    Protected,
    /// In one of ours.
    Aside,
    /// Nowhere: there was no room to keep them. They read as zeros and swallow writes.
    Lost,
}

#[repr(align(64))]
pub struct Extent {
    start: AtomicU64,
    end: AtomicU64,
    place: AtomicU8,
    pub pin: Link,
    /// The one with the pin's next pages.
    pub next: Link,

    /// In the tree: its two children, and the highest end below and in it.
    pub children: [Link; 2],
    pub reach: AtomicU64,

    /// Only a pin's first extent has the rest. This is where its first page was when it was made.
    pub origin: AtomicU64,
    pub state: AtomicU8,
    notice: AtomicPtr<AtomicU64>,
    /// The next on the [`Stack`] that it lies on.
    below: Link,
}

impl Extent {
    pub fn range(&self) -> Range<u64> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    pub fn set_range(&self, range: Range<u64>) {
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
    }

    pub fn place(&self) -> Place {
        [Place::Program, Place::Protected, Place::Aside, Place::Lost]
            [usize::from(self.place.load(Relaxed))]
    }

    pub fn set_place(&self, place: Place) {
        self.place.store(place as u8, Relaxed);
    }

    /// The word that tells peers that the pin has been displaced.
    pub fn notice(&self) -> Option<&'static AtomicU64> {
        // SAFETY: it is null, or was made from such a reference.
        unsafe { self.notice.load(Acquire).as_ref() }
    }

    pub fn set_notice(&self, notice: Option<&'static AtomicU64>) {
        self.notice
            .store(notice.map_or(null_mut(), |word| std::ptr::from_ref(word).cast_mut()), Release);
    }
}

/// A stack of extents that needs no lock. It holds a count of its changes above its top.
#[derive(Default)]
pub struct Stack(AtomicU64);

impl Stack {
    pub fn push(&self, extents: &Extents, id: Id) {
        self.0.update(AcqRel, Acquire, |word| {
            extents[id].below.0.store(word as u32, Relaxed);
            with_top(word, id.0)
        });
    }

    pub fn pop(&self, extents: &Extents) -> Option<Id> {
        let without_top = |word: u64| {
            let top = Some(Pin(word as u32)).filter(|&top| top != Pin::NONE)?;
            Some(with_top(word, extents[top].below.0.load(Relaxed)))
        };
        self.0.try_update(AcqRel, Acquire, without_top).ok().map(|word| Pin(word as u32))
    }
}

fn with_top(word: u64, top: u32) -> u64 {
    (word >> 32).wrapping_add(1) << 32 | u64::from(top)
}

pub struct Extents {
    chunks: [AtomicPtr<[Extent; IN_A_CHUNK]>; CHUNKS],
    /// The highest number that has been handed out.
    used: AtomicU32,
    free: Stack,
}

impl Default for Extents {
    fn default() -> Self {
        Self {
            chunks: [const { AtomicPtr::new(null_mut()) }; _],
            used: 0.into(),
            free: Stack::default(),
        }
    }
}

impl Extents {
    /// Its fields hold anything.
    pub fn allocate(&self) -> Result<Id> {
        if let Some(id) = self.free.pop(self) {
            return Ok(id);
        }
        let raise = |used| Some(used + 1).filter(|&next| (next as usize) < Pin::COUNT);
        let number = self.used.try_update(Relaxed, Relaxed, raise).map_err(|_| Errno::NOMEM)? + 1;
        let (chunk, size) =
            (&self.chunks[number as usize / IN_A_CHUNK], size_of::<[Extent; IN_A_CHUNK]>());
        if chunk.load(Acquire).is_null() {
            // SAFETY: the kernel picks an unused address, and nobody has seen a chunk that is unmapped.
            unsafe {
                let fresh = mmap_anonymous(
                    null_mut(),
                    size,
                    ProtFlags::READ | ProtFlags::WRITE,
                    MapFlags::PRIVATE,
                )?;
                if chunk.compare_exchange(null_mut(), fresh.cast(), AcqRel, Acquire).is_err() {
                    munmap(fresh, size)?;
                }
            }
        }
        Ok(Pin(number))
    }

    pub fn free(&self, id: Id) {
        self.free.push(self, id);
    }

    /// A pin's extents, in the order of its pages.
    pub fn of(&self, pin: Pin) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(pin), |&id| self[id].next.get())
    }
}

impl Index<Id> for Extents {
    type Output = Extent;

    #[inline]
    fn index(&self, Pin(number): Id) -> &Extent {
        // SAFETY: a chunk stays mapped, and zeros are valid extents.
        let chunk = unsafe { self.chunks[number as usize / IN_A_CHUNK].load(Acquire).as_ref() };
        &chunk.expect("an extent's chunk is mapped before it is named")
            [number as usize % IN_A_CHUNK]
    }
}
