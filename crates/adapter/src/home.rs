//! What never changes about a member, and so needs no lock.

use os::capture::Capture;
use os::doorbell::Doorbell;
use os::memory::ProgramMemory;
use protocol::{MemberId, NodeId};
use rustix::fd::OwnedFd;
use shm::{Board, FabricPage, Ledger, Segment};
use std::sync::Arc;
use wire::Counter;

pub struct Home {
    pub member: MemberId,
    pub node: NodeId,
    pub memory: ProgramMemory,
    pub fabric: Segment<FabricPage>,
    pub board: Segment<Board>,
    pub ledger: Segment<Ledger>,
    pub doorbell: Doorbell,
    /// The fabric's network interface, if it has one, and where packets from there arrive.
    pub network: Option<(u32, Arc<OwnedFd>)>,
    pub capture: Option<Capture>,
}

impl Home {
    #[inline]
    pub fn count(&self, counter: Counter) {
        self.ledger.counter(counter).add(1);
    }
}
