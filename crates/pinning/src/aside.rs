//! Moves pinned pages out of a range that the program is about to lose.
#![allow(unsafe_code)]

use crate::bytes::pointer;
use crate::extents::Place;
use crate::kernel::{self, unmap_own};
use crate::pins::Locked;
use os::memory::Mapping;
use rustix::io::Result;
use rustix::mm::{Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::mm::{madvise, mmap_anonymous, mprotect, mremap_fixed};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Pages are kept this far below our code, if there is room. In a hole that the program has just
/// made they would be in its way.
const DISTANCES: Range<u64> = 64 << 30..128 << 30;
/// Pages that keep their offset in a block of this size stay on huge pages, and move quickly.
const BLOCK: u64 = 2 << 20;

/// How the pages of a shared mapping are kept. Those of a private one always leave it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// In a second mapping if that can be made, or else as a copy.
    Preferred,
    /// As a copy, because their file is about to lose them.
    Ending,
}

/// Pages that have been moved. Unless it is [kept](Self::keep), they move back when it is dropped.
pub struct Aside<'a> {
    pins: &'a Locked<'a>,
    /// From the first pinned page to the last.
    from: Range<u64>,
    /// The start of a range as long, unless there was no room for one.
    to: Option<u64>,
}

impl<'a> Aside<'a> {
    /// The range stays mapped, so that no other thread can take it. Copies must have stopped.
    pub fn take(pins: &'a Locked<'a>, range: &Range<u64>, sharing: Sharing) -> Result<Self> {
        pins.cut_around(range)?;
        let from = pins.tree.runs(range.clone()).reduce(|first, last| first.start..last.end);
        let from = from.unwrap_or_default();
        let aside = Self { pins, to: reserve(&from).ok(), from };
        for (pages, mapping, to) in aside.pieces() {
            if mapping.shared && sharing == Sharing::Ending
                || remap(&pages, to, mapping.shared).is_err()
            {
                copy(pins, &pages, to, mapping.readable);
            }
        }
        Ok(aside)
    }

    /// For a shared mapping that stays: gives its pins a second one. Returns whether it did.
    pub fn share(pins: &'a Locked<'a>, pages: &Range<u64>) -> bool {
        let to = pins.cut_around(pages).and_then(|()| reserve(pages));
        match to.map(|to| (to, remap(pages, to, true))) {
            Ok((to, Ok(()))) => Self { pins, from: pages.clone(), to: Some(to) }.keep(),
            Ok((to, Err(_))) => unmap_own(to..to + length(pages) as u64),
            Err(_) => {}
        }
        pins.tree.first_in(pages).is_none()
    }

    /// The call has taken the range away.
    pub fn keep(self) {
        let Self { pins, ref from, to } = *std::mem::ManuallyDrop::new(self);
        let Some(to) = to else { return pins.note_move(from, 0, Some(Place::Lost)) };
        let kept = to..to + length(from) as u64;
        pins.note_move(from, to, Some(Place::Aside));
        pins.tree.gaps(kept.clone()).for_each(unmap_own);
        for (pages, _) in pinned_pieces(pins, kept) {
            let (start, length) = (pointer(pages.start).cast(), length(&pages));
            // SAFETY: the mapping is ours. A file may allow only reading, and then so does its region.
            unsafe {
                let _ = mprotect(start, length, MprotectFlags::READ | MprotectFlags::WRITE)
                    .or_else(|_| mprotect(start, length, MprotectFlags::READ));
                let _ = madvise(start, length, Advice::LinuxDontFork);
            }
        }
    }

