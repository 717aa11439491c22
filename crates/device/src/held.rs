//! Packets that wait for a program which is behind with its receives.
//!
//! Hardware drops an unreliable message that finds no receive. But a program there is not
//! descheduled in favour of its own adapter, nor sent packets in batches. So here one that has run
//! out only because it is behind gets a moment. The packets wait with their queue pair, where they
//! hold up no other.

use std::collections::VecDeque;
use std::time::Duration;
use transport::{Arrival, Origin, Payload, ReceiveQueue, SourceTag};
use wire::packet::{Extra, Header, Operation};
use wire::{Mtu, grh};

/// A program with this many receives completed and unpolled is behind, not out of buffers.
const BEHIND: u32 = 8;
/// How long it may go without posting one.
const GRACE: Duration = Duration::from_millis(100);
/// A reliable sender's timer is running meanwhile.
const RELIABLE_GRACE: Duration = Duration::from_millis(10);
/// Senders in the fabric pause long before this, but those on the network cannot be asked to.
const MOST_BYTES: usize = 16 << 20;

/// A packet that owns its bytes.
#[derive(Clone, Debug)]
pub struct KeptPacket {
    header: Header,
    payload: Vec<u8>,
    mtu: Option<Mtu>,
    source: SourceTag,
    origin: Origin,
    grh: Option<[u8; grh::LENGTH]>,
}

impl KeptPacket {
    /// The packet must not be a loan.
    pub fn of(arrival: &Arrival<'_>) -> Self {
        let Arrival { mtu, source, origin, .. } = *arrival;
        let (header, payload) = (*arrival.header, arrival.payload.carried().into());
        Self { header, payload, mtu, source, origin, grh: arrival.grh.copied() }
    }

    pub fn arrival(&self) -> Arrival<'_> {
        let Self { ref header, mtu, source, origin, .. } = *self;
        Arrival {
            header,
            payload: Payload::Carried(&self.payload),
            mtu,
            source,
            origin,
            grh: self.grh.as_ref(),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

/// A reliable sender in the fabric needs none of this: it hears at once when a receive is posted.
#[inline(always)]
pub fn may_be_held(arrival: &Arrival<'_>) -> bool {
    let header = arrival.header;
    !header.operation.is_response()
        && (!header.service.is_reliable() || arrival.source.is_network())
}

pub fn lacks_receive(header: &Header, queue: &ReceiveQueue) -> bool {
    let needs_one = if header.operation == Operation::Send {
        header.first
    } else {
        header.extra != Extra::None
    };
    needs_one && queue.posted() == 0
}

pub fn is_behind(queue: &ReceiveQueue) -> bool {
    queue.unpolled() >= BEHIND
}

#[derive(Default)]
pub struct Held {
    packets: VecDeque<KeptPacket>,
    bytes: usize,
    /// Since when none has found a receive, once a tick has dated that.
    since: Option<Duration>,
    /// The program has had its moment. Nothing more waits until it posts a receive.
    has_expired: bool,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn has_expired(&self) -> bool {
        self.has_expired
    }

    pub fn push(&mut self, arrival: &Arrival<'_>) {
        self.bytes += self.packets.push_back_mut(KeptPacket::of(arrival)).size();
        self.has_expired |= self.bytes > MOST_BYTES;
    }

    pub fn front(&self) -> Option<&Header> {
        self.packets.front().map(|packet| &packet.header)
    }

    pub fn pop(&mut self) -> Option<KeptPacket> {
        self.since = None;
        self.packets.pop_front().inspect(|packet| self.bytes -= packet.size())
    }

    /// Lets time pass, and returns when the grace ends. That is `now` if it has just ended.
    pub fn tick(&mut self, now: Duration) -> Option<Duration> {
        let grace = if self.front()?.service.is_reliable() { RELIABLE_GRACE } else { GRACE };
        let end = *self.since.get_or_insert(now) + grace;
        self.has_expired |= now >= end;
        Some(end.max(now))
    }
}
