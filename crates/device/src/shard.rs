//! A shard: queues that are tied together, their ports, and the work that they need.

mod lifecycle;

use crate::agenda::Agenda;
use crate::common::Common;
use crate::error::Result;
use crate::events::Event;
use crate::host::{Host, Memory};
use crate::port::{Allowance, Look, Port, Sent};
use crate::qp::QpTable;
use crate::queues::Queues;
use crate::resources::{Chore, News, Resources};
use protocol::Lane;
use protocol::xrc::{Change, Request};
use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::Duration;
use transport::{Completion, Cq, QpEvent, QpKind, Slot};
use wire::Qpn;

/// This many turns empty a ring, so a peer that keeps sending cannot hold a verb up.
const TURNS_TO_CATCH_UP: u32 = 8;

/// What is left to do once the shard's lock has been let go.
pub(crate) struct Leftovers<H: Host> {
    pub revocations: Vec<<H::Port as Port>::Revocation>,
    pub chores: Vec<Chore>,
}

pub struct Shard<H: Host> {
    pub(crate) queues: Queues<H>,
    ports: Vec<(Lane, H::Port)>,
    gathers_packets: bool,
    leftovers: Option<Box<Leftovers<H>>>,
    /// Someone will tick soon without being asked.
    is_ticking: bool,
    /// A tick has had something to do since anyone asked.
    has_used_tick: bool,
}

impl<H: Host> Shard<H> {
    pub(crate) fn new(common: Arc<Common<H>>, lane: Lane) -> Self {
        let queues = Queues {
            qps: QpTable::default(),
            resources: Resources::new(common, lane),
            agenda: Agenda::default(),
            groups: BTreeMap::new(),
            receiving_port: 0,
            has_put_off: false,
            allowance: Allowance::FULL,
        };
        Self {
            queues,
            ports: Vec::new(),
            gathers_packets: false,
            leftovers: None,
            is_ticking: false,
            has_used_tick: false,
        }
    }

    /// The lane that stands for all of its own, or [`Lane::COUNT`] for the shard that has none.
    #[inline(always)]
    pub fn lane(&self) -> Lane {
        self.queues.resources.lane
    }

    #[inline(always)]
    pub fn ports(&mut self) -> impl Iterator<Item = (Lane, &mut H::Port)> {
        self.ports.iter_mut().map(|(lane, port)| (*lane, port))
    }

    /// Does a bounded amount of whatever is waiting. Returns whether there was any.
    #[inline(always)]
    pub fn progress(&mut self, look: Look) -> bool {
        self.queues.resources.memory.begin_batch();
        let mut worked = false;
        for (number, (_, port)) in self.ports.iter_mut().enumerate() {
            self.queues.receiving_port = number;
            worked |= self.queues.take_turn(port, look);
        }
        worked | (self.queues.agenda.has_unfinished() && self.resume_unfinished())
    }

