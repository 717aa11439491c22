//! A queue pair with all that its shard keeps for it, and the shard's table of them.

use crate::agenda::Listing;
use crate::error::{Error, Result};
use crate::events::Cookie;
use crate::held::{self, Held};
use crate::host::Host;
use crate::port::{Ends, PeerAddress};
use crate::resources::Resources;
use crate::sparse::Sparse;
use crate::summary::Published;
use protocol::QpBlock;
use smallvec::SmallVec;
use transport::{Arrival, QueuePair, ReceiveQueue, Receives, Srq};
use wire::Qpn;
use wire::packet::Header;

/// `C` is what its port keeps for it.
pub struct Qp<C> {
    pub core: QueuePair,
    /// Its place in the device's table.
    pub index: u32,
    /// Which of the shard's ports it uses.
    pub port: usize,
    pub connection: C,
    /// A connected queue pair has them from RTR on.
    pub ends: Option<Ends>,
    pub peer: PeerAddress,
    pub published: Published,
    /// One for each handle; only an XRC receiver can have several.
    pub cookies: SmallVec<[Cookie; 1]>,
    pub listing: Listing,
    pub held: Option<Box<Held>>,
    /// Its peer, or a held packet, waits for a receive to be posted.
    pub is_starving: bool,
}

impl<C> Qp<C> {
    /// Takes a packet, keeping in step with a peer that also executes requests by itself.
    #[inline(always)]
    pub fn receive(&mut self, arrival: &Arrival<'_>, resources: &mut impl transport::Device) {
        let is_request = !arrival.header.operation.is_response();
        if is_request {
            self.published.follow_cursor(&mut self.core);
        }
        let expected = self.core.expected_psn();
        self.core.receive(arrival, resources);
        if is_request && self.core.expected_psn() != expected {
            self.published.set_expected(self.core.expected_psn());
        }
    }

    pub fn shared_queue(&self) -> Option<Srq> {
        match self.core.config().receives {
            Receives::Shared(srq, _) => Some(srq),
            _ => None,
        }
    }

    /// Its own, or the shared one.
    pub fn receives<'a>(&'a self, resources: &'a Resources<impl Host>) -> &'a ReceiveQueue {
        let shared = self.shared_queue().and_then(|srq| resources.srqs.get(srq.0));
        shared.map_or(self.core.receive_queue(), |queue| &queue.receives)
    }

    fn lacks_receive(&self, header: &Header, resources: &Resources<impl Host>) -> bool {
        self.core.state().receives() && held::lacks_receive(header, self.receives(resources))
    }

    /// Keeps a packet that is to wait for a receive, or behind others that do. Returns whether it did.
    #[inline(never)]
    pub fn hold(&mut self, arrival: &Arrival<'_>, resources: &Resources<impl Host>) -> bool {
        let waits = match &self.held {
            Some(held) => !held.is_empty(),
            None => {
                self.lacks_receive(arrival.header, resources)
                    && held::is_behind(self.receives(resources))
            }
        };
        if waits {
            self.held.get_or_insert_default().push(arrival);
        }
        waits
    }

    /// Takes the held packets that need wait no longer. Returns false if it stopped to let earlier
    /// reads see memory as it was.
    pub fn release_held(&mut self, resources: &mut Resources<impl Host>) -> bool {
        let Some(mut held) = self.held.take() else { return true };
        let (mut is_first, mut finished) = (true, true);
        while let Some(header) = held.front()
            && (held.has_expired() || !self.lacks_receive(header, resources))
        {
            finished = std::mem::take(&mut is_first) || !self.core.should_reply_before(header);
            let Some(packet) = finished.then(|| held.pop()).flatten() else { break };
            self.receive(&packet.arrival(), resources);
        }
        let is_still_empty = self.core.state().receives() && self.receives(resources).posted() == 0;
        self.held = (!held.is_empty() || held.has_expired() && is_still_empty).then_some(held);
        finished
    }
}

pub struct QpTable<C> {
    qps: Sparse<Qp<C>>,
    /// For each block of numbers: how many the device took before it, or far too many.
    ordinals: Vec<u8>,
    /// Where the device's first block starts. Most programs need no other.
    first: u32,
}

impl<C> Default for QpTable<C> {
    fn default() -> Self {
        Self { qps: Sparse::default(), ordinals: Vec::new(), first: 1 << 24 }
    }
}

impl<C> QpTable<C> {
    pub fn insert(&mut self, qp: Box<Qp<C>>) {
        self.ordinals.resize(QpBlock::COUNT, u8::MAX);
        self.ordinals[usize::from(QpBlock::of(qp.core.number()).0)] =
            (qp.index / QpBlock::SIZE) as u8;
        if qp.index < QpBlock::SIZE {
            self.first = qp.core.number().get() - qp.index;
        }
        self.qps.insert(qp.index, qp);
    }

    pub fn remove(&mut self, qpn: Qpn) -> Option<Box<Qp<C>>> {
        self.qps.remove(self.index(qpn)?)
    }

    #[inline(always)]
    pub fn get(&mut self, qpn: Qpn) -> Option<&mut Qp<C>> {
        self.qps.get_mut(self.index(qpn)?)
    }

    /// For a verb, which must refuse a handle that names nothing.
    #[inline(always)]
    pub fn named(&mut self, qpn: Qpn) -> Result<&mut Qp<C>> {
        self.get(qpn).ok_or_else(Error::no_such("queue pair"))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Qp<C>> {
        self.qps.iter().map(|(_, qp)| qp)
    }

    /// The numbers of those that match.
    pub fn find(&self, matches: impl Fn(&QueuePair) -> bool) -> Vec<Qpn> {
        self.iter().map(|qp| &qp.core).filter(|qp| matches(qp)).map(QueuePair::number).collect()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Box<Qp<C>>> + use<C> {
        self.qps.drain().map(|(_, qp)| qp)
    }

    #[inline(always)]
    fn index(&self, qpn: Qpn) -> Option<u32> {
        let offset = qpn.get().wrapping_sub(self.first);
        if offset < QpBlock::SIZE {
            return Some(offset);
        }
        let ordinal = *self.ordinals.get(usize::from(QpBlock::of(qpn).0))?;
        Some(QpBlock::index(qpn, ordinal.into()))
    }
}
