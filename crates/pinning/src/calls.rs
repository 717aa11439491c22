//! The system calls that can take pages away, and what is done round each.

use crate::aside::{Aside, Sharing, pinned_pieces};
use crate::extents::Place;
use crate::kernel::{self, Call};
use crate::pins::{Locked, Pins};
use libc::{c_int, c_long};
use os::memory::whole_pages;
use rustix::io::{Errno, Result};
use std::ops::Range;

/// Linux 5.18 and 6.13 have added these two.
const MADV_DONTNEED_LOCKED: c_int = 24;
const MADV_GUARD_INSTALL: c_int = 102;
const NOTHING: Range<u64> = 0..0;
const EVERYTHING: Range<u64> = 0..u64::MAX;

/// What a call does to the pages in its range, if it succeeds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Discards(Sharing),
    /// The kernel may discard them later, unless they are pinned.
    Frees,
    Protects,
    Opens,
    Remaps,
    /// These two find their range only by looking at the mappings.
    Detaches,
    Truncates,
}

/// Makes the call if it concerns a pin, and gives the kernel's answer.
#[inline]
pub fn intercept(pins: &Pins, call: &Call) -> Option<c_long> {
    let (effect, range) = effect_of(call)?;
    if !pins.may_be_in(&range) && !pins.may_be_in(&remap_target(call)) {
        return None;
    }
    execute(&mut pins.lock(), call, effect, range).unwrap_or_else(|_| {
        pins.note_loophole();
        None
    })
}

#[inline]
fn effect_of(call: &Call) -> Option<(Effect, Range<u64>)> {
    let [start, length, third, fourth, ..] = call.arguments;
    let (discards, range) = (Effect::Discards(Sharing::Preferred), || pages(start, length));
    let (third, fourth) = (third as c_int, fourth as c_int);
    let read_write = libc::PROT_READ | libc::PROT_WRITE;
    Some(match call.number {
        libc::SYS_munmap | libc::SYS_remap_file_pages => (discards, range()),
        libc::SYS_mmap
            if fourth & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED =>
        {
            (discards, range())
        }
        libc::SYS_madvise => match third {
            libc::MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => (discards, range()),
            libc::MADV_REMOVE => (Effect::Discards(Sharing::Ending), range()),
            libc::MADV_FREE => (Effect::Frees, range()),
            _ => return None,
        },
        libc::SYS_mremap => (Effect::Remaps, range()),
        libc::SYS_pkey_mprotect if fourth > 0 => (Effect::Protects, range()),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => (
            if third & read_write == read_write { Effect::Opens } else { Effect::Protects },
            range(),
        ),
        libc::SYS_brk if start != 0 => {
            (discards, whole_pages(0..start).end..whole_pages(0..kernel::program_break()).end)
        }
        libc::SYS_shmat if third & libc::SHM_REMAP != 0 => (
            discards,
            pages(whole_pages(length..length).start, kernel::segment_size(start as c_int)?),
        ),
        libc::SYS_shmdt => (Effect::Detaches, start..EVERYTHING.end),
        libc::SYS_ftruncate => (Effect::Truncates, EVERYTHING),
        _ => return None,
    })
}

/// There are none if the kernel will refuse them.
#[inline]
fn pages(start: u64, length: u64) -> Range<u64> {
    let pages = start.checked_add(length).map(|end| whole_pages(start..end));
    pages.filter(|pages| pages.start == start).unwrap_or(NOTHING)
}

/// What an `mremap` to a fixed address replaces.
#[inline]
fn remap_target(call: &Call) -> Range<u64> {
    let [_, _, length, flags, start, _] = call.arguments;
    let is_fixed = call.number == libc::SYS_mremap && flags as c_int & libc::MREMAP_FIXED != 0;
    if is_fixed { pages(start, length) } else { NOTHING }
}

#[inline(never)]
fn execute(
    pins: &mut Locked<'_>,
    call: &Call,
    effect: Effect,
    range: Range<u64>,
) -> Result<Option<c_long>> {
    let target = remap_target(call);
    if pins.tree.first_in(&range).or(pins.tree.first_in(&target)).is_none() {
        return Ok(None);
    }
    Ok(match effect {
        Effect::Discards(sharing) => Some(discard(pins, call, &range, sharing)?),
        Effect::Frees => Some(0),
        Effect::Protects => Some(protect(pins, call, &range)?),
        Effect::Opens => open(pins, call, &range)?,
        Effect::Remaps => Some(remap(pins, call, range, target)?),
        Effect::Detaches => {
            let segment = attached_at(pins, range.start);
            pins.tree
                .first_in(&segment)
                .map(|_| discard(pins, call, &segment, Sharing::Preferred))
                .transpose()?
        }
        Effect::Truncates => truncate(pins, call).map(|()| None)?,
    })
}

