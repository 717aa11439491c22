//! This process's queue pairs, by number.

use crate::daemon::Daemon;
use crate::direct::hop::Hop;
use crate::direct::summary::Published;
use crate::network::Flow;
use crate::pool::Pool;
use crate::resources::Resources;
use crate::{Cookie, Error, Result};
use protocol::QpBlock;
use rustix::io::Errno;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use transport::{Arrival, Path, QueuePair, limits};
use wire::{Gid, Qpn};

pub struct Qp {
    pub core: QueuePair,
    /// The way to a connected QP's peer, from RTR on.
    pub path: Option<Path>,
    /// Present while that way leads to another host.
    pub flow: Option<Box<Flow>>,
    /// Present while it leads to a process of this fabric, once that has been worked out.
    pub hop: Option<Hop>,
    pub published: Published,
    /// One for each handle; only an XRC receiver can have several.
    pub cookies: SmallVec<[Cookie; 1]>,
    pub groups: Vec<(u8, Gid)>,
    /// Which of the agenda's lists hold it.
    pub touched: bool,
    pub watched: bool,
    pub blocked: bool,
    /// The peer waits to hear that a receive has been posted.
    pub starving: bool,
    /// A receive has been posted since, and the peer has not been told.
    pub owes_ready: bool,
    /// How many frames its link had carried when it last sent one.
    pub sent_upto: u32,
}

impl Qp {
    pub fn new(core: QueuePair, published: Published, cookie: Cookie) -> Self {
        Self {
            core,
            path: None,
            flow: None,
            hop: None,
            published,
            cookies: SmallVec::from_buf([cookie]),
            groups: Vec::new(),
            touched: false,
            watched: false,
            blocked: false,
            starving: false,
            owes_ready: false,
            sent_upto: 0,
        }
    }

    /// Takes a packet, keeping in step with a peer that also executes requests by itself.
    #[inline(always)]
    pub fn receive(&mut self, arrival: &Arrival<'_>, resources: &mut Resources) {
        self.published.catch_up(&mut self.core);
        let expected = self.core.expected_psn();
        self.core.receive(arrival, resources);
        if self.core.expected_psn() != expected {
            self.published.set_expected(self.core.expected_psn());
        }
    }
}

pub struct QueuePairs {
    /// A number without a queue pair is `recent`'s, or that of an XRC shared receive queue.
    pool: Pool<Option<Box<Qp>>>,
    /// The last one that was looked up, and its number. A message needs it several times.
    recent: Option<Box<Qp>>,
    recent_number: Qpn,
    blocks: Vec<QpBlock>,
    /// Each block's place in `blocks`; for those of other processes, far past its end.
    ordinals: [u8; QpBlock::COUNT],
    /// The queue pairs that are attached to each multicast group, by port.
    pub groups: BTreeMap<(u8, Gid), Vec<Qpn>>,
}

impl Default for QueuePairs {
    fn default() -> Self {
        Self {
            pool: Pool::new(limits::QPS),
            recent: None,
            recent_number: Qpn::MULTICAST,
            blocks: Vec::new(),
            ordinals: [u8::MAX; QpBlock::COUNT],
            groups: BTreeMap::new(),
        }
    }
}

/// Where a queue pair stands in its owner's tables, given the ordinal of its block there.
#[inline(always)]
pub fn index_of(qpn: Qpn, ordinal: u32) -> u32 {
    ordinal * QpBlock::SIZE + qpn.get() % QpBlock::SIZE
}

impl QueuePairs {
    /// The next free number and its index. It stays free until [`insert`](Self::insert).
    pub fn vacancy(&mut self, daemon: &Daemon) -> Result<(Qpn, u32)> {
        let full =
            || Error::new(Errno::NOMEM, format!("a process can have at most {} QPs", limits::QPS));
        let index = self.pool.vacancy().ok_or_else(full)?;
        if (index / QpBlock::SIZE) as usize == self.blocks.len() {
            let block = daemon.take_qp_block()?;
            self.ordinals[usize::from(block.0)] = self.blocks.len() as u8;
            self.blocks.push(block);
        }
        Ok((self.number_at(index), index))
    }

    pub fn insert(&mut self, index: u32, qp: Option<Qp>) {
        self.make_recent(Qpn::MULTICAST);
        self.pool.insert(index, qp.map(Box::new));
    }

    pub fn remove(&mut self, qpn: Qpn) -> Option<Box<Qp>> {
        self.make_recent(Qpn::MULTICAST);
        self.pool.remove(self.index(qpn))?
    }

    #[inline(always)]
    pub fn get(&mut self, qpn: Qpn) -> Option<&mut Qp> {
        if qpn != self.recent_number {
            self.make_recent(qpn);
        }
        self.recent.as_deref_mut()
    }

    #[inline(never)]
    fn make_recent(&mut self, qpn: Qpn) {
        if let Some(place) = self.pool.get_mut(self.index(self.recent_number)) {
            std::mem::swap(place, &mut self.recent);
        }
        if let Some(place) = self.pool.get_mut(self.index(qpn)) {
            std::mem::swap(place, &mut self.recent);
        }
        self.recent_number = qpn;
    }

    /// For a verb, which must refuse a handle that names nothing.
    #[inline(always)]
    pub fn named(&mut self, qpn: Qpn) -> Result<&mut Qp> {
        self.get(qpn).ok_or_else(Error::no_such("queue pair"))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Qp> {
        let recent = self.index(self.recent_number);
        self.pool.iter().filter_map(move |(index, qp)| {
            if index == recent { &self.recent } else { qp }.as_deref()
        })
    }

    pub fn numbers(&self) -> Vec<Qpn> {
        self.iter().map(|qp| qp.core.number()).collect()
    }

    #[inline(always)]
    fn index(&self, qpn: Qpn) -> u32 {
        index_of(qpn, self.ordinals[usize::from(QpBlock::of(qpn).0) % QpBlock::COUNT].into())
    }

    fn number_at(&self, index: u32) -> Qpn {
        self.blocks[(index / QpBlock::SIZE) as usize].qpn(index % QpBlock::SIZE)
    }
}