    /// Does work that the program is not waiting for, so that it may have unmapped its buffers.
    pub fn unattended<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let before = replace(&mut self.queues.resources.is_unattended, true);
        let result = work(self);
        self.queues.resources.is_unattended = before;
        result
    }

    /// Takes in all that has been sent so far, so that a verb acts after it, as on hardware.
    #[inline(never)]
    pub fn catch_up(&mut self) {
        self.unattended(|shard| (0..TURNS_TO_CATCH_UP).all(|_| shard.progress(Look::Thorough)));
    }

    /// Lets the timers run. Returns how many it has looked at.
    #[inline(never)]
    pub fn tick(&mut self, now: Duration) -> usize {
        // An answer that has come must not be taken for silence.
        self.progress(Look::Thorough);
        self.has_used_tick |= self.needs_tick();
        let due = self.queues.agenda.take_due(now);
        due.iter().for_each(|&qpn| self.tick_qp(qpn, now));
        self.ports().for_each(|(_, port)| port.tick(now));
        due.len()
    }

    /// When a tick is due, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.queues.agenda.next_deadline()
    }

    /// Whether there has been a use for a tick since this was last asked.
    pub fn take_wish_for_tick(&mut self) -> bool {
        take(&mut self.has_used_tick) || self.needs_tick()
    }

    /// While it is not, the first use for a tick calls [`Host::request_tick`].
    pub fn set_ticking(&mut self, is_ticking: bool) {
        self.is_ticking = is_ticking;
    }

    pub fn has_armed_cqs(&self) -> bool {
        self.queues.resources.armed_cqs > 0
    }

    pub fn has_unpolled_completions(&self) -> bool {
        self.queues.resources.cqs.iter().any(|(_, queue)| queue.len() > 0)
    }

    #[inline(always)]
    pub fn unpolled(&mut self, cq: Cq) -> Result<usize> {
        Ok(self.queues.resources.cq(cq)?.len())
    }

    /// Hands at most `wanted` completions, each with its timestamp, to `take`; returns how many.
    #[inline(always)]
    pub fn poll(&mut self, cq: Cq, wanted: usize, mut take: impl FnMut(&Completion, u64)) -> usize {
        let Queues { qps, resources: Resources { cqs, srqs, .. }, .. } = &mut self.queues;
        let Some(queue) = cqs.get_mut(cq.0) else { return 0 };
        let mut taken = 0;
        while taken < wanted
            && let Some(entry) = queue.front()
        {
            take(&entry.completion, entry.timestamp);
            match entry.completion.slot {
                Slot::SharedReceive(srq) if let Some(queue) = srqs.get_mut(srq.0) => {
                    queue.receives.release()
                }
                slot if let Some(qp) = qps.get(entry.completion.qp) => qp.core.release(slot),
                _ => {}
            }
            queue.pop();
            taken += 1;
        }
        if queue.is_reminding && queue.front().is_none() {
            self.queues.resources.end_reminder(cq);
        }
        taken
    }

    /// Asks for one [`Event::Completion`], once a completion is unpolled.
    pub fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result {
        self.queues.resources.arm(cq, solicited_only)
    }

    #[inline(never)]
    fn resume_unfinished(&mut self) -> bool {
        let mut worked = false;
        for qpn in self.queues.agenda.take_unfinished() {
            if let Some(qp) = self.queues.qps.get(qpn) {
                qp.listing.note_resumed();
                let qp_port = qp.port;
                worked |= self.queues.serve(&mut self.ports[qp_port].1, qpn, false) != Sent::Paused;
            }
        }
        worked
    }

    /// Sends what a queue pair has due, and follows up on whatever has happened to it.
    #[inline(always)]
    pub(crate) fn serve(&mut self, qpn: Qpn) {
        let number = match self.ports.len() {
            1 => Some(0),
            _ => self.queues.qps.get(qpn).map(|qp| qp.port),
        };
        if let Some((_, port)) = number.and_then(|number| self.ports.get_mut(number)) {
            self.queues.serve(port, qpn, false);
        }
    }

    /// A receive has been posted for the queue pair. Returns whether it was waiting for one.
    #[cold]
    pub(crate) fn end_starvation(&mut self, qpn: Qpn) -> bool {
        let Some(qp) = self.queues.qps.get(qpn) else { return false };
        if !take(&mut qp.is_starving) || !qp.core.state().receives() {
            return false;
        }
        let is_waiting = qp.held.as_ref().is_none_or(|held| !held.is_empty());
        self.serve(qpn);
        if let Some(qp) =
            self.queues.qps.get(qpn).filter(|qp| qp.core.config().kind.service().is_reliable())
        {
            self.ports[qp.port].1.announce_receive(&mut qp.connection);
        }
        is_waiting
    }

    fn tick_qp(&mut self, qpn: Qpn, now: Duration) {
        let Queues { qps, resources, agenda, .. } = &mut self.queues;
        let Some(qp) = qps.get(qpn) else { return };
        qp.listing.note_ticked(now);
        let in_flight = qp.core.in_flight();
        let patience = self.ports[qp.port].1.patience(&mut qp.connection, &qp.core, now);
        let retry = qp.core.tick(now, patience, resources);
        let deadline =
            retry.into_iter().chain(qp.held.as_mut().and_then(|held| held.tick(now))).min();
        if let Some(deadline) = deadline.filter(|&deadline| deadline > now) {
            agenda.schedule(qpn, &mut qp.listing, deadline);
        }
        if deadline == Some(now) || qp.core.in_flight() != in_flight {
            self.serve(qpn);
        }
    }

    fn needs_tick(&self) -> bool {
        self.queues.agenda.needs_tick() || self.ports.iter().any(|(_, port)| port.needs_tick())
    }

    /// The lock has just been taken.
    #[inline(always)]
    pub(crate) fn enter(&mut self) {
        self.queues.resources.memory.begin_batch();
        self.queues.allowance = Allowance::FULL;
    }

    /// Whether [`leave`](Self::leave) may have anything to do.
    #[inline(always)]
    pub(crate) fn has_loose_ends(&self) -> bool {
        !self.is_ticking
            || self.gathers_packets
            || !self.queues.resources.news.is_empty()
            || self.leftovers.is_some()
    }

    /// The lock is about to be let go: delivers the events that the work has caused.
    #[inline(always)]
    pub(crate) fn leave(&mut self) -> Option<Box<Leftovers<H>>> {
        if !self.queues.resources.news.is_empty() {
            self.spread_news();
        }
        self.ports().for_each(|(_, port)| port.leave());
        if !self.is_ticking && self.needs_tick() {
            self.is_ticking = true;
            self.queues.resources.common.host.request_tick(self.queues.resources.lane);
        }
        self.leftovers.take()
    }

    #[cold]
    pub(crate) fn spread_news(&mut self) {
        let common = self.queues.resources.common.clone();
        while !self.queues.resources.news.is_empty() {
            for news in take(&mut self.queues.resources.news) {
                match news {
                    News::Tell(event) => common.host.raise(event),
                    // Every copy drains by itself.
                    News::Qp(qpn, event) if qpn.is_shared() && event != QpEvent::Drained => {
                        let request = Request::Change(qpn, Change::Event(event));
                        self.leftovers().chores.push(Chore::Share(request))
                    }
                    News::Qp(qpn, event) => {
                        let cookies = self.queues.qps.get(qpn).map_or(&[][..], |qp| &qp.cookies);
                        cookies
                            .iter()
                            .for_each(|&cookie| common.host.raise(Event::Qp(cookie, event)));
                    }
                    News::Overflow(cq) => {
                        let size = self.queues.resources.cq(cq).map_or(0, |queue| queue.capacity());
                        self.break_cq(
                            cq,
                            &format!("it overflowed: all {size} entries were unpolled"),
                        );
                    }
                    News::Chore(chore) => self.leftovers().chores.push(chore),
                }
            }
        }
    }

    fn leftovers(&mut self) -> &mut Leftovers<H> {
        let empty = || Box::new(Leftovers { revocations: Vec::new(), chores: Vec::new() });
        self.leftovers.get_or_insert_with(empty)
    }

    /// Fails a completion queue, and with it every queue pair that uses it.
    pub(crate) fn break_cq(&mut self, cq: Cq, cause: &str) {
        let Resources { cqs, common, .. } = &mut self.queues.resources;
        let Some(queue) = cqs.get_mut(cq.0) else { return };
        queue.broken = true;
        common.host.raise(Event::CqError(queue.cookie));
        common.host.report(&format!("a completion queue has failed: {cause}"));
        let users = self.queues.qps.find(|qp| {
            let config = qp.config();
            config.kind != QpKind::XrcReceive && [config.send_cq, config.recv_cq].contains(&cq)
        });
        users.into_iter().for_each(|qpn| self.break_qp(qpn, "its completion queue has failed"));
    }

    pub(crate) fn break_qp(&mut self, qpn: Qpn, cause: &str) {
        if let Some(qp) = self.queues.qps.get(qpn) {
            qp.published.follow_cursor(&mut qp.core);
            qp.core.fail(None, cause.to_owned(), &mut self.queues.resources);
            self.serve(qpn);
        }
    }
}
