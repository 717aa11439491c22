//! Posted receives, of one queue pair or shared by many.

use crate::error::require;
use crate::memory::SgeList;
use crate::{Error, Sge, Slots};

#[derive(Debug, Default)]
pub(crate) struct Receive {
    pub id: u64,
    pub sges: SgeList,
}

#[derive(Debug, Default)]
pub struct ReceiveQueue {
    /// A receive stays here until its message is complete.
    pub(crate) posted: Slots<Receive>,
    /// Receives whose completions have not been polled, the posted ones among them.
    occupied: u32,
    depth: u32,
    max_sge: u32,
}

impl ReceiveQueue {
    pub fn new(depth: u32, max_sge: u32) -> Self {
        Self { depth, max_sge, ..Self::default() }
    }

    #[inline(always)]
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
        self.occupied += 1;
        let receive = self.posted.push();
        receive.id = id;
        receive.sges.set(sges);
        Ok(())
    }

    /// Moves a shared queue's oldest receive to the queue pair that is to fill it, if there is one.
    #[inline(always)]
    pub fn lend(&mut self, borrower: &mut Self) -> bool {
        if self.posted.is_empty() {
            return false;
        }
        let (from, to) = (&mut self.posted[0], borrower.posted.push());
        to.id = from.id;
        to.sges.take_from(&mut from.sges);
        self.posted.pop();
        true
    }

    /// One receive's completion has been polled or discarded.
    #[inline(always)]
    pub fn release(&mut self) {
        self.occupied -= 1;
    }

    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.posted.len() as u32
    }

    /// How many receives have been used but not yet polled.
    pub fn unpolled(&self) -> u32 {
        self.occupied.saturating_sub(self.posted())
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
