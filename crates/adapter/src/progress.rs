//! The device's work: delivering packets to queue pairs, sending theirs, and passing time.

use crate::Event;
use crate::device::State;
use crate::direct::frames;
use crate::direct::pace::Look;
use crate::home::Home;
use crate::queue_pairs::Qp;
use crate::resources::News;
use crate::routes::Known;
use shm::Withdrawn;
use smallvec::SmallVec;
use std::time::Duration;
use transport::{Arrival, Cq, Origin, Patience, QpKind, QpState};
use wire::packet::Header;
use wire::{Counter, Gid, Qpn};

/// Which queue pairs need looking after.
#[derive(Default)]
pub struct Agenda {
    /// Those that the current batch of packets has reached.
    touched: Vec<Qpn>,
    /// Those with a timer running.
    watched: Vec<Qpn>,
    /// When the earliest of those timers is due, as of the last tick.
    pub deadline: Option<Duration>,
    /// Something has started that only a tick can date or retry.
    pub stirred: bool,
    /// The engine thread will tick soon without being asked.
    pub ticking: bool,
}

impl Agenda {
    #[inline(always)]
    pub fn touch(&mut self, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.touched, true) {
            self.touched.push(qp.core.number());
        }
    }

    #[inline(always)]
    pub fn stir(&mut self, home: &Home) {
        self.stirred = true;
        if !std::mem::replace(&mut self.ticking, true) {
            home.doorbell.ring();
        }
    }

    /// How many timers a tick has to look at.
    pub fn timers(&self) -> usize {
        self.watched.len()
    }
}

impl State {
    /// Does a bounded amount of whatever is waiting. Returns whether there was any.
    #[inline(always)]
    pub fn progress(&mut self, look: Look) -> bool {
        self.resources.placement.forget_probes();
        self.serve_links(look)
            | (self.paths.network.is_some() && self.serve_network())
            | (self.faults.is_some() && self.serve_faults())
    }

    /// Takes in all that has been sent so far, so that a verb acts after it, as on hardware.
    #[inline(never)]
    pub fn catch_up(&mut self) {
        self.resources.placement.catching_up = true;
        // That many batches empty a ring; a peer that keeps sending cannot hold the verb up.
        for _ in 0..8 {
            if !self.progress(Look::Thorough) {
                break;
            }
        }
        self.resources.placement.catching_up = false;
    }

    /// Checks that a connected queue pair's packet comes from where it should, and says where that
    /// is. `is_from` says whether its source is the far end of the given route.
    #[inline(always)]
    pub fn admit(
        &mut self,
        header: &Header,
        is_from: impl FnOnce(&Known) -> bool,
    ) -> Option<Origin> {
        let refusal = match self.qps.get(header.destination).map(|qp| &qp.path) {
            None => Counter::UnknownQp,
            Some(None) => Counter::QpNotReady,
            Some(Some(path)) => {
                let known = self.paths.routes.get(path, &self.paths.daemon);
                if is_from(known) {
                    let (lid, service_level) = (known.route.dlid, path.service_level);
                    return Some(Origin { lid, service_level, ..Origin::default() });
                }
                Counter::WrongSource
            }
        };
        self.home.count(refusal);
        None
    }

    #[inline(never)]
    pub fn deliver_connected(
        &mut self,
        arrival: &mut Arrival<'_>,
        is_from: impl FnOnce(&Known) -> bool,
    ) {
        let Some(origin) = self.admit(arrival.header, is_from) else { return };
        arrival.origin = origin;
        if self.faults.is_some() {
            self.deliver_with_faults(arrival.header.destination, arrival);
        } else {
            self.accept(arrival.header.destination, arrival);
        }
    }

    /// Delivers a frame from a ring. `tag` stands for the addresses that it was sent from and to.
    #[inline(always)]
    pub fn deliver_tagged(&mut self, arrival: &mut Arrival<'_>, tag: u32) {
        if let Some(qp) = self.qps.get(arrival.header.destination)
            && let Some(hop) = &qp.hop
            && hop.inbound_tag == tag
            && self.paths.is_current(hop)
            && self.faults.is_none()
            && !qp.core.should_reply_before(arrival.header)
        {
            (arrival.origin.lid, arrival.origin.service_level) = (hop.peer_lid, hop.service_level);
            qp.receive(arrival, &mut self.resources);
            self.agenda.touch(qp);
        } else {
            arrival
                .aside(|arrival| self.deliver_connected(arrival, |known| known.inbound_tag == tag));
        }
    }

