//! What a shard's queue pairs use: completion queues, shared receive queues, keys and memory.

use crate::common::Common;
use crate::completion_queue::{Armed, CompletionQueue, Pushed};
use crate::error::{Error, Result};
use crate::events::{Cookie, Event};
use crate::host::{Host, Memory};
use crate::key_table::RecentKeys;
use crate::keys::Usage;
use crate::sparse::Sparse;
use protocol::faults::Fault;
use protocol::xrc;
use protocol::{DeviceDescription, Lane};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use transport::{
    AtomicOperation, Bind, Completion, Cq, Pd, QpEvent, ReceiveQueue, Region, Slot, Span, Srq,
    SrqBinding, Xrcd,
};
use wire::{Counter, Key, Pin, Qpn};

/// [`Memory::note_traffic`] hears of no shorter transfer.
const LONG_TRANSFER: u32 = 128 << 10;

/// Something that happened deep in the work, to be acted on when that is done.
#[derive(Clone, Debug)]
pub enum News {
    Tell(Event),
    Qp(Qpn, QpEvent),
    Overflow(Cq),
    Chore(Chore),
}

/// Work that must not be done under the shard's lock.
#[derive(Clone, Debug)]
pub enum Chore {
    Persist(Lane, Qpn, Vec<Range<u64>>),
    /// Waiting until no other shard can be using a key that has been withdrawn.
    AwaitOtherShards,
    Inject(Fault),
    /// Telling the other copies of a shared receiver.
    Share(xrc::Request),
    /// Following the fabric, and then taking the packets that have waited for that.
    CatchUp,
}

pub struct SharedQueue {
    pub receives: ReceiveQueue,
    pub cookie: Cookie,
    /// Falling below this raises an event and disarms it; 0 is disarmed.
    pub limit: u32,
    /// Queue pairs that wait for a receive here, longest first.
    pub starving: VecDeque<Qpn>,
}

/// A queue, as one that moves between shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Cq(Cq),
    Srq(Srq),
}

pub struct Resources<H: Host> {
    pub common: Arc<Common<H>>,
    /// The lane that the shard began with.
    pub lane: Lane,
    /// As of the last change that the shard has followed.
    pub description: Arc<DeviceDescription>,
    keys: RecentKeys,
    pub memory: H::Memory,
    pub cqs: Sparse<CompletionQueue>,
    pub armed_cqs: u32,
    pub srqs: Sparse<SharedQueue>,
    /// By their numbers.
    pub xrc_queues: FxHashMap<u32, (Xrcd, SrqBinding)>,
    /// The program is not waiting for the work that is being done.
    pub is_unattended: bool,
    pub news: Vec<News>,
}

