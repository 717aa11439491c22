//! What all of a member's ports use.

use crate::accelerations::Accelerations;
use crate::routes::RouteTable;
use device::{Found, KeyTable, Tables};
use os::capture::Capture;
use pinning::ProgramMemory;
use protocol::{Lane, MemberId, NodeId};
use rustix::fd::OwnedFd;
use shm::{Arena, Board, Ledger, Segment};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use wire::{Counter, Key};

pub struct Home {
    pub member: MemberId,
    pub node: NodeId,
    /// Each user takes [`another`](ProgramMemory::another).
    pub memory: ProgramMemory,
    pub arena: Arena,
    pub board: &'static Board,
    pub ledger: Segment<Ledger>,
    pub tables: Tables,
    pub routes: RouteTable,
    pub accelerations: Accelerations,
    /// The fabric's network interface, if it has one, and where packets from there arrive.
    pub network: Option<(u32, Arc<OwnedFd>)>,
    pub capture: Option<Capture>,
    /// Injected faults may be harming packets, here or at a peer.
    pub has_packet_faults: AtomicBool,
    /// Tells the user why something failed, without waiting for anyone.
    pub report: Box<dyn Fn(&str) + Send + Sync>,
}

impl Home {
    #[inline]
    pub fn count(&self, lane: Lane, counter: Counter) {
        self.ledger.counter(lane, counter).add(1);
    }

    /// One of the member's own.
    pub fn region(&self, key: Key) -> Option<Found<'static>> {
        KeyTable::new(self.tables.key_header, self.tables.keys).find(key)
    }

    /// Whether everything must travel as packets of one MTU, for capture or faults.
    #[inline(always)]
    pub fn is_packetwise(&self) -> bool {
        self.capture.is_some() || self.has_packet_faults.load(Relaxed)
    }
}
