//! What queue pairs use: domains, keys, completion queues, shared receive queues and memory.

pub mod completion_queue;
mod heat;
pub mod keys;
pub mod placement;
pub mod shared_queue;

use crate::home::Home;
use crate::verbs::queues::FileIdentity;
use crate::{Cookie, Error, Event, Result};
use completion_queue::{Armed, CompletionQueue, Pushed};
use heat::Heat;
use keys::Keys;
use os::memory::SharedBuffers;
use placement::Placement;
use protocol::status::DmaHandleStatus;
use rustc_hash::FxHashMap;
use shared_queue::SharedQueue;
use slab::Slab;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use transport::{
    AtomicOperation, Bind, Completion, Cq, Device, Pd, QpEvent, ReceiveQueue, Region, Slot, Span,
    Srq, SrqBinding, Xrcd,
};
use wire::{Counter, Key, Qpn};

/// Something that happened deep in the work, to be acted on when that is done.
#[derive(Clone, Copy, Debug)]
pub enum News {
    Tell(Event),
    Qp(Qpn, QpEvent),
    Overflow(Cq),
}

/// How many objects of each kind depend on one.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Users {
    pub qps: u32,
    pub srqs: u32,
    pub keys: u32,
    pub address_handles: u32,
}

impl Users {
    /// Refuses to let `object` go while it has users.
    pub fn check_none(&self, object: &str) -> Result {
        let kinds = [
            (self.qps, "QP"),
            (self.srqs, "SRQ"),
            (self.keys, "memory region or window"),
            (self.address_handles, "address handle"),
        ];
        let users: Vec<String> = kinds
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, kind)| format!("{count} × {kind}"))
            .collect();
        crate::require!(
            users.is_empty(),
            BUSY,
            "the {object} is still in use by {}",
            users.join(", ")
        );
        Ok(())
    }
}

#[derive(Debug)]
pub struct XrcDomain {
    pub file: Option<FileIdentity>,
    pub handles: u32,
    pub users: Users,
}

pub struct Resources {
    home: &'static Home,
    pub pds: Slab<Users>,
    pub keys: Keys,
    pub cqs: Slab<CompletionQueue>,
    pub armed_cqs: u32,
    pub srqs: Slab<SharedQueue>,
    pub xrcds: Slab<XrcDomain>,
    pub xrc_queues: FxHashMap<u32, (Xrcd, SrqBinding)>,
    pub dma_handles: Slab<DmaHandleStatus>,
    pub buffers: SharedBuffers,
    pub placement: Placement,
    heat: Heat,
    pub news: Vec<News>,
}

impl Resources {
    pub fn new(home: &'static Home) -> Result<Self> {
        Ok(Self {
            home,
            pds: Slab::new(),
            keys: Keys::new(&home.board)?,
            cqs: Slab::new(),
            armed_cqs: 0,
            srqs: Slab::new(),
            xrcds: Slab::new(),
            xrc_queues: FxHashMap::default(),
            dma_handles: Slab::new(),
            buffers: SharedBuffers::default(),
            placement: Placement::new()?,
            heat: Heat::default(),
            news: Vec::new(),
        })
    }

    pub fn pd(&mut self, pd: Pd) -> Result<&mut Users> {
        self.pds.get_mut(pd.0 as usize).ok_or_else(Error::no_such("protection domain"))
    }

    #[inline(always)]
    pub fn cq(&mut self, cq: Cq) -> Result<&mut CompletionQueue> {
        self.cqs.get_mut(cq.0 as usize).ok_or_else(Error::no_such("completion queue"))
    }

    #[inline(always)]
    pub fn srq(&mut self, srq: Srq) -> Result<&mut SharedQueue> {
        self.srqs.get_mut(srq.0 as usize).ok_or_else(Error::no_such("shared receive queue"))
    }

    pub fn xrcd(&mut self, xrcd: Xrcd) -> Result<&mut XrcDomain> {
        self.xrcds.get_mut(xrcd.0 as usize).ok_or_else(Error::no_such("XRC domain"))
    }

    /// Takes out of a queue the completions that match, and frees their shared receives.
    pub fn discard_completions(&mut self, cq: Cq, matches: impl Fn(&Completion) -> bool) {
        let Some(queue) = self.cqs.get_mut(cq.0 as usize) else { return };
        queue.retain(|completion| {
            let discard = matches(completion);
            if let (true, Slot::SharedReceive(srq)) = (discard, completion.slot) {
                self.srqs[srq.0 as usize].receives.release();
            }
            !discard
        });
    }

