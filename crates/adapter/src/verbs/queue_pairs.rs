//! Making, changing and destroying queue pairs.

use crate::device::State;
use crate::direct::summary::Published;
use crate::queue_pairs::Qp;
use crate::resources::{Resources, Users};
use crate::{Adapter, Cookie, Result, require};
use shm::Withdrawn;
use transport::{
    AttributeMask, Attributes, Capacities, Cq, QpConfig, QpKind, QpState, QueuePair, Receives, Xrcd,
};
use wire::Qpn;

impl Adapter {
    /// An XRC receiver's PD and CQs, and an XRC sender's receive CQ, are ignored, as is the domain
    /// in [`Receives::Shared`]. Returns the number and the real capacities.
    pub fn create_qp(&self, mut config: QpConfig, cookie: Cookie) -> Result<(Qpn, Capacities)> {
        let state = &mut *self.control()?;
        let suits = match (config.kind, &mut config.receives) {
            (QpKind::XrcReceive, receives) => matches!(receives, Receives::Domain(_)),
            (QpKind::XrcSend, receives) => {
                (*receives, config.recv_cq) = (Receives::None, config.send_cq);
                true
            }
            (_, Receives::Shared(srq, pd)) => {
                let queue = state.resources.srq(*srq)?;
                *pd = queue.pd;
                queue.number.is_none()
            }
            (_, receives) => *receives == Receives::Own,
        };
        require!(suits, INVAL, "a {} QP cannot take its receives from there", config.kind);
        for_each_use(&mut state.resources, &config, |_| ())?;
        let (qpn, index) = state.qps.vacancy(&state.paths.daemon)?;
        let mut qp =
            Qp::new(QueuePair::new(qpn, config)?, Published::new(&self.home.board, index), cookie);
        for_each_use(&mut state.resources, &config, |users| users.qps += 1)?;
        state.paths.publish(&mut qp);
        let capacities = qp.core.config().capacities;
        state.qps.insert(index, Some(qp));
        Ok((qpn, capacities))
    }

    /// Makes another handle for an XRC receiver, which lives until each has been destroyed.
    pub fn open_qp(&self, xrcd: Xrcd, qpn: Qpn, cookie: Cookie) -> Result {
        let state = &mut *self.control()?;
        let qp = state.qps.named(qpn)?;
        let belongs = qp.core.config().receives == Receives::Domain(xrcd);
        require!(belongs, INVAL, "QP {qpn} is not a receiver in this XRC domain");
        qp.cookies.push(cookie);
        Ok(())
    }

    /// Returns the state that the queue pair is in afterwards.
    pub fn modify_qp(
        &self,
        qpn: Qpn,
        attributes: &Attributes,
        mask: AttributeMask,
    ) -> Result<QpState> {
        let state = &mut *self.lock();
        state.catch_up();
        let qp = state.qps.named(qpn)?;
        let planned = qp.core.plan(attributes, mask)?;
        if matches!(planned.state, QpState::Reset | QpState::Error) {
            state.wind_down(qpn, &planned);
            return Ok(planned.state);
        }
        require!(state.fatal.is_none(), IO, "the device has failed");
        let (port, index) = (planned.port, planned.pkey_index);
        let entries = state.paths.routes.port(port)?.pkeys.len();
        require!(
            usize::from(index) < entries,
            INVAL,
            "pkey_index is {index}, but the table has {entries} entries"
        );
        if mask.contains(AttributeMask::AV) {
            let named = planned.address.port;
            require!(
                named == port,
                INVAL,
                "ah_attr.port_num is {named}, but the QP is on port {port}"
            );
            qp.path = Some(state.paths.routes.path(&planned.address, &state.paths.daemon)?);
        }
        qp.published.catch_up(&mut qp.core);
        qp.core.modify(&planned, &mut state.resources);
        state.paths.publish(qp);
        // Linking now spares the first message the wait.
        qp.hop = state.paths.find_hop(qp);
        state.paths.follow_route(qp)?;
        if mask.contains(AttributeMask::ACCESS_FLAGS) {
            state.paths.links.revoke(Withdrawn::Qp(qpn));
        }
        state.serve_qp(qpn);
        Ok(planned.state)
    }

    pub fn query_qp(&self, qpn: Qpn) -> Result<(Attributes, QpConfig)> {
        let state = &mut *self.lock();
        state.catch_up();
        let qp = state.qps.named(qpn)?;
        qp.published.catch_up(&mut qp.core);
        Ok((qp.core.query(), *qp.core.config()))
    }

    /// Destroys the handle that has this cookie. Once the last is gone, no byte changes through
    /// the queue pair.
    pub fn destroy_qp(&self, qpn: Qpn, cookie: Cookie) -> Result {
        let state = &mut *self.lock();
        state.catch_up();
        let qp = state.qps.named(qpn)?;
        let groups = qp.groups.len();
        require!(groups == 0, BUSY, "the QP is still attached to {groups} × multicast group");
        qp.cookies.retain(|other| *other != cookie);
        if qp.cookies.is_empty() {
            state.wind_down(qpn, &Attributes::default());
            state.spread_news();
            if let Some(qp) = state.qps.remove(qpn) {
                qp.published.withdraw();
                for_each_use(&mut state.resources, qp.core.config(), |users| users.qps -= 1)?;
            }
        }
        Ok(())
    }
}

impl State {
    /// Takes a queue pair to ERR or RESET.
    fn wind_down(&mut self, qpn: Qpn, planned: &Attributes) {
        let Some(qp) = self.qps.get(qpn) else { return };
        qp.published.catch_up(&mut qp.core);
        qp.core.modify(planned, &mut self.resources);
        if planned.state == QpState::Reset {
            (qp.path, qp.starving, qp.owes_ready) = (None, false, false);
            // With no path, this only gives up the flow.
            let _ = self.paths.follow_route(qp);
            let config = *qp.core.config();
            for cq in completion_queues(&self.resources, &config) {
                if matches!(config.receives, Receives::Shared(..) | Receives::Domain(_)) {
                    // The shared queue must get its entries back now.
                    self.resources.discard_completions(cq, |completion| completion.qp == qpn);
                } else {
                    self.resources.cqs[cq.0 as usize].disown(qpn);
                }
            }
        }
        self.paths.publish(qp);
        self.paths.links.revoke(Withdrawn::Qp(qpn));
        self.serve_qp(qpn);
    }
}

/// The queues that may hold a queue pair's completions.
fn completion_queues(resources: &Resources, config: &QpConfig) -> Vec<Cq> {
    let mut cqs = match config.receives {
        Receives::Domain(domain) => {
            let queues = resources.xrc_queues.values().filter(|(xrcd, _)| *xrcd == domain);
            queues.map(|(_, binding)| binding.cq).collect()
        }
        _ => vec![config.send_cq, config.recv_cq],
    };
    cqs.dedup();
    cqs
}

/// Visits the user counts of all that a queue pair depends on.
fn for_each_use(
    resources: &mut Resources,
    config: &QpConfig,
    visit: impl Fn(&mut Users),
) -> Result {
    match config.receives {
        Receives::Domain(xrcd) => {
            visit(&mut resources.xrcd(xrcd)?.users);
            return Ok(());
        }
        Receives::Shared(srq, _) => visit(&mut resources.srq(srq)?.users),
        Receives::Own | Receives::None => {}
    }
    visit(resources.pd(config.pd)?);
    for cq in completion_queues(resources, config) {
        visit(&mut resources.cq(cq)?.users);
    }
    Ok(())
}
