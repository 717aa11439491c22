//! A queue of frames from one process to another, with no lock and no system call.
//!
//! A frame takes one slot, which is one cache line, so a small message crosses in one transfer.
//! Each slot's stamp says which frame it holds, so the consumer needs no shared head to find work.
//!
//! A body that does not fit in its slot goes into a *chunk*. The rings that leave one lane share a
//! [`Pool`] of large chunks, so their memory follows the traffic and not the number of peers. Each
//! ring also has a small chunk of its own, so that receivers which stop cannot hold up the others.
#![allow(unsafe_code)]

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU32, AtomicU64};
use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicU32 as Private;

pub const SLOTS: u32 = 512;
/// Slots that only urgent frames may take, so that acknowledgements pass a full ring.
const RESERVED_SLOTS: u32 = 64;
const LINE: u32 = 64;
/// The producer claims a slot's cache line this many frames before it needs it.
const LOOK_AHEAD: u32 = 8;
/// It claims a chunk's lines this many bytes ahead.
const BODY_LOOK_AHEAD: u32 = 512;
/// A longer body is copied in whole lines, which is quicker if nothing has fetched them.
const SHORT_BODY: u32 = 1024;

/// The room in a slot for a frame's head, and for its body if that fits too.
pub const SLOT_BYTES: usize = 48;
/// The size of a pooled chunk.
pub const LONGEST_BODY: u32 = 1 << 17;
/// The size of a ring's own chunk.
pub const OWN_BYTES: u32 = 1 << 15;
const POOLED_CHUNKS: u32 = 16;
/// With this many, both ends copy at the same time; more would only crowd the caches.
const MOST_FOR_ONE_RING: u32 = 8;
/// A body's position counts through the pool, and from here on through the ring's own chunk.
const OWN_START: u32 = POOLED_CHUNKS * LONGEST_BODY;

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
    /// The position of a body that lies in a chunk, in lines.
    line: u16,
    /// The body's length above the head's.
    lengths: u32,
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
    /// How many frames the consumer has answered, above how many it has released. Both wrap.
    progress: Alone<AtomicU64>,
    /// Not 0 if the producer has found no room, and wants to hear when there is some.
    starved: Alone<AtomicU32>,
    /// How many frames the producer had pushed when it last began to wait for an answer.
    awaited: Alone<AtomicU32>,
    watched: Alone<AtomicU32>,
    slots: [Slot; SLOTS as usize],
    own_chunk: UnsafeCell<[u8; OWN_BYTES as usize]>,
}

/// The memory of a [`Pool`].
#[repr(C)]
pub struct Chunks(UnsafeCell<[u8; OWN_START as usize]>);

// SAFETY: a slot and its body are the producer's until it stores the stamp, then the consumer's
// until it stores `progress`.
unsafe impl Sync for Ring {}
// SAFETY: as above.
unsafe impl Sync for Chunks {}