    /// Delivers a packet whose way here has already been checked.
    pub fn accept(&mut self, qpn: Qpn, arrival: &Arrival<'_>) {
        self.reply_before(qpn, arrival.header);
        let Some(qp) = self.qps.get(qpn) else { return self.home.count(Counter::UnknownQp) };
        qp.receive(arrival, &mut self.resources);
        self.agenda.touch(qp);
    }

    /// Lets earlier reads see memory as it is before this packet.
    #[inline(always)]
    pub fn reply_before(&mut self, qpn: Qpn, header: &Header) {
        if self.qps.get(qpn).is_some_and(|qp| qp.core.should_reply_before(header)) {
            self.serve_qp(qpn);
        }
    }

    /// `port` is the one that the datagram came in by, if that matters.
    pub fn deliver_datagram(&mut self, qpn: Qpn, arrival: &Arrival<'_>, port: Option<u8>) {
        let on_port = |qp: &&mut Qp| port.is_none_or(|port| qp.core.attributes().port == port);
        let Some(qp) = self.qps.get(qpn).filter(on_port) else {
            return self.home.count(Counter::UnknownQp);
        };
        if self.faults.is_some() {
            return self.deliver_with_faults(qpn, arrival);
        }
        qp.core.receive(arrival, &mut self.resources);
        self.agenda.touch(qp);
    }

    pub fn deliver_multicast(&mut self, arrival: &Arrival<'_>, group: Gid) {
        for qpn in self.attached_to(group) {
            self.deliver_datagram(qpn, arrival, None);
        }
    }

    pub fn attached_to(&self, group: Gid) -> SmallVec<[Qpn; 4]> {
        let ports = 1..=self.paths.routes.device.ports.len() as u8;
        ports.filter_map(|port| self.qps.groups.get(&(port, group))).flatten().copied().collect()
    }

    /// Answers a batch of packets. Waiting until now lets one ACK cover them all.
    #[inline(always)]
    pub fn finish_batch(&mut self) {
        while let Some(qpn) = self.agenda.touched.pop() {
            self.serve_qp(qpn);
        }
    }

    /// Sends what a queue pair has due, and follows up on whatever has happened to it.
    pub fn serve_qp(&mut self, qpn: Qpn) {
        if self.faults.is_some() {
            self.fail_if_doomed(qpn);
        }
        let Some(qp) = self.qps.get(qpn) else { return };
        qp.touched = false;
        let mut blocked_on = None;
        if qp.flow.is_some() {
            self.paths.transmit_flow(qp, &mut self.resources);
        } else if qp.core.wants_to_transmit() {
            blocked_on = self.paths.transmit(qp, &mut self.resources);
        }
        if let Some(link) = blocked_on {
            if !std::mem::replace(&mut qp.blocked, true) {
                self.paths.links[link].blocked.push_back(qpn);
            }
            self.agenda.stir(self.home);
        }
        if qp.core.needs_tick() {
            if !std::mem::replace(&mut qp.watched, true) {
                self.agenda.watched.push(qpn);
            }
            self.agenda.stir(self.home);
        }
        if qp.core.has_news() || qp.owes_ready || qp.published.is_outdated(&qp.core) {
            self.follow_up(qpn);
        }
    }

    #[cold]
    fn follow_up(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get(qpn) else { return };
        if let Some(shared) = qp.core.take_starvation() {
            qp.owes_ready = false;
            if let (false, Some(srq)) = (std::mem::replace(&mut qp.starving, true), shared) {
                self.resources.srqs[srq.0 as usize].starving.push_back(qpn);
            }
        }
        if std::mem::take(&mut qp.owes_ready)
            && let Some((link, _)) = self.paths.link_to_peer(qp)
            && !frames::send_ready(&mut self.paths.links[link], qp.core.attributes().dest_qp)
        {
            qp.owes_ready = true;
            if !std::mem::replace(&mut qp.blocked, true) {
                self.paths.links[link].blocked.push_back(qpn);
            }
        }
        if qp.published.is_outdated(&qp.core) {
            self.paths.publish(qp);
            if qp.core.state() == QpState::Error {
                // Its requests are flushed, so the program may reuse the buffers that it had lent.
                self.paths.links.revoke(Withdrawn::Offer);
            }
        }
        if let Some(failure) = qp.core.take_failure() {
            crate::causes::explain(qp, &failure, &mut self.paths);
        }
    }

