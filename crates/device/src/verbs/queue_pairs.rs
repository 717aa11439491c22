//! Making, changing and destroying queue pairs.

use crate::common::port_of;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::events::Cookie;
use crate::host::Host;
use crate::registry::Tie;
use crate::require;
use protocol::Lane;
use transport::{
    AttributeMask, Attributes, Capacities, QpConfig, QpKind, QpState, QueuePair, Receives, Xrcd,
};
use wire::Qpn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpHandle {
    pub number: Qpn,
    pub lane: Lane,
}

impl<H: Host> Device<H> {
    /// An XRC receiver's PD and CQs, and an XRC sender's receive CQ, are ignored, as is the domain
    /// in [`Receives::Shared`]. Also returns the real capacities.
    pub fn create_qp(
        &self,
        mut config: QpConfig,
        cookie: Cookie,
    ) -> Result<(QpHandle, Capacities)> {
        let registry = &mut *self.registry()?;
        let suits = match (config.kind, &mut config.receives) {
            (QpKind::XrcReceive, receives) => matches!(receives, Receives::Domain(_)),
            (QpKind::XrcSend, receives) => {
                (*receives, config.recv_cq) = (Receives::None, config.send_cq);
                true
            }
            (_, Receives::Shared(srq, pd)) => {
                let entry = registry.srq(*srq)?;
                *pd = entry.pd;
                entry.xrc.is_none()
            }
            (_, receives) => *receives == Receives::Own,
        };
        require!(suits, INVAL, "a {} QP cannot take its receives from there", config.kind);
        registry.for_each_use(&config, |_| ())?;
        let (number, index) = registry.numbers.vacancy(|| self.host().take_qp_block())?;
        let core = QueuePair::new(number, config)?;
        let lane = self.tie(registry, &Tie::of_qp(&config))?;

        registry.for_each_use(&config, |users| users.qps += 1)?;
        registry.numbers.take(index, lane);
        let capacities = core.config().capacities;
        self.lock(lane)?.add_qp(core, index, lane, cookie);
        Ok((QpHandle { number, lane }, capacities))
    }

    /// Makes another handle for an XRC receiver, which lives until each has been destroyed. Also
    /// returns its state.
    pub fn open_qp(&self, xrcd: Xrcd, number: Qpn, cookie: Cookie) -> Result<(QpHandle, QpState)> {
        let lane =
            self.registry()?.numbers.lane(number).ok_or_else(Error::no_such("queue pair"))?;
        let mut shard = self.lock(lane)?;
        let qp = shard.queues.qps.named(number)?;
        let belongs = qp.core.config().receives == Receives::Domain(xrcd);
        require!(belongs, INVAL, "QP {number} is not a receiver in this XRC domain");
        qp.cookies.push(cookie);
        Ok((QpHandle { number, lane }, qp.core.state()))
    }

    /// Returns the state that the queue pair is in afterwards.
    pub fn modify_qp(
        &self,
        qp: QpHandle,
        attributes: &Attributes,
        mask: AttributeMask,
    ) -> Result<QpState> {
        // This may ask the fabric, so it comes before the lock; but its errors come after the mask's.
        let path = mask.contains(AttributeMask::AV).then(|| self.path(&attributes.address));
        let mut shard = self.lock(qp.lane)?;
        shard.catch_up();
        let planned = shard.queues.qps.named(qp.number)?.core.plan(attributes, mask)?;
        if !matches!(planned.state, QpState::Reset | QpState::Error) {
            self.common.check_working()?;
            let (port, index) = (planned.port, planned.pkey_index);
            let entries = port_of(&shard.queues.resources.description, port)?.pkeys.len();
            require!(
                usize::from(index) < entries,
                INVAL,
                "pkey_index is {index}, but the table has {entries} entries"
            );
            let named = planned.address.port;
            require!(
                path.is_none() || named == port,
                INVAL,
                "ah_attr.port_num is {named}, but the QP is on port {port}"
            );
        }
        shard.modify_qp(qp.number, &planned, path.transpose()?)?;
        Ok(planned.state)
    }

    pub fn query_qp(&self, qp: QpHandle) -> Result<(Attributes, QpConfig)> {
        let mut shard = self.lock(qp.lane)?;
        shard.catch_up();
        let qp = shard.queues.qps.named(qp.number)?;
        qp.published.follow_cursor(&mut qp.core);
        Ok((qp.core.query(), *qp.core.config()))
    }

    /// Destroys the handle that has this cookie. Once the last is gone, no byte changes through
    /// the queue pair.
    pub fn destroy_qp(&self, QpHandle { number, lane }: QpHandle, cookie: Cookie) -> Result {
        let groups = self.registry_to_clear_up()?.groups_of(number).count();
        require!(groups == 0, BUSY, "the QP is still attached to {groups} × multicast group");
        let mut shard = self.lock(lane)?;
        shard.catch_up();
        // The cookie must not go before its events have.
        shard.spread_news();
        let qp = shard.queues.qps.named(number)?;
        qp.cookies.retain(|other| *other != cookie);
        if !qp.cookies.is_empty() {
            return Ok(());
        }
        let config = *qp.core.config();
        shard.remove_qp(number)?;
        drop(shard);
        let mut registry = self.registry_to_clear_up()?;
        registry.numbers.give_back(number);
        registry.for_each_use(&config, |users| users.qps -= 1)
    }
}
