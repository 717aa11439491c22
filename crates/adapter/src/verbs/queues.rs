//! Completion queues, shared receive queues and XRC domains.

use crate::resources::completion_queue::{Armed, CompletionQueue};
use crate::resources::shared_queue::SharedQueue;
use crate::resources::{Users, XrcDomain};
use crate::{Adapter, Cookie, Result, require};
use std::collections::VecDeque;
use transport::{Cq, Pd, ReceiveQueue, Slot, Srq, SrqBinding, Xrcd, limits};

/// `struct ibv_srq_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqAttributes {
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

/// The file that names an XRC domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
}

/// What `O_CREAT` and `O_EXCL` ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XrcdOpening {
    Existing,
    Either,
    New,
}

impl Adapter {
    /// Returns the queue and how many entries it really holds.
    pub fn create_cq(&self, entries: u32, timestamps: bool, cookie: Cookie) -> Result<(Cq, u32)> {
        let queue = CompletionQueue::new(entries, timestamps, cookie)?;
        let (capacity, cqs) = (queue.capacity(), &mut self.control()?.resources.cqs);
        require!(
            cqs.len() < limits::CQS as usize,
            NOMEM,
            "a process can have at most {} CQs",
            limits::CQS
        );
        Ok((Cq(cqs.insert(queue) as u32), capacity))
    }

    /// Returns how many entries it really holds now.
    pub fn resize_cq(&self, cq: Cq, entries: u32) -> Result<u32> {
        let state = &mut *self.control()?;
        state.catch_up();
        state.resources.cq(cq)?.resize(entries)
    }

    pub fn destroy_cq(&self, cq: Cq) -> Result {
        let resources = &mut self.lock().resources;
        resources.cq(cq)?.users.check_none("completion queue")?;
        resources.armed_cqs -= u32::from(resources.cqs.remove(cq.0 as usize).armed != Armed::No);
        Ok(())
    }

    /// With `xrc` the queue belongs to that domain and completes to that CQ. Returns the queue and
    /// its XRC number. The limit in `attributes` is ignored, as on hardware.
    pub fn create_srq(
        &self,
        pd: Pd,
        attributes: SrqAttributes,
        xrc: Option<(Xrcd, Cq)>,
        cookie: Cookie,
    ) -> Result<(Srq, Option<u32>)> {
        let SrqAttributes { max_wr, max_sge, .. } = attributes;
        check_srq_depth(max_wr)?;
        require!(
            max_sge <= limits::SGES,
            INVAL,
            "max_sge is {max_sge}, above the limit of {}",
            limits::SGES
        );
        let state = &mut *self.control()?;
        let resources = &mut state.resources;
        resources.pd(pd)?;
        require!(
            resources.srqs.len() < limits::SRQS as usize,
            NOMEM,
            "a process can have at most {} SRQs",
            limits::SRQS
        );
        let (srq, mut number) = (Srq(resources.srqs.vacant_key() as u32), None);
        if let Some((xrcd, cq)) = xrc {
            resources.xrcd(xrcd)?;
            resources.cq(cq)?;
            let (qpn, index) = state.qps.vacancy(&state.paths.daemon)?;
            state.qps.insert(index, None);
            resources.xrcd(xrcd)?.users.srqs += 1;
            resources.cq(cq)?.users.srqs += 1;
            resources.xrc_queues.insert(qpn.get(), (xrcd, SrqBinding { srq, pd, cq }));
            number = Some(qpn);
        }
        resources.pd(pd)?.srqs += 1;
        let (receives, users) = (ReceiveQueue::new(max_wr, max_sge.max(1)), Users::default());
        resources.srqs.insert(SharedQueue {
            receives,
            pd,
            cookie,
            limit: 0,
            users,
            number,
            starving: VecDeque::new(),
        });
        Ok((srq, number.map(wire::Qpn::get)))
    }

    /// Changes the depth, the limit or both; or, on failure, neither.
    pub fn modify_srq(&self, srq: Srq, max_wr: Option<u32>, limit: Option<u32>) -> Result {
        let state = &mut *self.control()?;
        state.catch_up();
        let queue = state.resources.srq(srq)?;
        let (depth, limit) =
            (max_wr.unwrap_or(queue.receives.depth()), limit.unwrap_or(queue.limit));
        check_srq_depth(depth)?;
        require!(limit <= depth, INVAL, "srq_limit is {limit}, above the queue's {depth} entries");
        queue.receives.resize(depth)?;
        queue.limit = limit;
        Ok(())
    }

    pub fn query_srq(&self, srq: Srq) -> Result<SrqAttributes> {
        let state = &mut *self.control()?;
        state.catch_up();
        let SharedQueue { receives, limit, .. } = state.resources.srq(srq)?;
        Ok(SrqAttributes { max_wr: receives.depth(), max_sge: receives.max_sge(), limit: *limit })
    }

    pub fn destroy_srq(&self, srq: Srq) -> Result {
        let state = &mut *self.lock();
        let SharedQueue { users, pd, number, .. } = state.resources.srq(srq)?;
        users.check_none("shared receive queue")?;
        let (pd, number) = (*pd, *number);
        if let Some(number) = number
            && let Some((xrcd, binding)) = state.resources.xrc_queues.remove(&number.get())
        {
            state.stop_qps_filling(srq);
            state.spread_news();
            state.qps.remove(number);
            let resources = &mut state.resources;
            resources.discard_completions(binding.cq, |completion| {
                completion.slot == Slot::SharedReceive(srq)
            });
            resources.xrcd(xrcd)?.users.srqs -= 1;
            resources.cq(binding.cq)?.users.srqs -= 1;
        }
        state.resources.pd(pd)?.srqs -= 1;
        state.resources.srqs.remove(srq.0 as usize);
        Ok(())
    }

    /// Opening the same file again gives the same domain. Each opening needs its own close.
    pub fn open_xrcd(&self, file: Option<FileIdentity>, opening: XrcdOpening) -> Result<Xrcd> {
        let xrcds = &mut self.control()?.resources.xrcds;
        if let Some((index, domain)) =
            xrcds.iter_mut().find(|(_, domain)| file.is_some() && domain.file == file)
        {
            require!(
                opening != XrcdOpening::New,
                INVAL,
                "the file names an XRC domain already, and O_EXCL is set"
            );
            domain.handles += 1;
            return Ok(Xrcd(index as u32));
        }
        require!(
            opening != XrcdOpening::Existing || file.is_none(),
            AGAIN,
            "the file names no XRC domain in this process, and O_CREAT is not set"
        );
        Ok(Xrcd(xrcds.insert(XrcDomain { file, handles: 1, users: Users::default() }) as u32))
    }

    pub fn close_xrcd(&self, xrcd: Xrcd) -> Result {
        let resources = &mut self.lock().resources;
        let domain = resources.xrcd(xrcd)?;
        if domain.handles > 1 {
            domain.handles -= 1;
        } else {
            domain.users.check_none("XRC domain")?;
            resources.xrcds.remove(xrcd.0 as usize);
        }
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

impl crate::device::State {
    /// Fails the XRC queue pairs that are in the middle of a message into `srq`.
    fn stop_qps_filling(&mut self, srq: Srq) {
        for qpn in self.qps.numbers() {
            let Some(qp) = self.qps.get(qpn).filter(|qp| qp.core.is_filling(srq)) else { continue };
            qp.core.fail(
                None,
                "the SRQ that it was receiving into was destroyed".to_owned(),
                &mut self.resources,
            );
            self.serve_qp(qpn);
        }
    }
}
