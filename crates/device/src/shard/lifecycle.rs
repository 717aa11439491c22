//! What control verbs do to a shard: its ports and queue pairs come, change and go.

use super::Shard;
use crate::agenda::Listing;
use crate::error::Result;
use crate::events::Cookie;
use crate::host::Host;
use crate::port::{Ends, PeerAddress, Port};
use crate::qp::Qp;
use crate::queues::Queues;
use crate::resources::Resources;
use crate::summary::Published;
use protocol::Lane;
use shm::Withdrawn;
use smallvec::SmallVec;
use transport::{
    Attributes, Path, PortFacts, QpConfig, QpKind, QpState, QueuePair, Receives, SourceTag,
};
use wire::Qpn;

impl<H: Host> Shard<H> {
    pub(crate) fn add_port(&mut self, lane: Lane, port: H::Port) {
        self.queues.resources.description = self.queues.resources.common.description();
        self.gathers_packets |= port.gathers_packets();
        self.ports.push((lane, port));
    }

    /// Takes over all that another shard has.
    pub(crate) fn absorb(&mut self, other: &mut Self) {
        let (ours, theirs) = (&mut self.queues, &mut other.queues);
        for mut qp in theirs.qps.drain() {
            qp.port += self.ports.len();
            ours.qps.insert(qp);
        }
        for (group, qps) in std::mem::take(&mut theirs.groups) {
            ours.groups.entry(group).or_default().extend(qps);
        }
        ours.resources.absorb(&mut theirs.resources);
        ours.agenda.absorb(&mut theirs.agenda);
        self.gathers_packets |= other.gathers_packets;
        self.ports.append(&mut other.ports);
    }

    /// `index` is its place in the device's table.
    pub(crate) fn add_qp(
        &mut self,
        core: QueuePair,
        index: u32,
        lane: Lane,
        cookie: Option<Cookie>,
    ) {
        let port = self.ports.iter().position(|(own, _)| *own == lane);
        let mut qp = Box::new(Qp {
            core,
            index,
            port: port.expect("a lane's port is in the lane's shard"),
            connection: Default::default(),
            ends: None,
            peer: PeerAddress::default(),
            published: Published::new(
                &self.queues.resources.common.tables.qps[index as usize],
                lane,
            ),
            cookies: cookie.into_iter().collect(),
            listing: Listing::default(),
            held: None,
            is_starving: false,
        });
        if let Some(shared) = self.queues.resources.common.tables.fabric.receiver(qp.core.number())
        {
            qp.published.share_cursor(shared);
        }
        publish(&mut qp, &self.queues.resources);
        self.queues.qps.insert(qp);
    }

    /// Carries out a plan, with the new way to the peer if there is one. On failure nothing changes.
    pub(crate) fn modify_qp(
        &mut self,
        qpn: Qpn,
        planned: &Attributes,
        path: Option<Path>,
    ) -> Result {
        let Queues { qps, resources, .. } = &mut self.queues;
        let qp = qps.named(qpn)?;
        if path.is_some() || planned.state == QpState::Reset {
            let ends = path.map(|path| Ends {
                own: qpn,
                own_index: qp.index,
                peer: planned.dest_qp,
                path,
            });
            qp.peer = self.ports[qp.port].1.connect(&mut qp.connection, ends)?;
            qp.ends = ends;
        }
        qp.published.follow_cursor(&mut qp.core);
        let loses_rights = !planned.state.receives()
            || !planned.granted().contains(qp.core.attributes().granted());
        let was_open = qp.core.state() != QpState::Reset && qp.core.state() != QpState::Init;
        qp.core.modify(planned, resources);
        if planned.state == QpState::Reset {
            qp.is_starving = false;
            forget_completions(qpn, qp.core.config(), resources);
        }
        publish(qp, resources);
        if was_open && loses_rights {
            let port = qp.port;
            self.revoke_at(port, Withdrawn::Qp(qpn));
        }
        self.serve(qpn);
        Ok(())
    }

