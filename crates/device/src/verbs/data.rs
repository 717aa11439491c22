//! Posting requests.

use super::queue_pairs::QpHandle;
use super::queues::SrqHandle;
use crate::device::{Device, Locked};
use crate::error::Result;
use crate::host::Host;
use transport::{QpKind, SendRequest, Sge, Srq};
use wire::Qpn;

/// Posts requests to one send queue. They start when it is dropped.
pub struct Sender<'a, H: Host> {
    shard: Locked<'a, H>,
    qpn: Qpn,
}

impl<H: Host> Sender<'_, H> {
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest, sges: &[Sge]) -> Result {
        let queues = &mut self.shard.queues;
        Ok(queues.qps.named(self.qpn)?.core.post_send(request, sges, &mut queues.resources)?)
    }

    /// Whether `post` would take the request after `earlier` others. Checking a whole list first
    /// makes posting it all or nothing.
    #[inline(always)]
    pub fn check(&mut self, request: &SendRequest, sges: &[Sge], earlier: u32) -> Result {
        self.shard.queues.qps.named(self.qpn)?.core.check_send(request, sges, earlier)?;
        Ok(())
    }
}

impl<H: Host> Drop for Sender<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.shard.serve(self.qpn);
        }
    }
}

/// Posts receives to one queue.
pub struct Receiver<'a, H: Host> {
    shard: Locked<'a, H>,
    queue: Target,
}

#[derive(Clone, Copy)]
enum Target {
    Own(Qpn),
    Shared(Srq),
}

impl<H: Host> Receiver<'_, H> {
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result {
        match self.queue {
            Target::Own(qpn) => self.post_own(qpn, id, sges),
            Target::Shared(srq) => self.post_shared(srq, id, sges),
        }
    }

    #[inline(always)]
    fn post_own(&mut self, qpn: Qpn, id: u64, sges: &[Sge]) -> Result {
        let shard = &mut *self.shard;
        let mut qp = shard.queues.qps.named(qpn)?;
        let is_holding = qp.held.as_ref().is_some_and(|held| !held.is_empty());
        if qp.core.receive_queue().posted() == 0
            && qp.core.config().kind != QpKind::Rc
            && !is_holding
        {
            // What came while the queue was empty is lost, however late the engine gets to it.
            shard.catch_up();
            qp = shard.queues.qps.named(qpn)?;
        }
        qp.core.post_receive(id, sges, &mut shard.queues.resources)?;
        if qp.is_starving {
            shard.end_starvation(qpn);
        }
        Ok(())
    }

    #[inline(always)]
    fn post_shared(&mut self, srq: Srq, id: u64, sges: &[Sge]) -> Result {
        let shard = &mut *self.shard;
        shard.queues.resources.srq(srq)?.receives.post(id, sges)?;
        while let Some(qpn) = shard.queues.resources.srq(srq)?.starving.pop_front()
            && !shard.end_starvation(qpn)
        {}
        Ok(())
    }
}

impl<H: Host> Device<H> {
    #[inline(always)]
    pub fn sender(&self, qp: QpHandle) -> Result<Sender<'_, H>> {
        Ok(Sender { shard: self.lock(qp.lane)?, qpn: qp.number })
    }

    #[inline(always)]
    pub fn receiver(&self, qp: QpHandle) -> Result<Receiver<'_, H>> {
        Ok(Receiver { shard: self.lock(qp.lane)?, queue: Target::Own(qp.number) })
    }

    #[inline(always)]
    pub fn shared_receiver(&self, srq: &SrqHandle) -> Result<Receiver<'_, H>> {
        Ok(Receiver { shard: self.lock_srq(srq)?, queue: Target::Shared(srq.id) })
    }
}
