//! Posting requests.

use super::queue_pairs::QpHandle;
use super::queues::SrqHandle;
use crate::device::Device;
use crate::error::Result;
use crate::host::Host;
use crate::queues::Queues;
use crate::resources::Resources;
use crate::shard::Shard;
use transport::{QpKind, QueuePair, SendRequest, Sge, Srq};
use wire::Qpn;

/// Posts requests to one send queue.
pub struct Sender<'a, H: Host> {
    qp: &'a mut QueuePair,
    resources: &'a mut Resources<H>,
}

impl<H: Host> Sender<'_, H> {
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest, sges: &[Sge]) -> Result {
        Ok(self.qp.post_send(request, sges, self.resources)?)
    }

    /// For handing it to a function that is not inlined, which must not make this one live in memory.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Sender<'_, H> {
        Sender { qp: self.qp, resources: self.resources }
    }

    /// Whether `post` would take the request after `earlier` others. Checking a whole list first
    /// makes posting it all or nothing.
    #[inline(always)]
    pub fn check(&mut self, request: &SendRequest, sges: &[Sge], earlier: u32) -> Result {
        self.qp.check_send(request, sges, earlier)?;
        Ok(())
    }
}

/// Posts receives to one queue.
pub struct Receiver<'a, H: Host> {
    shard: &'a mut Shard<H>,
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
    /// The requests that `post` has posted start when it returns, even if it fails.
    #[inline(always)]
    pub fn send(&self, qp: QpHandle, post: impl FnOnce(Sender<'_, H>) -> Result) -> Result {
        let shard = &mut *self.lock(qp.lane)?;
        let Queues { qps, resources, .. } = &mut shard.queues;
        let posted = post(Sender { qp: &mut qps.named(qp.number)?.core, resources });
        shard.serve(qp.number);
        posted
    }

    #[inline(always)]
    pub fn receive(&self, qp: QpHandle, post: impl FnOnce(Receiver<'_, H>) -> Result) -> Result {
        post(Receiver { shard: &mut *self.lock(qp.lane)?, queue: Target::Own(qp.number) })
    }

    #[inline(always)]
    pub fn receive_shared(
        &self,
        srq: &SrqHandle,
        post: impl FnOnce(Receiver<'_, H>) -> Result,
    ) -> Result {
        post(Receiver { shard: &mut *self.lock_srq(srq)?, queue: Target::Shared(srq.id) })
    }
}
