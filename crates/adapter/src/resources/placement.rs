//! What must hold before data is placed: the memory is still there, and the CPU is the right one.

use crate::{Error, Result};
use os::memory::AddressSpace;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use smallvec::SmallVec;
use std::ops::Range;
use transport::Span;

const REMEMBERED_PROBES: usize = 4;

pub struct Placement {
    pub space: AddressSpace,
    /// What this batch of packets has found mapped, and whether for writing.
    probed: SmallVec<[(Range<u64>, bool); REMEMBERED_PROBES]>,
    /// The engine thread holds the lock. The program's threads are never moved.
    pub on_engine: bool,
    /// The work is a by-product of a verb that is about something else.
    pub catching_up: bool,
    /// The CPU that the engine thread is held to, and those that it had before.
    steered: Option<(u16, CpuSet)>,
    /// How many regions name a CPU.
    pub hinted_regions: u32,
}

impl Placement {
    pub fn new() -> Result<Self> {
        let space = AddressSpace::open().map_err(Error::from_system("read /proc/self/maps"))?;
        Ok(Self {
            space,
            probed: SmallVec::new(),
            on_engine: false,
            catching_up: false,
            steered: None,
            hinted_regions: 0,
        })
    }

    #[inline]
    pub fn is_accessible(&mut self, span: Span, write: bool) -> bool {
        let end = span.address.saturating_add(span.length.into());
        let covers = |(known, writable): &(Range<u64>, bool)| {
            known.start <= span.address && end <= known.end && *writable == write
        };
        if self.probed.iter().any(covers) {
            return true;
        }
        let Some(known) = self.space.probe(span.address..end, write) else { return false };
        self.probed.truncate(REMEMBERED_PROBES - 1);
        self.probed.insert(0, (known, write));
        true
    }

    /// The program may unmap memory between batches.
    #[inline(always)]
    pub fn forget_probes(&mut self) {
        if !self.probed.is_empty() {
            self.probed.clear();
        }
    }

    pub fn steer_to(&mut self, cpu: u16) {
        if !self.on_engine || self.steered.is_some_and(|(current, _)| current == cpu) {
            return;
        }
        let before = self.steered.map_or_else(|| sched_getaffinity(None), |(_, before)| Ok(before));
        let mut only = CpuSet::new();
        only.set(cpu.into());
        // It is a hint: if the CPU has gone, the data is placed anyway.
        if let (Ok(before), Ok(())) = (before, sched_setaffinity(None, &only)) {
            self.steered = Some((cpu, before));
        }
    }

    /// On the engine thread: frees it once no region asks for a CPU.
    pub fn unsteer(&mut self) {
        if let Some((_, before)) = self.steered.take_if(|_| self.hinted_regions == 0) {
            let _ = sched_setaffinity(None, &before);
        }
    }
}