impl Ring {
    /// Whether the consumer looks at the ring without being told to.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.watched.0.load(Relaxed) != 0
    }

    /// The producer reads this without a fence. So a consumer that stops watching must look once
    /// more, a little later.
    pub fn set_watched(&self, watched: bool) {
        self.watched.0.store(watched.into(), Relaxed);
    }

    /// How many frames the consumer has acted on, with every answer that found room. It wraps.
    pub fn answered(&self) -> u32 {
        (self.progress.0.load(Acquire) >> 32) as u32
    }

    #[inline(always)]
    fn slot(&self, frame: u32) -> &Slot {
        &self.slots[(frame % SLOTS) as usize]
    }

    #[inline(always)]
    fn body(&self, chunks: Option<&Chunks>, position: u32, length: u32) -> Option<*mut [u8]> {
        let (start, offset, size) = match position.checked_sub(OWN_START) {
            Some(offset) => (self.own_chunk.get().cast::<u8>(), offset, OWN_BYTES),
            None => (chunks?.0.get().cast(), position, OWN_START),
        };
        assert!(offset + length <= size, "a frame runs past the end of its chunk");
        Some(std::ptr::slice_from_raw_parts_mut(
            start.wrapping_add(offset as usize),
            length as usize,
        ))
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

/// Which of a lane's chunks are in use. It is private to the producers' process.
#[derive(Default)]
pub struct Pool {
    taken: Private,
    /// How many rings wait for room.
    rivals: Private,
}

impl Pool {
    /// Each ring may then hold only its share of the chunks.
    pub fn set_rivals(&self, rings: usize) {
        self.rivals.store(rings as u32, Relaxed);
    }

    /// The chunk that a ring which holds `held` may take next.
    fn offer(&self, held: u32) -> Option<u32> {
        let share = (POOLED_CHUNKS / self.rivals.load(Relaxed).max(1)).clamp(1, MOST_FOR_ONE_RING);
        Some(self.taken.load(Acquire).trailing_ones())
            .filter(|&chunk| chunk < POOLED_CHUNKS && held < share)
    }

    /// Returns the position of a chunk.
    fn take(&self, held: u32) -> Option<u32> {
        let wins = |chunk: &u32| self.taken.fetch_or(1 << chunk, Acquire) & 1 << chunk == 0;
        self.offer(held).filter(wins).map(|chunk| chunk * LONGEST_BODY)
    }

    fn give_back(&self, position: u32) {
        self.taken.fetch_and(!(1 << (position / LONGEST_BODY)), Release);
    }
}

#[derive(Clone, Copy, Debug)]
struct Chunk {
    position: u32,
    /// It is free once this many frames have been released.
    until: u32,
}

#[derive(Debug, Default)]
pub struct Producer {
    pushed: u32,
    /// What the consumer had released when last looked at.
    released: u32,
    /// The chunks that hold bodies, oldest first.
    chunks: VecDeque<Chunk>,
    /// The part of the newest that is free: its position and its length.
    room: (u32, u32),
    uses_own_chunk: bool,
}

impl Producer {
    /// Adds a frame if there is room. `head` returns how many bytes it wrote.
    ///
    /// # Safety
    /// This must be the ring's only producer, and always be used with the same ring, chunks and
    /// pool. No other pool may hand out those chunks.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        (ring, chunks, pool): (&Ring, &Chunks, &Pool),
        (label, urgent): (Label, bool),
        head: impl FnOnce(&mut [u8; SLOT_BYTES]) -> usize,
        length: u32,
        body: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !self.has_slot(ring, pool, urgent) {
            return false;
        }
        let (slot, next) = (ring.slot(self.pushed), self.pushed.wrapping_add(1));
        // SAFETY: the consumer has released this slot, and does not look until it is stamped.
        let contents = unsafe { &mut *slot.contents.get() };
        let head_length = head(&mut contents.bytes);
        let room = if let Some(rest) =
            contents.bytes.get_mut(head_length..head_length + length as usize)
        {
            rest
        } else {
            if length > self.room.1 && !self.take_chunk(ring, pool, length) {
                return false;
            }
            let ((position, left), lines) = (self.room, length.next_multiple_of(LINE));
            let (Some(bytes), Some(chunk)) =
                (ring.body(Some(chunks), position, length), self.chunks.back_mut())
            else {
                unreachable!("room lies in a chunk")
            };
            (contents.line, chunk.until) = ((position / LINE) as u16, next);
            self.room = (position + lines, left - lines);
            if length <= SHORT_BODY && 2 * lines + BODY_LOOK_AHEAD <= left {
                // These are the lines that a later body of this length would take.
                let ahead = bytes.cast::<u8>().wrapping_add((lines + BODY_LOOK_AHEAD) as usize);
                let offsets = (0..length as usize).step_by(LINE as usize);
                offsets.for_each(|offset| prefetch_for_writing(ahead.wrapping_add(offset)));
            }
            // SAFETY: the chunk is this producer's, and these bytes of it are in no frame.
            unsafe { &mut *bytes }
        };
        body(room);
        (contents.tag, contents.kind, contents.detail) = (label.tag, label.kind, label.detail);
        contents.lengths = length << 8 | head_length as u32;
        self.pushed = next;
        slot.stamp.store(next, Release);
        prefetch_for_writing(ring.slot(next.wrapping_add(LOOK_AHEAD)));
        true
    }

    /// Makes sure that the next frame, with a body this long, will fit.
    pub fn reserve(&mut self, ring: &Ring, pool: &Pool, length: u32) -> bool {
        self.has_slot(ring, pool, false)
            && (length <= self.room.1 || self.take_chunk(ring, pool, length))
    }

    /// Whether any frame will fit whose body is within [`longest_body`](Self::longest_body).
    pub fn has_room(&mut self, ring: &Ring, pool: &Pool) -> bool {
        self.look(ring, pool);
        let has_chunk = pool.offer(self.pooled()).is_some() || self.chunks.is_empty();
        self.has_slot(ring, pool, false) && (has_chunk || starve(ring))
    }

    /// The longest body that needs nobody but this ring's consumer to make room for it.
    #[inline]
    pub fn longest_body(&self, pool: &Pool) -> u32 {
        if self.pooled() > 0 || pool.offer(0).is_some() { LONGEST_BODY } else { OWN_BYTES }
    }

    /// How many of the pool's chunks it holds.
    #[inline]
    pub fn pooled(&self) -> u32 {
        self.chunks.len() as u32 - u32::from(self.uses_own_chunk)
    }

    /// Says that no more frames are about to follow.
    #[inline]
    pub fn await_consumer(&self, ring: &Ring) {
        if ring.awaited.0.load(Relaxed) != self.pushed {
            ring.awaited.0.store(self.pushed, Relaxed);
        }
    }

    #[inline(always)]
    pub fn pushed(&self) -> u32 {
        self.pushed
    }

    #[inline]
    pub fn may_have_backlog(&self) -> bool {
        self.pushed != self.released
    }

    /// Returns how many frames the consumer has released, and frees the chunks that they were in.
    #[inline(never)]
    pub fn look(&mut self, ring: &Ring, pool: &Pool) -> u32 {
        self.released = ring.progress.0.load(Acquire) as u32;
        self.free_chunks(pool);
        self.released
    }

    /// Frees every chunk. The consumer has gone.
    pub fn abandon(&mut self, pool: &Pool) {
        self.released = self.pushed;
        self.free_chunks(pool);
    }

    fn free_chunks(&mut self, pool: &Pool) {
        let is_free = |chunk: &mut Chunk| self.released.wrapping_sub(chunk.until) as i32 >= 0;
        while let Some(Chunk { position, .. }) = self.chunks.pop_front_if(is_free) {
            if position == OWN_START {
                self.uses_own_chunk = false;
            } else {
                pool.give_back(position);
            }
        }
        if self.chunks.is_empty() {
            self.room = (0, 0);
        }
    }

    #[inline(always)]
    fn has_slot(&mut self, ring: &Ring, pool: &Pool, urgent: bool) -> bool {
        let slots = if urgent { SLOTS } else { SLOTS - RESERVED_SLOTS };
        let pushed = self.pushed;
        pushed.wrapping_sub(self.released) < slots
            || pushed.wrapping_sub(self.look(ring, pool)) < slots
            || starve(ring)
    }

    #[inline(never)]
    fn take_chunk(&mut self, ring: &Ring, pool: &Pool, length: u32) -> bool {
        self.look(ring, pool);
        self.room = if length <= OWN_BYTES && !self.uses_own_chunk {
            self.uses_own_chunk = true;
            (OWN_START, OWN_BYTES)
        } else if let Some(position) = pool.take(self.pooled()) {
            (position, LONGEST_BODY)
        } else {
            return starve(ring);
        };
        self.chunks.push_back(Chunk { position: self.room.0, until: self.pushed });
        true
    }
}