impl<H: Host> Resources<H> {
    pub fn new(common: Arc<Common<H>>, lane: Lane) -> Self {
        Self {
            lane,
            description: common.description(),
            keys: RecentKeys::new(common.key_table),
            memory: common.host.memory(),
            common,
            cqs: Sparse::default(),
            armed_cqs: 0,
            srqs: Sparse::default(),
            xrc_queues: FxHashMap::default(),
            is_unattended: false,
            news: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn cq(&mut self, cq: Cq) -> Result<&mut CompletionQueue> {
        self.cqs.get_mut(cq.0).ok_or_else(Error::no_such("completion queue"))
    }

    #[inline(always)]
    pub fn srq(&mut self, srq: Srq) -> Result<&mut SharedQueue> {
        self.srqs.get_mut(srq.0).ok_or_else(Error::no_such("shared receive queue"))
    }

    pub fn remove_cq(&mut self, cq: Cq) -> Option<Box<CompletionQueue>> {
        self.cqs.remove(cq.0).inspect(|queue| self.armed_cqs -= u32::from(queue.armed != Armed::No))
    }

    /// Takes a queue over from another shard.
    pub fn adopt(&mut self, other: &mut Self, queue: Queue) {
        match queue {
            Queue::Cq(cq) if let Some(queue) = other.remove_cq(cq) => {
                self.armed_cqs += u32::from(queue.armed != Armed::No);
                self.cqs.insert(cq.0, queue);
            }
            Queue::Srq(srq) if let Some(queue) = other.srqs.remove(srq.0) => {
                self.srqs.insert(srq.0, queue)
            }
            _ => {}
        }
    }

    /// Takes over all that another shard has.
    pub fn absorb(&mut self, other: &mut Self) {
        other.cqs.drain().for_each(|(number, queue)| self.cqs.insert(number, queue));
        other.srqs.drain().for_each(|(number, queue)| self.srqs.insert(number, queue));
        self.armed_cqs += std::mem::take(&mut other.armed_cqs);
        self.xrc_queues.extend(other.xrc_queues.drain());
    }

    /// Takes out of a queue the completions that match, and frees their shared receives.
    pub fn discard_completions(&mut self, cq: Cq, matches: impl Fn(&Completion) -> bool) {
        let Some(queue) = self.cqs.get_mut(cq.0) else { return };
        queue.retain(|completion| {
            let discard = matches(completion);
            if let (true, Slot::SharedReceive(srq)) = (discard, completion.slot)
                && let Some(queue) = self.srqs.get_mut(srq.0)
            {
                queue.receives.release();
            }
            !discard
        });
    }

    pub fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result {
        let queue = self.cq(cq)?;
        let (was, cookie, is_due) = (queue.armed, queue.cookie, queue.arm(solicited_only));
        let is_armed = queue.armed != Armed::No;
        self.armed_cqs = self.armed_cqs + u32::from(is_armed) - u32::from(was != Armed::No);
        self.news.extend(is_due.then_some(News::Tell(Event::Completion(cookie))));
        Ok(())
    }

    /// The program has emptied a queue that it was reminded of. Most programs arm before they poll,
    /// and would wake twice for each entry; perftest would even lose count of its events.
    #[cold]
    pub fn end_reminder(&mut self, cq: Cq) {
        let Some(queue) = self.cqs.get_mut(cq.0) else { return };
        queue.is_reminding = false;
        if !self.common.host.recall(queue.cookie) {
            queue.armed = Armed::No;
            self.armed_cqs -= 1;
        }
    }

    #[inline(never)]
    fn note_long_transfer(&mut self, key: Key, span: Span) {
        let requests = self
            .common
            .key_table
            .find(key)
            .map_or(0, |found| self.memory.note_traffic(&found, span));
        (0..requests).for_each(|_| self.common.host.count(self.lane, Counter::HugePageRequest));
    }

    #[cold]
    fn notify(&mut self, cq: Cq, cookie: Cookie, pushed: Pushed) {
        if pushed == Pushed::Overflow {
            return self.news.push(News::Overflow(cq));
        }
        self.armed_cqs -= 1;
        if pushed == Pushed::Notify {
            self.news.push(News::Tell(Event::Completion(cookie)));
        }
    }
}

impl<H: Host> transport::Device for Resources<H> {
    #[inline(always)]
    fn region(&mut self, key: Key) -> Option<Region> {
        self.keys.region(key)
    }

    #[inline(always)]
    fn is_accessible(&mut self, span: Span, write: bool) -> bool {
        self.memory.is_accessible(span, write)
    }

    #[cold]
    fn has_vanished(&self, span: Span) -> bool {
        self.memory.has_vanished(span)
    }

    #[inline(always)]
    fn is_unattended(&self) -> bool {
        self.is_unattended
    }

    #[inline(always)]
    fn note_traffic(&mut self, key: Key, span: Span) {
        if span.length >= LONG_TRANSFER {
            self.note_long_transfer(key, span);
        }
    }

    fn steer_to(&mut self, cpu: u16) {
        self.memory.steer_to(cpu);
    }

    #[inline(always)]
    fn place(&mut self, bytes: &[u8], spans: &[Span]) {
        self.memory.place(bytes, spans);
    }

    #[inline(always)]
    fn fetch(&mut self, span: Span, bytes: &mut [u8]) {
        self.memory.fetch(span, bytes);
    }

    fn atomic(&mut self, word: Span, operation: AtomicOperation) -> u64 {
        self.memory.atomic(word, operation)
    }

    fn persist(&mut self, qp: Qpn, pin: Pin, memory: Range<u64>) {
        let mut parts = Vec::new();
        self.memory.locate(pin, memory, &mut parts);
        self.news.push(News::Chore(Chore::Persist(self.lane, qp, parts)));
    }

    fn bind(&mut self, bind: &Bind, pd: Pd, qp: Qpn) -> std::result::Result<(), String> {
        if self.common.keys().bind(bind, pd, qp)? == Usage::Anywhere {
            self.news.push(News::Chore(Chore::AwaitOtherShards));
        }
        Ok(())
    }

    fn invalidate(&mut self, key: Key, pd: Pd, qp: Qpn) -> std::result::Result<(), String> {
        self.common.keys().invalidate(key, pd, qp)
    }

    fn find_shared_queue(&self, domain: Xrcd, number: u32) -> Option<SrqBinding> {
        self.xrc_queues
            .get(&number)
            .filter(|(xrcd, _)| *xrcd == domain)
            .map(|(_, binding)| *binding)
    }

    #[inline(always)]
    fn lend_shared_receive(&mut self, srq: Srq, borrower: &mut ReceiveQueue) -> bool {
        let queue = self.srqs.get_mut(srq.0).expect("an SRQ is in the shard of its users");
        let lent = queue.receives.lend(borrower);
        if lent && queue.receives.posted() < queue.limit {
            queue.limit = 0;
            self.news.push(News::Tell(Event::SrqLimit(queue.cookie)));
        }
        lent
    }

    #[inline(always)]
    fn complete(&mut self, cq: Cq, completion: Completion) {
        let queue = self.cqs.get_mut(cq.0).expect("a CQ is in the shard of its users");
        let (pushed, cookie) = (queue.push(completion, || self.common.host.now()), queue.cookie);
        if pushed != Pushed::Quietly {
            self.notify(cq, cookie, pushed);
        }
    }

    #[inline]
    fn unpolled(&self, cq: Cq) -> u32 {
        self.cqs.get(cq.0).map_or(0, |queue| queue.len() as u32)
    }

    fn raise(&mut self, qp: Qpn, event: QpEvent) {
        self.news.push(News::Qp(qp, event));
    }

    #[inline]
    fn count(&mut self, counter: Counter) {
        self.common.host.count(self.lane, counter);
    }
}