    /// Lets the queue pairs' timers run.
    #[inline(never)]
    pub fn tick(&mut self) {
        let now = os::thread::now();
        // An answer that has come must not be taken for silence.
        self.progress(Look::Thorough);
        self.agenda.deadline = None;
        for qpn in std::mem::take(&mut self.agenda.watched) {
            let Some(qp) = self.qps.get(qpn).filter(|qp| qp.watched) else { continue };
            let in_flight = qp.core.in_flight();
            let held_up = qp.core.times_out_at(now) && self.paths.peer_is_held_up(qp);
            let patience = match (&self.paths.network, &qp.flow) {
                (Some(network), Some(flow)) => network.patience(flow),
                _ if held_up => Patience::Excused,
                _ => Patience::Full,
            };
            let deadline = qp.core.tick(now, patience, &mut self.resources);
            self.agenda.deadline = self.agenda.deadline.into_iter().chain(deadline).min();
            qp.watched = deadline.is_some();
            if qp.watched {
                self.agenda.watched.push(qpn);
            }
            if deadline == Some(now) || qp.core.in_flight() != in_flight {
                self.serve_qp(qpn);
            }
        }
        self.paths.links.nudge(now);
    }

    /// The ports or routes have changed.
    #[cold]
    pub fn follow_fabric(&mut self) {
        self.paths.links.outdate_hops();
        if self.paths.routes.refresh(&self.paths.daemon) {
            for qpn in self.qps.numbers() {
                let Some(qp) = self.qps.get(qpn) else { continue };
                qp.published.catch_up(&mut qp.core);
                self.paths.publish(qp);
                // Without a socket its packets are lost, and it times out.
                let _ = self.paths.follow_route(qp);
                self.serve_qp(qpn);
            }
        }
    }

    /// Puts a queue pair in the error state, as the program could.
    pub fn stop_qp(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get(qpn).filter(|qp| qp.core.state() != QpState::Reset) else {
            return;
        };
        let stopped = transport::Attributes { state: QpState::Error, ..*qp.core.attributes() };
        qp.core.modify(&stopped, &mut self.resources);
        self.serve_qp(qpn);
    }

    /// Delivers the events that the work has caused.
    #[cold]
    pub fn spread_news(&mut self) {
        while !self.resources.news.is_empty() {
            for news in std::mem::take(&mut self.resources.news) {
                match news {
                    News::Tell(event) => (self.sink)(event),
                    News::Qp(qpn, event) => {
                        for &cookie in self.qps.get(qpn).map_or(&[][..], |qp| &qp.cookies) {
                            (self.sink)(Event::Qp(cookie, event));
                        }
                    }
                    News::Overflow(cq) => {
                        let size = self.resources.cqs[cq.0 as usize].capacity();
                        self.break_cq(
                            cq,
                            &format!("it overflowed: all {size} entries were unpolled"),
                        );
                    }
                }
            }
        }
    }

    /// Fails a completion queue, and with it every queue pair that uses it.
    pub fn break_cq(&mut self, cq: Cq, cause: &str) {
        let Ok(queue) = self.resources.cq(cq) else { return };
        queue.broken = true;
        (self.sink)(Event::CqError(queue.cookie));
        crate::report("a completion queue has failed", cause);
        for qpn in self.qps.numbers() {
            let Some(qp) = self.qps.get(qpn) else { continue };
            let config = qp.core.config();
            if config.kind != QpKind::XrcReceive && [config.send_cq, config.recv_cq].contains(&cq) {
                qp.core.fail(
                    None,
                    "its completion queue has failed".to_owned(),
                    &mut self.resources,
                );
                self.serve_qp(qpn);
            }
        }
    }
}
