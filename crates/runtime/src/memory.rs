//! A shard's way to the program's memory, and what must hold before data is placed there.

use crate::huge_pages::HugePagePromoter;
use device::{Found, Memory};
use os::memory::AddressSpace;
use os::thread::{pin_to, unpin};
use pinning::ProgramMemory;
use ports::{Setting, execute_atomic};
use std::cell::Cell;
use std::ops::Range;
use transport::{AtomicOperation, Span};
use wire::Pin;

const REMEMBERED_PROBES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Steering {
    /// The program's threads are never moved.
    Forbidden,
    Free,
    HeldTo(u16),
}

thread_local!(static STEERING: Cell<Steering> = const { Cell::new(Steering::Forbidden) });

/// Lets DMA handles move the calling thread, and frees it from the CPU that one has named.
pub fn steer_freely() {
    if matches!(STEERING.replace(Steering::Free), Steering::HeldTo(_)) {
        unpin();
    }
}

/// Moves the calling thread to a CPU, without holding it there, unless a DMA handle has a say.
pub fn visit(cpu: usize) {
    if STEERING.get() == Steering::Free && cpu != rustix::thread::sched_getcpu() && pin_to(cpu) {
        unpin();
    }
}

pub struct ShardMemory {
    memory: ProgramMemory,
    space: &'static AddressSpace,
    /// What this batch of packets has found mapped, and whether for writing.
    probed: Vec<(Range<u64>, bool)>,
    huge_pages: HugePagePromoter,
}

impl ShardMemory {
    pub fn new(memory: ProgramMemory, space: &'static AddressSpace, huge_pages: Setting) -> Self {
        Self { memory, space, probed: Vec::new(), huge_pages: HugePagePromoter::new(huge_pages) }
    }

    #[inline(never)]
    fn probe(&mut self, span: Span, write: bool) -> bool {
        let end = span.address.saturating_add(span.length.into());
        let covers = |(known, writable): &(Range<u64>, bool)| {
            known.start <= span.address && end <= known.end && *writable == write
        };
        if self.probed.iter().any(covers) {
            return true;
        }
        let Some(known) = self.space.probe(span.address..end, write, span.pin != Pin::NONE) else {
            return span.pin != Pin::NONE
                && self.memory.is_kept(span, |part| self.space.probe(part, write, true).is_some());
        };
        self.probed.truncate(REMEMBERED_PROBES - 1);
        self.probed.insert(0, (known, write));
        true
    }
}

impl Memory for ShardMemory {
    #[inline(always)]
    fn begin_batch(&mut self) {
        self.probed.clear();
    }

    #[inline(always)]
    fn is_accessible(&mut self, span: Span, write: bool) -> bool {
        span.pin != Pin::NONE && !self.memory.pins().may_lose_pages() || self.probe(span, write)
    }

    fn has_vanished(&self, span: Span) -> bool {
        self.space.mappings(span.address..span.address + u64::from(span.length)).next().is_none()
    }

    fn locate(&mut self, pin: Pin, memory: Range<u64>, found: &mut Vec<Range<u64>>) {
        // Nothing may be allocated while pages are held still.
        let (mut parts, before) = (1, found.len());
        while found.len() - before != parts {
            found.truncate(before);
            found.reserve(std::mem::take(&mut parts));
            self.memory.locate(pin, memory.clone(), |part| {
                parts += 1;
                if found.len() < found.capacity() {
                    found.push(part);
                }
            });
        }
    }

    fn note_traffic(&mut self, region: &Found<'_>, span: Span) -> u32 {
        self.huge_pages.note(region, span)
    }

    fn steer_to(&mut self, cpu: u16) {
        // It is a hint: if the CPU has gone, the data is placed anyway.
        if ![Steering::Forbidden, Steering::HeldTo(cpu)].contains(&STEERING.get())
            && pin_to(cpu.into())
        {
            STEERING.set(Steering::HeldTo(cpu));
        }
    }

    #[inline(always)]
    fn place(&mut self, bytes: &[u8], spans: &[Span]) {
        self.memory.scatter(bytes, spans);
    }

    #[inline(always)]
    fn fetch(&mut self, span: Span, bytes: &mut [u8]) {
        self.memory.gather(&[span], bytes);
    }

    fn atomic(&mut self, word: Span, operation: AtomicOperation) -> u64 {
        execute_atomic(self.memory, word, operation)
    }
}
