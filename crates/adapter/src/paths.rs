//! Everything that leads out of this process.

use crate::Result;
use crate::carrier::QpCarrier;
use crate::daemon::Daemon;
use crate::direct::hop::HopCarrier;
use crate::direct::links::{LinkId, Links};
use crate::home::Home;
use crate::network::Network;
use crate::queue_pairs::Qp;
use crate::resources::Resources;
use crate::routes::Routes;
use protocol::Reach;

pub struct Paths {
    pub home: &'static Home,
    pub daemon: Daemon,
    pub routes: Routes,
    pub links: Links,
    pub network: Option<Box<Network>>,
    /// Everything must travel as packets of one MTU, for capture or faults.
    pub packetwise: bool,
    /// Injected faults may be harming packets, here or at a peer.
    pub faulty: bool,
}

impl Paths {
    pub fn new(home: &'static Home, daemon: Daemon) -> Result<Self> {
        let network = home
            .network
            .clone()
            .map(|(interface, socket)| Network::new(home, &daemon, interface, socket).map(Box::new))
            .transpose()?;
        Ok(Self {
            home,
            routes: Routes::new(home, &daemon)?,
            links: Links::new(home),
            network,
            packetwise: false,
            faulty: false,
            daemon,
        })
    }

    /// Sends what a queue pair without a flow has due. Returns the link that had no room, if any.
    #[inline(always)]
    pub fn transmit(&mut self, qp: &mut Qp, resources: &mut Resources) -> Option<LinkId> {
        if !qp.hop.as_ref().is_some_and(|hop| self.is_current(hop)) {
            qp.hop = self.find_hop(qp);
        }
        let Some(hop) = &qp.hop else { return self.transmit_by_route(qp, resources) };
        let link = &mut self.links[hop.link];
        let finished = qp.core.transmit(resources, &mut HopCarrier { hop, link });
        qp.sent_upto = link.outbox.pushed();
        (!finished).then_some(hop.link)
    }

    #[inline(never)]
    fn transmit_by_route(&mut self, qp: &mut Qp, resources: &mut Resources) -> Option<LinkId> {
        let mut carrier = QpCarrier::new(self, &qp.core, qp.path);
        qp.core.transmit(resources, &mut carrier);
        qp.sent_upto = carrier.sent_upto.unwrap_or(qp.sent_upto);
        carrier.blocked_on
    }

    /// The link to a connected queue pair's peer, and the peer's index on its board.
    pub fn link_to_peer(&mut self, qp: &Qp) -> Option<(LinkId, u32)> {
        let Reach::Port { node, .. } = self.routes.get(qp.path.as_ref()?, &self.daemon).route.reach
        else {
            return None;
        };
        self.links.reach_qp(qp.core.attributes().dest_qp, node, &self.daemon)
    }

    /// Whether the peer's process has yet to look at the queue pair's packets, or is stopped.
    /// Hardware would have answered by now, so this silence is not the peer QP's fault.
    pub fn peer_is_held_up(&mut self, qp: &Qp) -> bool {
        let Some((link, _)) = self.link_to_peer(qp) else { return false };
        let link = &mut self.links[link];
        let Some(thread) = link.board.identity.thread() else { return false };
        !link.has_consumed(qp.sent_upto)
            || link.board.identity.shares_ids_with(&self.home.board.identity)
                && os::thread::is_stopped(thread)
    }

    /// Brings a queue pair in line with its port, and shows it to its peer.
    pub fn publish(&mut self, qp: &mut Qp) {
        let attributes = qp.core.attributes();
        if let Ok(port) = self.routes.port(attributes.port) {
            let pkey = port.pkeys.get(usize::from(attributes.pkey_index)).copied();
            qp.core.follow_port(pkey.unwrap_or_default(), port.mtu);
        }
        let tag = qp.path.map_or(0, |path| self.routes.get(&path, &self.daemon).inbound_tag);
        qp.published.show(&qp.core, tag);
        qp.hop = None;
    }
}