    /// Each run of pinned pages within one mapping, and its address aside.
    fn pieces(&self) -> impl Iterator<Item = (Range<u64>, Mapping, u64)> {
        let pieces = self
            .to
            .into_iter()
            .flat_map(|to| pinned_pieces(self.pins, self.from.clone()).zip(std::iter::repeat(to)));
        pieces.map(|((pages, mapping), to)| {
            (pages.clone(), mapping, to + (pages.start - self.from.start))
        })
    }
}

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        let Some(start) = self.to else { return };
        let mut rest = start;
        for (pages, _, to) in self.pieces().filter(|(_, mapping, _)| !mapping.shared) {
            let size = length(&pages);
            // SAFETY: the pages go back to where they came from, which is still mapped for them.
            let _ = unsafe {
                mremap_fixed(
                    pointer(to).cast(),
                    size,
                    size,
                    MremapFlags::MAYMOVE,
                    pointer(pages.start).cast(),
                )
            };
            // That has left a hole, which is ours no more.
            unmap_own(std::mem::replace(&mut rest, to + size as u64)..to);
        }
        unmap_own(rest..start + length(&self.from) as u64);
    }
}

/// The runs of pinned pages in `range`, cut where their mappings end.
pub fn pinned_pieces<'a>(
    pins: &'a Locked<'_>,
    range: Range<u64>,
) -> impl Iterator<Item = (Range<u64>, Mapping)> + use<'a> {
    let (tree, space) = (&pins.tree, &pins.space);
    tree.runs(range).flat_map(|run| {
        let clip = move |mapping: Mapping| {
            (mapping.range.start.max(run.start)..mapping.range.end.min(run.end), mapping)
        };
        space.mappings(run.clone()).map(clip)
    })
}

fn length(pages: &Range<u64>) -> usize {
    (pages.end - pages.start) as usize
}

/// Returns the start of an inaccessible mapping as long as `pages`.
fn reserve(pages: &Range<u64>) -> Result<u64> {
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    let size = length(pages) as u64;
    let slack = if size >= BLOCK { BLOCK } else { 0 };
    let offset = TAKEN.fetch_add(size + slack, Relaxed) % (DISTANCES.end - DISTANCES.start);
    let base = ((&raw const TAKEN).addr() as u64)
        .checked_sub(DISTANCES.end)
        .map(|base| base / BLOCK * BLOCK + offset);
    let hint = base.map_or(0, |base| base + pages.start.wrapping_sub(base) % slack.max(1));
    kernel::reserve(hint, size)
}

/// Leaves a private mapping empty, and a shared one as it is. Private pages need Linux 5.7, or 5.13
/// if they come from a file. Valgrind and hugetlbfs allow neither.
fn remap(pages: &Range<u64>, to: u64, is_shared: bool) -> Result<()> {
    let (from, size) = (pointer(pages.start).cast(), length(pages));
    let (old_size, flags) = if is_shared {
        (0, MremapFlags::MAYMOVE)
    } else {
        (size, MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP)
    };
    // SAFETY: `to` has been reserved, and the program is giving up what leaves its mapping.
    unsafe { mremap_fixed(from, old_size, size, flags, pointer(to).cast()).map(drop) }
}

/// Blocks that hold only zeros take no memory.
fn copy(pins: &Locked<'_>, pages: &Range<u64>, to: u64, is_readable: bool) {
    let (rights, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE,
    );
    // SAFETY: `to` has been reserved, and nobody else knows of it yet.
    let Ok(copy) = (unsafe {
        mmap_anonymous(pointer(to).cast(), length(pages), rights, flags)
            .map(|start| std::slice::from_raw_parts_mut(start.cast::<u8>(), length(pages)))
    }) else {
        return;
    };
    for (block, from) in copy.chunks_mut(BLOCK as usize).zip(pages.clone().step_by(BLOCK as usize))
    {
        if pins.forced.open() {
            pins.forced.read(from, block);
        } else if is_readable {
            // SAFETY: the kernel has just said so.
            unsafe { block.as_mut_ptr().copy_from(pointer(from), block.len()) };
        }
        if block.iter().all(|&byte| byte == 0) {
            // SAFETY: it reads the same afterwards.
            let _ =
                unsafe { madvise(block.as_mut_ptr().cast(), block.len(), Advice::LinuxDontNeed) };
        }
    }
}
