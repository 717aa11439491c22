//! Completion queues and shared receive queues.

use crate::completion_queue::CompletionQueue;
use crate::device::{Device, Locked};
use crate::error::Result;
use crate::events::Cookie;
use crate::host::Host;
use crate::registry::{SrqEntry, Tie, Tied};
use crate::require;
use crate::resources::SharedQueue;
use crate::shards::Home;
use crate::summary::Published;
use std::collections::VecDeque;
use std::sync::Arc;
use transport::{Cq, Pd, ReceiveQueue, Slot, Srq, SrqBinding, Xrcd, limits, round_up_less_one};

#[derive(Debug)]
pub struct CqHandle {
    pub id: Cq,
    home: Arc<Home>,
}

#[derive(Debug)]
pub struct SrqHandle {
    pub id: Srq,
    /// Only an XRC queue has one.
    pub number: Option<u32>,
    home: Arc<Home>,
}

/// `struct ibv_srq_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqAttributes {
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

impl<H: Host> Device<H> {
    /// Locks the shard that holds a completion queue, to poll or arm that.
    #[inline(always)]
    pub fn lock_cq(&self, cq: &CqHandle) -> Result<Locked<'_, H>> {
        self.lock_home(|| cq.home.get())
    }

    #[inline(always)]
    pub(crate) fn lock_srq(&self, srq: &SrqHandle) -> Result<Locked<'_, H>> {
        self.lock_home(|| srq.home.get())
    }

    /// Returns the queue and how many entries it really holds.
    pub fn create_cq(
        &self,
        entries: u32,
        timestamps: bool,
        cookie: Cookie,
    ) -> Result<(CqHandle, u32)> {
        let queue = Box::new(CompletionQueue::new(entries, timestamps, cookie)?);
        let (cqs, limit) = (&mut self.registry()?.cqs, limits::CQS);
        require!(cqs.len() < limit as usize, NOMEM, "a process can have at most {limit} CQs");
        let (tied, capacity) = (Tied::default(), queue.capacity());
        let cq = CqHandle { home: tied.home.clone(), id: Cq(cqs.insert(tied) as u32) };
        self.lock_cq(&cq)?.queues.resources.cqs.insert(cq.id.0, queue);
        Ok((cq, capacity))
    }

    /// Returns how many entries it really holds now.
    pub fn resize_cq(&self, cq: &CqHandle, entries: u32) -> Result<u32> {
        self.common.check_working()?;
        let mut shard = self.lock_cq(cq)?;
        shard.catch_up();
        shard.queues.resources.cq(cq.id)?.resize(entries)
    }

    pub fn destroy_cq(&self, cq: &CqHandle) -> Result {
        let mut registry = self.registry_to_clear_up()?;
        registry.tied(Tie::Cq(cq.id))?.users.check_none("completion queue")?;
        self.lock_cq(cq)?.queues.resources.remove_cq(cq.id);
        registry.remove(Tie::Cq(cq.id));
        Ok(())
    }

    /// With `xrc` the queue belongs to that domain and completes to that CQ. The limit in
    /// `attributes` is ignored, as on hardware.
    pub fn create_srq(
        &self,
        pd: Pd,
        attributes: SrqAttributes,
        xrc: Option<(Xrcd, Cq)>,
        cookie: Cookie,
    ) -> Result<SrqHandle> {
        let (SrqAttributes { max_wr, max_sge, .. }, most_sges) = (attributes, limits::SGES);
        check_srq_depth(max_wr)?;
        require!(
            max_sge <= most_sges,
            INVAL,
            "max_sge is {max_sge}, above the limit of {most_sges}"
        );
        let (registry, limit) = (&mut *self.registry()?, limits::SRQS);
        registry.pd(pd)?;
        require!(
            registry.srqs.len() < limit as usize,
            NOMEM,
            "a process can have at most {limit} SRQs"
        );
        let mut entry = SrqEntry { tied: Tied::default(), pd, xrc: None, published: None };
        if let Some((xrcd, cq)) = xrc {
            let ties = [Tie::Xrcd(xrcd), Tie::Cq(cq)];
            let (number, index) = registry.numbers.vacancy(|| self.host().take_qp_block())?;
            let lane = self.tie(registry, &ties)?;
            ties.into_iter()
                .try_for_each(|tie| registry.tied(tie).map(|tied| tied.users.srqs += 1))?;
            registry.numbers.take(index, lane);
            registry.loads[lane.index()] += 1;
            entry.tied.home.set(lane);
            entry.xrc = Some((number, xrcd, cq));
            let domain = registry.xrcd(xrcd)?;
            entry.published = domain.shared.map(|id| {
                let record = &self.common.tables.qps[index as usize];
                let published = Published::new(record, domain.tied.home.get());
                published.show_queue(id);
                published
            });
        }
        registry.pd(pd)?.srqs += 1;
        let (home, number) = (entry.tied.home.clone(), entry.xrc.map(|(number, ..)| number.get()));
        let srq = SrqHandle { id: Srq(registry.srqs.insert(entry) as u32), number, home };

        let resources = &mut self.lock_srq(&srq)?.queues.resources;
        let receives = ReceiveQueue::new(
            round_up_less_one(max_wr, limits::SRQ_DEPTH),
            round_up_less_one(max_sge, most_sges),
        );
        let queue = SharedQueue { receives, cookie, limit: 0, starving: VecDeque::new() };
        resources.srqs.insert(srq.id.0, Box::new(queue));
        if let Some((number, (xrcd, cq))) = number.zip(xrc) {
            resources.xrc_queues.insert(number, (xrcd, SrqBinding { srq: srq.id, pd, cq }));
        }
        Ok(srq)
    }

    /// Changes the depth, the limit or both.
    pub fn modify_srq(&self, srq: &SrqHandle, max_wr: Option<u32>, limit: Option<u32>) -> Result {
        self.common.check_working()?;
        let mut shard = self.lock_srq(srq)?;
        shard.catch_up();
        let queue = shard.queues.resources.srq(srq.id)?;
        let (depth, limit) =
            (max_wr.unwrap_or(queue.receives.depth()), limit.unwrap_or(queue.limit));
        check_srq_depth(depth)?;
        require!(limit <= depth, INVAL, "srq_limit is {limit}, above the queue's {depth} entries");
        queue.receives.resize(depth)?;
        queue.limit = limit;
        Ok(())
    }

    pub fn query_srq(&self, srq: &SrqHandle) -> Result<SrqAttributes> {
        self.common.check_working()?;
        let mut shard = self.lock_srq(srq)?;
        shard.catch_up();
        let SharedQueue { receives, limit, .. } = shard.queues.resources.srq(srq.id)?;
        Ok(SrqAttributes { max_wr: receives.depth(), max_sge: receives.max_sge(), limit: *limit })
    }

    pub fn destroy_srq(&self, srq: &SrqHandle) -> Result {
        let (mut registry, id) = (self.registry_to_clear_up()?, srq.id);
        let &mut SrqEntry { ref tied, pd, xrc, ref published } = registry.srq(id)?;
        tied.users.check_none("shared receive queue")?;
        published.iter().for_each(Published::withdraw);
        let mut shard = self.lock_srq(srq)?;
        if let Some((number, xrcd, cq)) = xrc {
            shard.queues.resources.xrc_queues.remove(&number.get());
            for qpn in shard.queues.qps.find(|qp| qp.is_filling(id)) {
                shard.break_qp(qpn, "the SRQ that it was receiving into was destroyed");
            }
            shard.spread_news();
            shard
                .queues
                .resources
                .discard_completions(cq, |completion| completion.slot == Slot::SharedReceive(id));
            registry.numbers.give_back(number);
            for tie in [Tie::Xrcd(xrcd), Tie::Cq(cq)] {
                registry.tied(tie)?.users.srqs -= 1;
            }
        }
        shard.queues.resources.srqs.remove(id.0);
        registry.pd(pd)?.srqs -= 1;
        registry.remove(Tie::Srq(id));
        Ok(())
    }
}

fn check_srq_depth(depth: u32) -> Result {
    let limit = limits::SRQ_DEPTH;
    require!(
        (1..=limit).contains(&depth),
        INVAL,
        "an SRQ holds from 1 to {limit} receives, not {depth}"
    );
    Ok(())
}
