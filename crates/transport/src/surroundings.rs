//! What a queue pair asks of the world around it.

use crate::{
    Access, Bind, Completion, Datagram, Origin, Payload, Pd, QueuePair, ReceiveQueue, Region,
    SourceTag, Span,
};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use wire::packet::{Header, RemoteAddress};
use wire::{Counter, Key, Mtu, Pin, Psn, Qpn, grh};

/// A completion queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cq(pub u32);

/// A shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Srq(pub u32);

/// An XRC domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Xrcd(pub u32);

/// The queue that a request's receive comes from, with its domain and completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqBinding {
    pub srq: Srq,
    pub pd: Pd,
    pub cq: Cq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpEvent {
    Fatal,
    RequestError,
    AccessError,
    Established,
    Drained,
    LastWqeReached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
    Store(u64),
}

/// The adapter's memory, keys and queues.
pub trait Device {
    fn region(&mut self, key: Key) -> Option<Region>;
    /// Whether touching the memory cannot fault.
    fn is_accessible(&mut self, span: Span, write: bool) -> bool;
    /// Whether the program has unmapped all of it.
    fn has_vanished(&self, span: Span) -> bool;
    /// Whether the program is not waiting for this work, and so may have given up its own buffers.
    fn is_unattended(&self) -> bool;
    /// Data moves into or out of this part of a region.
    fn note_traffic(&mut self, key: Key, span: Span);
    /// Data is about to be placed in a region whose DMA handle names this CPU.
    fn steer_to(&mut self, cpu: u16);
    /// Scatters `bytes` over `spans`, which are as long in all. The last byte lands last.
    fn place(&mut self, bytes: &[u8], spans: &[Span]);
    fn fetch(&mut self, span: Span, bytes: &mut [u8]);
    /// Changes an aligned word in one step, and returns what it held.
    fn atomic(&mut self, word: Span, operation: AtomicOperation) -> u64;
    /// Has memory written back to the file that it maps, if any. That is slow, so the queue pair
    /// answers nothing more until it hears [`QueuePair::note_persisted`].
    fn persist(&mut self, qp: Qpn, pin: Pin, memory: Range<u64>);
    fn bind(&mut self, bind: &Bind, pd: Pd, qp: Qpn) -> Result<(), String>;
    fn invalidate(&mut self, key: Key, pd: Pd, qp: Qpn) -> Result<(), String>;

    /// The XRC shared receive queue with this number, if it belongs to the domain.
    fn find_shared_queue(&self, domain: Xrcd, number: u32) -> Option<SrqBinding>;
    /// See [`ReceiveQueue::lend`].
    fn lend_shared_receive(&mut self, srq: Srq, borrower: &mut ReceiveQueue) -> bool;
    fn complete(&mut self, cq: Cq, completion: Completion);
    /// How many completions wait in the queue.
    fn unpolled(&self, cq: Cq) -> u32;
    fn raise(&mut self, qp: Qpn, event: QpEvent);
    fn count(&mut self, counter: Counter);
}

/// A packet on its way out. Its payload may be many MTUs long.
#[derive(Debug)]
pub struct Packet<'a> {
    pub header: &'a Header,
    pub mtu: Mtu,
    pub payload: &'a [Span],
    pub length: u32,
    pub datagram: Option<&'a Datagram>,
    /// The key of the payload's one span, if the carrier has offered to lend it.
    pub lent_under: Option<Key>,
}

/// A packet that has arrived, without its padding.
pub struct Arrival<'a> {
    pub header: &'a Header,
    pub payload: Payload<'a>,
    /// The sender's MTU, if the payload stands for several packets.
    pub mtu: Option<Mtu>,
    pub source: SourceTag,
    /// Only datagrams need this and the GRH.
    pub origin: Origin,
    pub grh: Option<&'a [u8; grh::LENGTH]>,
}

impl<'a> Arrival<'a> {
    /// A packet of a connected queue pair, which has no origin or GRH.
    #[inline(always)]
    pub fn connected(
        header: &'a Header,
        payload: Payload<'a>,
        (source, mtu): (SourceTag, Option<Mtu>),
    ) -> Self {
        Self { header, payload, mtu, source, origin: Origin::default(), grh: None }
    }

    /// Does rare work on a copy, so that the usual case can keep the packet in registers.
    #[inline(always)]
    pub fn aside<T>(&self, work: impl FnOnce(&mut Arrival<'_>) -> T) -> T {
        work(&mut Arrival { header: &{ *self.header }, ..*self })
    }
}

/// A one-sided request that a carrier may execute on the peer's memory by itself.
#[derive(Debug)]
pub struct Shortcut<'a> {
    pub qp: &'a QueuePair,
    pub remote: RemoteAddress,
    pub length: u32,
    /// Remote write, read or atomic: this says which the request is.
    pub needed: Access,
    pub atomic: Option<AtomicOperation>,
    pub local: &'a [Span],
    /// How many of its bytes earlier calls have copied.
    pub copied: u32,
    /// The PSN that the peer must expect, and the one that it is to expect afterwards.
    pub psns: (Psn, Psn),
    /// How many requests the program has posted, at least, without having seen them complete.
    pub unpolled: u32,
}

/// The way from one queue pair to its peers.
pub trait Carrier {
    /// The most payload that one packet may carry, in MTUs.
    fn burst(&mut self, mtu: Mtu) -> u32;

    /// Takes the place of [`burst`](Self::burst) if the carrier would leave these bytes of a
    /// reliable message where they are, for the peer to fetch.
    fn loan_burst(&self, _key: Key, _length: u32, _mtu: Mtu) -> Option<u32> {
        None
    }

    /// The most that one read request may ask for, in MTUs. A longer read is split.
    fn read_burst(&self, _mtu: Mtu) -> u32 {
        u32::MAX
    }

    /// How many more PSNs a reliable QP may put in flight now.
    fn window(&self) -> u32 {
        u32::MAX
    }

    /// A reliable QP has put this many more PSNs in flight.
    fn launched(&mut self, _packets: u32) {}

    /// Takes the packet, unless there is no room for it. A packet that is taken may yet be lost.
    fn send(&mut self, packet: &Packet<'_>) -> bool;

    /// Whether a read gains by waiting for earlier requests, so that it can take a shortcut. `depth`
    /// is how many its queue pair may have in flight.
    fn is_shortcut_worth_a_wait(&self, _remote: RemoteAddress, _length: u32, _depth: u32) -> bool {
        false
    }

    /// Executes the request, unless anything at all speaks against it. Returns how many of its
    /// bytes have been copied by now: a long one takes several calls.
    fn take_shortcut(&mut self, _shortcut: &Shortcut<'_>) -> Option<u32> {
        None
    }
}