fn discard(
    pins: &mut Locked<'_>,
    call: &Call,
    range: &Range<u64>,
    sharing: Sharing,
) -> Result<c_long> {
    let have_stopped = pins.stop_copies(std::slice::from_ref(range));
    let aside = Aside::take(pins, range, sharing)?;
    if !have_stopped && call.number == libc::SYS_munmap {
        // The interrupted copy will go on at the old addresses, so they must stay ours.
        aside.keep();
        return Ok(0);
    }
    let result = call.make();
    let has_succeeded = match call.number {
        libc::SYS_brk => result as u64 == call.arguments[0],
        // A hole in the range does not stop it.
        libc::SYS_madvise => [None, Some(Errno::NOMEM)].contains(&kernel::error(result)),
        _ => kernel::error(result).is_none(),
    };
    if has_succeeded {
        aside.keep();
    }
    Ok(result)
}

fn remap(
    pins: &mut Locked<'_>,
    call: &Call,
    range: Range<u64>,
    target: Range<u64>,
) -> Result<c_long> {
    let staying =
        range.start..range.end.min(pages(range.start, call.arguments[2]).end.max(range.start));
    pins.stop_copies(&[range.clone(), target.clone()]);
    pins.cut_around(&staying)?;
    let tail = Aside::take(pins, &(staying.end..range.end), Sharing::Preferred)?;
    let replaced = Aside::take(pins, &target, Sharing::Preferred)?;
    let result = call.make();
    if kernel::error(result).is_none() {
        tail.keep();
        replaced.keep();
        if result as u64 != range.start {
            pins.note_move(&staying, result as u64, None);
        }
    }
    Ok(result)
}

/// The pins are ready for the call to succeed, to fail, or to stop half way.
fn protect(pins: &mut Locked<'_>, call: &Call, range: &Range<u64>) -> Result<c_long> {
    pins.stop_copies(std::slice::from_ref(range));
    pins.cut_around(range)?;
    for (pages, _) in pinned_pieces(pins, range.clone()).filter(|(_, mapping)| mapping.shared) {
        Aside::share(pins, &pages);
    }
    let result = call.make();
    for (pages, mapping) in pinned_pieces(pins, range.clone()) {
        if !mapping.shared && pins.forced.works() {
            pins.cut_around(&pages)?;
            set_places(pins, &pages, Place::Program, Place::Protected);
        } else {
            pins.note_loophole();
        }
    }
    Ok(result)
}

fn open(pins: &mut Locked<'_>, call: &Call, range: &Range<u64>) -> Result<Option<c_long>> {
    let mut is_protected = false;
    pins.tree.for_each_in(range, &mut |id| {
        is_protected |= pins.tree.extents[id].place() == Place::Protected
    });
    if !is_protected {
        return Ok(None);
    }
    pins.stop_copies(std::slice::from_ref(range));
    pins.cut_around(range)?;
    let result = call.make();
    if result == 0 {
        set_places(pins, range, Place::Protected, Place::Program);
    }
    Ok(Some(result))
}

fn set_places(pins: &Locked<'_>, range: &Range<u64>, from: Place, to: Place) {
    pins.tree.for_each_in(range, &mut |id| {
        Some(&pins.tree.extents[id])
            .filter(|extent| extent.place() == from)
            .inspect(|extent| extent.set_place(to));
    });
}

/// The part of a System V segment that is attached from `start` on, without a break.
fn attached_at(pins: &Locked<'_>, start: u64) -> Range<u64> {
    let (mut end, mut segment) = (start, None);
    for mapping in pins.space.mappings(start..EVERYTHING.end) {
        let continues = (mapping.range.start, mapping.offset) == (end, end - start);
        if !continues || !mapping.shared || *segment.get_or_insert(mapping.file) != mapping.file {
            break;
        }
        end = mapping.range.end;
    }
    start..end
}

/// Copies the pinned pages that the file is about to lose, if it can lose any.
fn truncate(pins: &mut Locked<'_>, call: &Call) -> Result<()> {
    let [descriptor, size, ..] = call.arguments;
    let Some(file) = kernel::file_that_shrinks(descriptor as c_int, size) else { return Ok(()) };
    let end_of_file = whole_pages(0..size).end;
    let lost = |pins: &Locked<'_>| {
        let mappings = pins.space.mappings(EVERYTHING).filter(|mapping| mapping.file == file);
        let mut tails = mappings.map(|mapping| {
            mapping.range.start.saturating_add(end_of_file.saturating_sub(mapping.offset))
                ..mapping.range.end
        });
        tails.find(|tail| pins.tree.first_in(tail).is_some())
    };
    while let Some(tail) = lost(pins) {
        pins.stop_copies(std::slice::from_ref(&tail));
        Aside::take(pins, &tail, Sharing::Ending)?.keep();
    }
    Ok(())
}