    pub(crate) fn remove_qp(&mut self, qpn: Qpn) -> Result {
        self.modify_qp(qpn, &Attributes::default(), None)?;
        self.spread_news();
        if let Some(mut qp) = self.queues.qps.remove(qpn) {
            self.queues.agenda.cancel(qpn, &mut qp.listing);
            qp.published.withdraw();
        }
        Ok(())
    }

    /// Puts every queue pair in the error state, as the program could.
    pub(crate) fn stop_qps(&mut self) {
        for qpn in self.queues.qps.find(|qp| qp.state() != QpState::Reset) {
            if let Some(qp) = self.queues.qps.get(qpn) {
                let stopped = Attributes { state: QpState::Error, ..*qp.core.attributes() };
                qp.core.modify(&stopped, &mut self.queues.resources);
                self.serve(qpn);
            }
        }
    }

    /// The fabric's routes may have changed, and if `concerns_qps` so may any connection's.
    pub(crate) fn follow_fabric(&mut self, concerns_qps: bool) {
        self.queues.resources.description = self.queues.resources.common.description();
        self.ports().for_each(|(_, port)| port.forget_routes());
        for qpn in self.queues.qps.find(|_| concerns_qps) {
            let Some(qp) = self.queues.qps.get(qpn) else { continue };
            match self.ports[qp.port].1.connect(&mut qp.connection, qp.ends) {
                Ok(peer) => qp.peer = peer,
                Err(error) => {
                    let cause = format!("QP {qpn} cannot follow its new route: {error}");
                    self.queues.resources.common.host.report(&cause);
                }
            }
            qp.published.follow_cursor(&mut qp.core);
            publish(qp, &self.queues.resources);
            self.serve(qpn);
        }
    }

    /// No peer copies under `withdrawn` once the shard's lock has been let go.
    pub(crate) fn revoke(&mut self, withdrawn: Withdrawn) {
        (0..self.ports.len()).for_each(|port| self.revoke_at(port, withdrawn));
    }

    fn revoke_at(&mut self, port: usize, withdrawn: Withdrawn) {
        let mut running = Vec::new();
        self.ports[port].1.revoke(withdrawn, &mut running);
        if !running.is_empty() {
            self.leftovers().revocations.append(&mut running);
        }
    }

    /// How a queue pair's packets travel.
    pub(crate) fn describe_path(&mut self, qpn: Qpn) -> Option<&'static str> {
        let qp = self.queues.qps.get(qpn).filter(|qp| qp.ends.is_some())?;
        Some(self.ports[qp.port].1.describe(&qp.connection))
    }
}

/// Brings a queue pair in line with its port, and shows it to its peer.
fn publish<C>(qp: &mut Qp<C>, resources: &Resources<impl Host>) {
    let attributes = qp.core.attributes();
    if let Some(port) =
        resources.description.ports.get(usize::from(attributes.port).wrapping_sub(1))
    {
        let pkey = port.pkeys.get(usize::from(attributes.pkey_index)).copied().unwrap_or_default();
        let is_datagram = qp.core.config().kind == QpKind::Ud;
        let source = if is_datagram { SourceTag::of_port(attributes.port) } else { qp.peer.source };
        qp.core.follow_port(PortFacts { pkey, mtu: port.mtu, source, peer_lid: qp.peer.lid });
    }
    qp.published.show(&qp.core);
}

/// Makes a queue pair's unpolled completions vanish, as `mlx5_cq_clean` does when it is reset. It
/// cannot for an XRC receiver, which has no CQ.
fn forget_completions(qpn: Qpn, config: &QpConfig, resources: &mut Resources<impl Host>) {
    let mut cqs = SmallVec::from([config.send_cq, config.recv_cq]);
    cqs.dedup();
    for cq in cqs {
        match config.receives {
            Receives::Domain(_) => {}
            // The shared queue must get its entries back now.
            Receives::Shared(..) => {
                resources.discard_completions(cq, |completion| completion.qp == qpn)
            }
            Receives::Own | Receives::None => {
                resources.cq(cq).into_iter().for_each(|queue| queue.disown(qpn))
            }
        }
    }
}
