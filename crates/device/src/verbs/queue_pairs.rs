//! Making, changing and destroying queue pairs.

use crate::common::port_of;
use crate::device::Device;
use crate::error::Result;
use crate::events::Cookie;
use crate::host::Host;
use crate::registry::{Tie, XrcDomain};
use crate::require;
use protocol::Lane;
use protocol::xrc::{Change, Request};
use transport::{
    AttributeMask, Attributes, Capacities, QpConfig, QpKind, QpState, QueuePair, Receives,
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
        if let Receives::Domain(xrcd) = config.receives
            && let domain @ &mut XrcDomain { shared: Some(id), .. } = registry.xrcd(xrcd)?
        {
            return Ok((self.create_shared_receiver(domain, id, cookie)?, Capacities::default()));
        }
        let (number, index) = registry.numbers.vacancy(|| self.host().take_qp_block())?;
        let core = QueuePair::new(number, config)?;
        let lane = self.tie(registry, &Tie::of_qp(&config))?;

        registry.for_each_use(&config, |users| users.qps += 1)?;
        registry.numbers.take(index, lane);
        let capacities = core.config().capacities;
        self.lock(lane)?.add_qp(core, index, lane, Some(cookie));
        Ok((QpHandle { number, lane }, capacities))
    }

    pub fn modify_qp(&self, qp: QpHandle, attributes: &Attributes, mask: AttributeMask) -> Result {
        // This may ask the fabric, so it comes before the lock; but its errors come after the mask's.
        let path = mask.contains(AttributeMask::AV).then(|| self.path(&attributes.address));
        let mut shard = self.lock(qp.lane)?;
        shard.catch_up();
        let mut planned = shard.queues.qps.named(qp.number)?.core.plan(attributes, mask)?;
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
        // A connection takes its route's hop limit (`ib_resolve_unicast_gid_dmac`).
        let path = path.transpose()?.map(|(mut path, hop_limit)| {
            if let Some((global, hop_limit)) = planned.address.global.as_mut().zip(hop_limit) {
                (global.hop_limit, path.hop_limit) = (hop_limit, hop_limit);
            }
            path
        });
        if !qp.number.is_shared() {
            return shard.modify_qp(qp.number, &planned, path);
        }
        drop(shard);
        self.host().ask_about_xrc(Request::Change(qp.number, Change::Modified(planned)))?;
        self.follow_fabric()
    }

    pub fn query_qp(&self, qp: QpHandle) -> Result<(Attributes, QpConfig)> {
        let mut shard = self.lock(qp.lane)?;
        shard.catch_up();
        let qp = shard.queues.qps.named(qp.number)?;
        qp.published.follow_cursor(&mut qp.core);
        let state =
            if qp.published.has_shared_failure() { QpState::Error } else { qp.core.state() };
        Ok((Attributes { state, ..qp.core.query() }, *qp.core.config()))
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
        let config = *qp.core.config();
        if number.is_shared() {
            drop(shard);
            // A daemon that has gone has forgotten the receiver too.
            let _ = self.host().ask_about_xrc(Request::Close(number));
            self.follow_fabric()?;
        } else if qp.cookies.is_empty() {
            shard.remove_qp(number)?;
            drop(shard);
        } else {
            return Ok(());
        }
        let mut registry = self.registry_to_clear_up()?;
        registry.numbers.give_back(number);
        registry.for_each_use(&config, |users| users.qps -= 1)
    }
}
