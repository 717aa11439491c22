//! A queue of frames from one process to another, with no lock and no system call.
//!
//! A frame takes one slot, which is one cache line, so a small message crosses in one transfer.
//! A body that does not fit there goes to the bulk area. Each slot's stamp says which frame it
//! holds, so the consumer needs no shared head to find work.
#![allow(unsafe_code)]

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::cell::UnsafeCell;

const SLOTS: u32 = 512;
/// Slots that only urgent frames may take, so that acknowledgements pass a full ring.
const RESERVED_SLOTS: u32 = 64;
const BULK_BYTES: u32 = 1 << 20;
/// Light traffic stays within about this much of the bulk area, and leaves the rest untouched.
const WARM_BYTES: u32 = 1 << 15;
const LINE: u32 = 64;
/// The producer claims a slot's cache line this many frames before it needs it.
const LOOK_AHEAD: u32 = 8;
/// It claims the bulk area's lines this many bytes ahead.
const BULK_LOOK_AHEAD: u32 = 512;
/// A longer body is copied in whole lines, which is quicker if nothing has fetched them.
const SHORT_BODY: u32 = 1024;

/// The room in a slot for a frame's head, and for its body if that fits too.
pub const SLOT_BYTES: usize = 48;
/// The longest body. Several fit at once, so both ends copy at the same time.
pub const LONGEST_BODY: u32 = 1 << 17;

/// What the ring's user says about a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub tag: u32,
    pub kind: u8,
    pub detail: u8,
}

#[repr(C)]
struct Contents {
    tag: u32,
    kind: u8,
    detail: u8,
    head_length: u8,
    /// The body starts the bulk area's next lap.
    wraps: u8,
    body_length: u32,
    bytes: [u8; SLOT_BYTES],
}

#[repr(C, align(64))]
struct Slot {
    /// One more than the number of the frame that the slot holds.
    stamp: AtomicU32,
    contents: UnsafeCell<Contents>,
}

#[repr(C, align(128))]
struct Alone<T>(T);

#[repr(C)]
pub struct Ring {
    consumed: Alone<AtomicU64>,
    /// The producer has found no room, and wants to hear when there is some.
    starved: Alone<AtomicBool>,
    /// How many frames the producer had pushed when it last began to wait for an answer.
    awaited: Alone<AtomicU32>,
    slots: [Slot; SLOTS as usize],
    bulk: UnsafeCell<[u8; BULK_BYTES as usize]>,
}

// SAFETY: a slot and its part of the bulk area are the producer's until it stores the stamp, then
// the consumer's until it stores `consumed`.
unsafe impl Sync for Ring {}

/// How many frames and bulk bytes have passed a point. Both counts wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Position {
    frames: u32,
    bytes: u32,
}

impl Ring {
    #[inline(always)]
    fn slot(&self, frame: u32) -> &Slot {
        &self.slots[(frame % SLOTS) as usize]
    }

    #[inline(always)]
    fn bulk(&self, position: u32, length: usize) -> *mut [u8] {
        let offset = (position % BULK_BYTES) as usize;
        assert!(offset + length <= BULK_BYTES as usize, "a frame runs past the end of its ring");
        std::ptr::slice_from_raw_parts_mut(
            self.bulk.get().cast::<u8>().wrapping_add(offset),
            length,
        )
    }
}

#[inline(always)]
fn prefetch_for_writing<T>(line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect but on speed.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line.addr(), options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

#[inline(always)]
fn prefetch(slot: &Slot) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect but on speed.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) slot, options(nostack, readonly, preserves_flags));
    }
    let _ = slot;
}

const fn next_lap(bytes: u32) -> u32 {
    bytes.wrapping_add(BULK_BYTES - 1) & !(BULK_BYTES - 1)
}

#[derive(Debug, Default)]
pub struct Producer {
    head: Position,
    /// What the consumer had released when last looked at.
    tail: Position,
}