    pub fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result {
        let queue = self.cq(cq)?;
        let (was, cookie, pushed) = (queue.armed, queue.cookie, queue.arm(solicited_only));
        self.armed_cqs += u32::from(was == Armed::No);
        if pushed != Pushed::Quietly {
            self.notify(cq, cookie, pushed);
        }
        Ok(())
    }

    #[inline(never)]
    fn warm(&mut self, key: Key, span: Span) {
        if let Some(found) = self.keys.find(key) {
            self.heat.note(&found, span);
        }
    }

    #[cold]
    fn notify(&mut self, cq: Cq, cookie: Cookie, pushed: Pushed) {
        if pushed == Pushed::Notify {
            self.armed_cqs -= 1;
            self.news.push(News::Tell(Event::Completion(cookie)));
        } else {
            self.news.push(News::Overflow(cq));
        }
    }
}

impl Device for Resources {
    #[inline(always)]
    fn region(&self, key: Key) -> Option<Region> {
        self.keys.region(key)
    }

    #[inline]
    fn is_accessible(&mut self, span: Span, write: bool) -> bool {
        self.placement.is_accessible(span, write)
    }

    #[cold]
    fn has_vanished(&self, span: Span) -> bool {
        self.placement.space.is_vacant(span.address..span.address + u64::from(span.length))
    }

    #[inline(always)]
    fn is_unattended(&self) -> bool {
        self.placement.on_engine || self.placement.catching_up
    }

    #[inline(always)]
    fn note_traffic(&mut self, key: Key, span: Span) {
        if span.length >= heat::COUNTED_FROM {
            self.warm(key, span);
        }
    }

    fn steer_to(&mut self, cpu: u16) {
        self.placement.steer_to(cpu);
    }

    #[inline(always)]
    fn place(&mut self, bytes: &[u8], spans: &[Span]) {
        self.home.memory.scatter(bytes, spans);
    }

    #[inline(always)]
    fn fetch(&mut self, span: Span, bytes: &mut [u8]) {
        self.home.memory.gather(&[span], bytes);
    }

    fn atomic(&mut self, address: u64, operation: AtomicOperation) -> u64 {
        execute_atomic(self.home, address, operation)
    }

    fn persist(&mut self, address: u64, length: u64) {
        self.placement.space.persist(address..address.saturating_add(length));
    }

    fn bind(&mut self, bind: &Bind, pd: Pd, qp: Qpn) -> std::result::Result<(), String> {
        self.keys.bind(bind, pd, qp)
    }

    fn invalidate(&mut self, key: Key, pd: Pd, _qp: Qpn) -> std::result::Result<(), String> {
        self.keys.invalidate(key, pd)
    }

    fn find_shared_queue(&self, domain: Xrcd, number: u32) -> Option<SrqBinding> {
        self.xrc_queues
            .get(&number)
            .filter(|(xrcd, _)| *xrcd == domain)
            .map(|(_, binding)| *binding)
    }

    #[inline]
    fn lend_shared_receive(&mut self, srq: Srq, borrower: &mut ReceiveQueue) -> bool {
        let queue = &mut self.srqs[srq.0 as usize];
        let lent = queue.receives.lend(borrower);
        if lent && queue.receives.posted() < queue.limit {
            queue.limit = 0;
            self.news.push(News::Tell(Event::SrqLimit(queue.cookie)));
        }
        lent
    }

    #[inline(always)]
    fn complete(&mut self, cq: Cq, completion: Completion) {
        let queue = &mut self.cqs[cq.0 as usize];
        let (pushed, cookie) = (queue.push(completion), queue.cookie);
        if pushed != Pushed::Quietly {
            self.notify(cq, cookie, pushed);
        }
    }

    #[inline]
    fn unpolled(&self, cq: Cq) -> u32 {
        self.cqs[cq.0 as usize].len() as u32
    }

    fn raise(&mut self, qp: Qpn, event: QpEvent) {
        self.news.push(News::Qp(qp, event));
    }

    #[inline]
    fn count(&mut self, counter: Counter) {
        self.home.count(counter);
    }
}

/// Every atomic is one CPU instruction, whoever executes it, so none can lose another's change.
pub fn execute_atomic(home: &Home, address: u64, operation: AtomicOperation) -> u64 {
    home.memory.with_word(address, |word| match operation {
        AtomicOperation::CompareSwap { compare, swap } => {
            word.compare_exchange(compare, swap, AcqRel, Acquire).unwrap_or_else(|held| held)
        }
        AtomicOperation::FetchAdd(amount) => word.fetch_add(amount, AcqRel),
        AtomicOperation::Store(value) => word.swap(value, Release),
    })
}
