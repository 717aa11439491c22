//! Posted receives, of one queue pair or shared by many.

use crate::error::require;
use crate::{Error, Sge};
use smallvec::SmallVec;
use std::collections::VecDeque;

#[derive(Debug)]
pub struct Receive {
    pub(crate) id: u64,
    pub(crate) sges: SmallVec<[Sge; 2]>,
}

#[derive(Debug, Default)]
pub struct ReceiveQueue {
    posted: VecDeque<Receive>,
    /// Receives whose completions have not been polled, the posted ones among them.
    occupied: u32,
    depth: u32,
    max_sge: u32,
}

impl ReceiveQueue {
    pub fn new(depth: u32, max_sge: u32) -> Self {
        Self { depth, max_sge, ..Self::default() }
    }

    #[inline]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<(), Box<Error>> {
        let Self { depth, max_sge, .. } = *self;
        require!(
            self.occupied < depth,
            Full,
            "the receive queue is full: all {depth} entries are posted, or completed but not yet polled"
        );
        let count = sges.len();
        require!(
            count <= max_sge as usize,
            Invalid,
            "the receive has {count} SGEs; the queue takes {max_sge}"
        );
        self.posted.push_back(Receive { id, sges: crate::memory::copy_sges(sges) });
        self.occupied += 1;
        Ok(())
    }

    #[inline]
    pub fn take(&mut self) -> Option<Receive> {
        self.posted.pop_front()
    }

    /// One receive's completion has been polled or discarded.
    #[inline]
    pub fn release(&mut self) {
        self.occupied = self.occupied.saturating_sub(1);
    }

    #[inline]
    pub fn posted(&self) -> u32 {
        self.posted.len() as u32
    }

    /// How many receives have been used but not yet polled.
    pub fn unpolled(&self) -> u32 {
        self.occupied - self.posted()
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    pub fn max_sge(&self) -> u32 {
        self.max_sge
    }

    pub fn resize(&mut self, depth: u32) -> Result<(), Box<Error>> {
        let occupied = self.occupied;
        require!(
            depth >= occupied,
            Invalid,
            "{occupied} receives are outstanding, more than {depth}"
        );
        self.depth = depth;
        Ok(())
    }
}