impl Producer {
    /// Adds a frame if there is room. `head` returns how many bytes it wrote.
    ///
    /// # Safety
    /// This must be the ring's only producer, and always be used with the same ring.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        ring: &Ring,
        (label, urgent): (Label, bool),
        head: impl FnOnce(&mut [u8; SLOT_BYTES]) -> usize,
        (body_length, body): (u32, impl FnOnce(&mut [u8])),
    ) -> bool {
        let slots = if urgent { SLOTS } else { SLOTS - RESERVED_SLOTS };
        if !self.has_room(ring, |head, tail| head.frames.wrapping_sub(tail.frames) < slots) {
            return false;
        }
        let slot = ring.slot(self.head.frames);

        // SAFETY: the consumer has released this slot, and does not look until it is stamped.
        let contents = unsafe { &mut *slot.contents.get() };
        let head_length = head(&mut contents.bytes);
        let mut wraps = false;
        if let Some(rest) = contents.bytes.get_mut(head_length..head_length + body_length as usize)
        {
            body(rest);
        } else {
            let Some(start) = self.claim_bulk(ring, body_length) else { return false };
            // SAFETY: `claim_bulk` found these bytes released.
            body(unsafe { &mut *ring.bulk(start, body_length as usize) });
            wraps = start != self.head.bytes;
            self.head.bytes = start.wrapping_add(body_length.next_multiple_of(LINE));
            if body_length <= SHORT_BODY {
                self.prefetch_bulk(ring, body_length);
            }
        }
        (contents.tag, contents.kind, contents.detail) = (label.tag, label.kind, label.detail);
        (contents.head_length, contents.wraps) = (head_length as u8, wraps.into());
        contents.body_length = body_length;
        self.head.frames = self.head.frames.wrapping_add(1);
        slot.stamp.store(self.head.frames, Release);
        prefetch_for_writing(ring.slot(self.head.frames.wrapping_add(LOOK_AHEAD)));
        true
    }

    /// Whether a frame that is not urgent, with a body this long, is sure to fit.
    pub fn can_take(&mut self, ring: &Ring, body_length: u32) -> bool {
        self.has_room(ring, |head, tail| {
            head.frames.wrapping_sub(tail.frames) < SLOTS - RESERVED_SLOTS
                && head.bytes.wrapping_sub(tail.bytes) + 2 * (body_length + LINE) <= BULK_BYTES
        })
    }

    /// Says that no more frames are about to follow.
    #[inline]
    pub fn await_consumer(&self, ring: &Ring) {
        if ring.awaited.0.load(Relaxed) != self.head.frames {
            ring.awaited.0.store(self.head.frames, Relaxed);
        }
    }

    /// How many frames have been pushed. It wraps.
    #[inline]
    pub fn pushed(&self) -> u32 {
        self.head.frames
    }

    /// Whether any frame was unconsumed when last looked at.
    #[inline]
    pub fn may_have_backlog(&self) -> bool {
        self.head.frames != self.tail.frames
    }

    /// Looks how many frames the consumer has released. It wraps.
    pub fn consumed(&mut self, ring: &Ring) -> u32 {
        let word = ring.consumed.0.load(Acquire);
        let frames = word as u32;
        // An unchanged position may lie before a lap that `claim_bulk` has skipped.
        if frames != self.tail.frames {
            let bytes = (word >> 32) as u32;
            let ahead = bytes.wrapping_sub(self.tail.bytes) as i32 > 0;
            self.tail = Position { frames, bytes: if ahead { bytes } else { self.tail.bytes } };
        }
        frames
    }

    #[inline(always)]
    fn has_room(&mut self, ring: &Ring, fits: impl Fn(Position, Position) -> bool) -> bool {
        if fits(self.head, self.tail) {
            return true;
        }
        self.consumed(ring);
        let room = fits(self.head, self.tail);
        if !room && !ring.starved.0.load(Relaxed) {
            ring.starved.0.store(true, Relaxed);
        }
        room
    }

    /// Claims the lines that a later body of this length would take, if they are free.
    #[inline(always)]
    fn prefetch_bulk(&self, ring: &Ring, length: u32) {
        let start = self.head.bytes.wrapping_add(BULK_LOOK_AHEAD);
        if start.wrapping_add(length).wrapping_sub(self.tail.bytes) <= BULK_BYTES {
            for offset in (0..length).step_by(LINE as usize) {
                prefetch_for_writing(ring.bulk(start.wrapping_add(offset), 0).cast::<u8>());
            }
        }
    }

    /// Finds where a body goes in the bulk area, if there is room.
    #[inline(never)]
    fn claim_bulk(&mut self, ring: &Ring, length: u32) -> Option<u32> {
        let offset = self.head.bytes % BULK_BYTES;
        let leaves_warm_part = offset != 0 && offset / WARM_BYTES != (offset + length) / WARM_BYTES;
        if leaves_warm_part && self.consumed(ring) == self.head.frames {
            self.tail.bytes = next_lap(self.head.bytes);
            return Some(self.tail.bytes);
        }
        let start =
            if offset + length > BULK_BYTES { next_lap(self.head.bytes) } else { self.head.bytes };
        let end = start.wrapping_add(length);
        self.has_room(ring, |_, tail| end.wrapping_sub(tail.bytes) <= BULK_BYTES).then_some(start)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub label: Label,
    pub head: &'a [u8],
    pub body: &'a [u8],
    after: Position,
}