/// Asks to hear when there is room, and says that there is none.
fn starve(ring: &Ring) -> bool {
    if ring.starved.0.load(Relaxed) == 0 {
        ring.starved.0.store(1, Relaxed);
    }
    false
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub label: Label,
    pub head: &'a [u8],
    pub body: &'a [u8],
}

#[derive(Debug, Default)]
pub struct Consumer {
    passed: u32,
    answered: u32,
}

impl Consumer {
    /// Whether at least `count` frames wait.
    #[inline(always)]
    pub fn has_frames(&self, ring: &Ring, count: u32) -> bool {
        let stamp = self.passed.wrapping_add(count);
        ring.slot(stamp.wrapping_sub(1)).stamp.load(Acquire) == stamp
    }

    /// Whether the producer waits for frames that have not been passed.
    #[inline(always)]
    pub fn is_awaited(&self, ring: &Ring) -> bool {
        (1..=SLOTS).contains(&ring.awaited.0.load(Relaxed).wrapping_sub(self.passed))
    }

    /// Starts to fetch the next `count` slots, so that their cache misses overlap.
    #[inline(always)]
    pub fn prefetch(&self, ring: &Ring, count: u32) {
        (0..count).for_each(|ahead| prefetch(ring.slot(self.passed.wrapping_add(ahead))));
    }

    /// The oldest frame that has not been passed.
    ///
    /// # Safety
    /// This must be the ring's only consumer, and always be used with the same ring.
    #[inline(always)]
    pub unsafe fn peek<'a>(
        &'a self,
        ring: &'a Ring,
        chunks: Option<&'a Chunks>,
    ) -> Option<Frame<'a>> {
        if !self.has_frames(ring, 1) {
            return None;
        }
        // SAFETY: the slot is stamped, and cannot be released while `self` is borrowed.
        let contents = unsafe { &*ring.slot(self.passed).contents.get() };
        let (head, rest) = contents.bytes.split_at(usize::from(contents.lengths as u8));
        let length = contents.lengths >> 8;
        let body = match rest.get(..length as usize) {
            Some(body) => body,
            // SAFETY: these bytes belong to the stamped slot.
            None => unsafe { &*ring.body(chunks, u32::from(contents.line) * LINE, length)? },
        };
        let label = Label { tag: contents.tag, kind: contents.kind, detail: contents.detail };
        Some(Frame { label, head, body })
    }

    #[inline(always)]
    pub fn pass(&mut self) {
        self.passed = self.passed.wrapping_add(1);
    }

    pub fn passed(&self) -> u32 {
        self.passed
    }

    /// Gives the passed frames' room back, and says whether they have been `answered` too. Returns
    /// whether the producer was waiting for room.
    #[inline(always)]
    pub fn release(&mut self, ring: &Ring, answered: bool) -> bool {
        if answered {
            self.answered = self.passed;
        }
        ring.progress.0.store(u64::from(self.answered) << 32 | u64::from(self.passed), Release);
        ring.starved.0.load(Relaxed) != 0 && ring.starved.0.swap(0, Relaxed) != 0
    }
}
