//! Copies to and from the program's memory, wherever its pages are by now.
#![allow(unsafe_code)]

use crate::bytes::{copy, copy_in_order, pointer};
use crate::extents::Place;
use crate::gate::Gate;
use crate::pins::Pins;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use wire::{Pin, Span};

/// The right to touch the memory that the program names in its verbs. Its copies are for one thread
/// at a time.
#[derive(Clone, Copy)]
pub struct ProgramMemory(&'static Way);

struct Way {
    gate: Gate,
    pins: &'static Pins,
}

/// The proof that no page moves.
pub struct InPlace<'a>(&'a Gate);

impl ProgramMemory {
    /// # Safety
    /// Every span that reaches this value's methods must be no part of a live Rust reference. It must
    /// lie within its pin, or else be mapped: the program has handed it to a verb, or it is a peer's.
    pub unsafe fn entrusted(pins: &'static Pins) -> Self {
        let way = Box::leak(Box::new(Way { gate: Gate::default(), pins }));
        pins.add_gate(&way.gate);
        Self(way)
    }

    /// The same right, for another thread.
    pub fn another(self) -> Self {
        // SAFETY: that of `self`.
        unsafe { Self::entrusted(self.0.pins) }
    }

    #[inline(always)]
    pub fn pins(self) -> &'static Pins {
        self.0.pins
    }

    /// Runs `copy`, unless the pin's pages must be looked for. Returns whether it has done its work.
    #[inline(always)]
    fn go_straight(self, pin: Pin, copy: impl FnOnce()) -> bool {
        let is_pinned = pin != Pin::NONE;
        if is_pinned && !self.0.gate.enter(pin) && !self.is_in_place(pin) {
            return false;
        }
        copy();
        !is_pinned || self.0.gate.leave()
    }

    #[inline(never)]
    fn is_in_place(self, pin: Pin) -> bool {
        self.0.gate.await_detour();
        !self.0.pins.is_displaced(pin)
    }

    /// Fills `bytes` from `spans`, which are as long in all.
    #[inline(always)]
    pub fn gather(self, spans: &[Span], mut bytes: &mut [u8]) {
        for &span in spans {
            let (part, rest) = bytes.split_at_mut(span.length as usize);
            if span.address == 0 {
                part.fill(0);
            } else if !self.go_straight(
                span.pin,
                // SAFETY: see `entrusted`; `part` is as long as the span.
                #[inline(always)]
                || unsafe { copy(pointer(span.address), part.as_mut_ptr(), part.len()) },
            ) {
                self.read_displaced(span, part);
            }
            bytes = rest;
        }
    }

    /// Spreads `bytes` over `spans`, which are as long in all. The last byte lands last.
    #[inline(always)]
    pub fn scatter(self, mut bytes: &[u8], spans: &[Span]) {
        for &span in spans {
            let (part, rest) = bytes.split_at(span.length as usize);
            if span.address != 0
                && !self.go_straight(
                    span.pin,
                    // SAFETY: see `entrusted`; `part` is as long as the span.
                    #[inline(always)]
                    || unsafe { copy_in_order(part.as_ptr(), pointer(span.address), part.len()) },
                )
            {
                self.write_displaced(span, part);
            }
            bytes = rest;
        }
    }

    #[cold]
    fn read_displaced(self, span: Span, bytes: &mut [u8]) {
        while !self.for_each_part(span.pin, addresses(span), |offsets, place, address| {
            let part = &mut bytes[offsets];
            match place {
                Place::Lost => part.fill(0),
                Place::Protected => _ = self.0.pins.forced.read(address, part),
                // SAFETY: the extent's pages are there.
                _ => unsafe { copy(pointer(address), part.as_mut_ptr(), part.len()) },
            }
        }) {}
    }

    #[cold]
    fn write_displaced(self, span: Span, bytes: &[u8]) {
        while !self.for_each_part(span.pin, addresses(span), |offsets, place, address| {
            let part = &bytes[offsets];
            match place {
                Place::Lost => {}
                Place::Protected => self.0.pins.forced.write(address, part),
                // SAFETY: the extent's pages are there.
                _ => unsafe { copy_in_order(part.as_ptr(), pointer(address), part.len()) },
            }
        }) {}
    }

    /// Runs `change` on an aligned word, and gives what that does.
    pub fn with_word(self, span: Span, change: impl Fn(&AtomicU64) -> u64) -> u64 {
        assert!(span.address.is_multiple_of(8) && span.length == 8);
        let mut result = 0;
        self.for_each_part(span.pin, addresses(span), |_, place, address| {
            result = match place {
                Place::Lost => change(&AtomicU64::new(0)),
                Place::Protected => self.0.pins.forced.with_word(address, &change),
                // SAFETY: the page is there, and the word is aligned.
                _ => change(unsafe { AtomicU64::from_ptr(pointer(address).cast()) }),
            }
        });
        result
    }

    /// For memory that is not all accessible at its own address: whether it is where it has gone.
    pub fn is_kept(self, span: Span, is_accessible: impl Fn(Range<u64>) -> bool) -> bool {
        let mut is_kept = true;
        self.for_each_part(span.pin, addresses(span), |offsets, place, address| {
            is_kept &=
                place != Place::Program || is_accessible(address..address + offsets.len() as u64);
        });
        is_kept
    }

    /// Visits the addresses that some of a pin's memory has now. They may change at once.
    pub fn locate(self, pin: Pin, memory: Range<u64>, mut visit: impl FnMut(Range<u64>)) {
        self.for_each_part(pin, memory, |offsets, place, address| {
            if place != Place::Lost {
                visit(address..address + offsets.len() as u64);
            }
        });
    }

    /// Visits each part of a pin's memory in order, with its offsets in `memory` and its address now.
    /// Returns false if that must be done again.
    #[inline]
    fn for_each_part(
        self,
        pin: Pin,
        memory: Range<u64>,
        mut visit: impl FnMut(Range<usize>, Place, u64),
    ) -> bool {
        let Way { gate, pins } = self.0;
        let offset = |address: u64| (address - memory.start) as usize;
        if pin == Pin::NONE || gate.enter(pin) || self.is_in_place(pin) {
            visit(0..offset(memory.end), Place::Program, memory.start);
            return pin == Pin::NONE || gate.leave();
        }
        let mut origin = pins.tree.extents[pin].origin.load(Relaxed);
        for extent in pins.tree.extents.of(pin).map(|id| &pins.tree.extents[id]) {
            let (now, first) = (extent.range(), origin);
            origin += now.end.saturating_sub(now.start);
            let part = first.max(memory.start)..origin.min(memory.end);
            if !part.is_empty() {
                visit(
                    offset(part.start)..offset(part.end),
                    extent.place(),
                    now.start + (part.start - first),
                );
            }
            if origin >= memory.end {
                break;
            }
        }
        gate.leave()
    }

    /// For a copy that goes by the spans' own addresses. Returns false if any of their pins is
    /// displaced, or if `copy` does. That must not allocate.
    #[inline]
    pub fn in_place(self, spans: &[Span], copy: impl FnOnce(&InPlace<'_>) -> bool) -> bool {
        let (gate, proof) = (&self.0.gate, InPlace(&self.0.gate));
        let is_straight =
            gate.enter(Pin::NONE) || spans.iter().all(|span| self.is_in_place(span.pin));
        (is_straight && copy(&proof)) & gate.leave()
    }
}

fn addresses(span: Span) -> Range<u64> {
    span.address..span.address + u64::from(span.length)
}

impl InPlace<'_> {
    /// The last byte lands last.
    #[inline]
    pub fn copy(&self, from: u64, to: u64, length: u32) {
        // SAFETY: see `ProgramMemory::entrusted`.
        unsafe { copy_in_order(pointer(from), pointer(to), length as usize) };
    }
}

/// A panic must not leave the gate occupied.
impl Drop for InPlace<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave();
    }
}