/// Proof that a frame has been read, for [`Consumer::pass`].
#[derive(Clone, Copy, Debug)]
pub struct Read(Position);

impl Frame<'_> {
    #[inline(always)]
    pub fn finish(self) -> Read {
        Read(self.after)
    }
}

#[derive(Debug, Default)]
pub struct Consumer {
    position: Position,
}

impl Consumer {
    /// Whether at least `count` frames wait.
    #[inline(always)]
    pub fn has_frames(&self, ring: &Ring, count: u32) -> bool {
        let stamp = self.position.frames.wrapping_add(count);
        ring.slot(stamp.wrapping_sub(1)).stamp.load(Acquire) == stamp
    }

    /// Whether the producer waits for frames that have not been passed.
    #[inline(always)]
    pub fn is_awaited(&self, ring: &Ring) -> bool {
        (1..=SLOTS).contains(&ring.awaited.0.load(Relaxed).wrapping_sub(self.position.frames))
    }

    /// Starts to fetch the next `count` slots, so that their cache misses overlap.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring, count: u32) {
        (0..count).for_each(|ahead| prefetch(ring.slot(self.position.frames.wrapping_add(ahead))));
    }

    /// The oldest frame that has not been passed.
    ///
    /// # Safety
    /// This must be the ring's only consumer, and always be used with the same ring.
    #[inline(always)]
    pub unsafe fn peek<'a>(&'a self, ring: &'a Ring) -> Option<Frame<'a>> {
        if !self.has_frames(ring, 1) {
            return None;
        }
        // SAFETY: the slot is stamped, and cannot be released while `self` is borrowed.
        let contents = unsafe { &*ring.slot(self.position.frames).contents.get() };
        let (head, rest) = contents.bytes.split_at(contents.head_length.into());
        let mut after = Position { frames: self.position.frames.wrapping_add(1), ..self.position };
        let length = contents.body_length;
        let body = if let Some(body) = rest.get(..length as usize) {
            body
        } else {
            let start = if contents.wraps != 0 { next_lap(after.bytes) } else { after.bytes };
            after.bytes = start.wrapping_add(length.next_multiple_of(LINE));
            // SAFETY: these bytes belong to the stamped slot.
            unsafe { &*ring.bulk(start, length as usize) }
        };
        let label = Label { tag: contents.tag, kind: contents.kind, detail: contents.detail };
        Some(Frame { label, head, body, after })
    }

    #[inline(always)]
    pub fn pass(&mut self, frame: Read) {
        self.position = frame.0;
    }

    /// Gives the passed frames' room back. Returns whether the producer was waiting for some.
    #[inline(always)]
    pub fn release(&mut self, ring: &Ring) -> bool {
        let Position { frames, bytes } = self.position;
        ring.consumed.0.store(u64::from(bytes) << 32 | u64::from(frames), Release);
        ring.starved.0.load(Relaxed) && ring.starved.0.swap(false, Relaxed)
    }
}
