//! A shard: queues that are tied together, their ports, and the work that they need.

mod lifecycle;

use crate::agenda::Agenda;
use crate::causes;
use crate::common::Common;
use crate::error::Result;
use crate::events::Event;
use crate::host::{Host, Memory};
use crate::port::{Look, Port, Sent};
use crate::qp::QpTable;
use crate::queues::Queues;
use crate::resources::{Chore, News, Resources};
use crate::summary::Notes;
use protocol::Lane;
use shm::Withdrawn;
use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::Duration;
use transport::{Completion, Cq, QpKind, QpState, Slot, Status};
use wire::Qpn;

pub(crate) const INJECTED: &str = "a fault was injected";
/// A turn at a port takes in at most this many batches, if each is cut short.
const BATCHES_IN_A_TURN: u32 = 64;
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
    leftovers: Option<Box<Leftovers<H>>>,
    /// Someone will tick soon without being asked.
    is_ticking: bool,
    /// There has been a use for a tick since the last one.
    wants_tick: bool,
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
        };
        Self { queues, ports: Vec::new(), leftovers: None, is_ticking: false, wants_tick: false }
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
        for port in 0..self.ports.len() {
            worked |= self.take_turn(port, look);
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
        take(&mut self.wants_tick)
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
        queue.seems_empty = taken == 0 && wanted > 0;
        taken
    }

    /// Asks for one [`Event::Completion`], for the next completion.
    pub fn arm(&mut self, cq: Cq, solicited_only: bool) -> Result {
        self.queues.resources.arm(cq, solicited_only)
    }

    #[inline(always)]
    fn take_turn(&mut self, port: usize, look: Look) -> bool {
        self.queues.receiving_port = port;
        let mut batches = 0;
        while self.ports[port].1.receive(look, &mut self.queues) {
            while let Some(qpn) = self.queues.agenda.next_touched() {
                self.serve(qpn);
            }
            self.ports[port].1.finish_batch();
            batches += 1;
            if !take(&mut self.queues.has_put_off) || batches == BATCHES_IN_A_TURN {
                break;
            }
        }
        let mut worked = batches > 0;
        while let Some(qpn) = self.ports[port].1.next_in_line() {
            self.serve_in_turn(qpn, true);
            worked = true;
        }
        self.ports[port].1.end_turn();
        worked
    }

    #[inline(never)]
    fn resume_unfinished(&mut self) -> bool {
        let mut worked = false;
        for qpn in self.queues.agenda.take_unfinished() {
            if let Some(qp) = self.queues.qps.get(qpn) {
                qp.listing.note_resumed();
                worked |= self.serve_in_turn(qpn, false) != Sent::Paused;
            }
        }
        worked
    }

    /// Sends what a queue pair has due, and follows up on whatever has happened to it.
    #[inline(always)]
    pub(crate) fn serve(&mut self, qpn: Qpn) {
        self.serve_in_turn(qpn, false);
    }

    fn serve_in_turn(&mut self, qpn: Qpn, has_turn: bool) -> Sent {
        let has_doomed = self.queues.resources.common.doomed.has_any();
        let Some(mut qp) = self.queues.qps.get(qpn) else { return Sent::WhatItCould };
        qp.listing.note_served();
        if has_doomed || qp.held.is_some() || qp.core.has_news() {
            // A peer that gets a NAK must find the reason published.
            self.prepare(qpn);
            let Some(prepared) = self.queues.qps.get(qpn) else { return Sent::WhatItCould };
            qp = prepared;
        }
        let (port, agenda) = (&mut self.ports[qp.port].1, &mut self.queues.agenda);
        let sent =
            port.transmit(&mut qp.connection, &mut qp.core, &mut self.queues.resources, has_turn);
        if sent != Sent::WhatItCould {
            agenda.resume_later(qpn, &mut qp.listing);
        }
        if qp.core.needs_tick() {
            agenda.date_later(qpn, &mut qp.listing);
        }
        let owes_as_shown = qp.core.owes_replies() == qp.published.notes().owes_replies;
        if !owes_as_shown || qp.core.has_news() || qp.published.is_outdated(&qp.core) {
            self.follow_up(qpn);
        }
        sent
    }

    #[inline(never)]
    fn prepare(&mut self, qpn: Qpn) {
        let Queues { qps, resources, agenda, .. } = &mut self.queues;
        let Some(qp) = qps.get(qpn) else { return };
        if !qp.release_held(resources) {
            agenda.resume_later(qpn, &mut qp.listing);
        }
        if qp.held.as_ref().is_some_and(|held| !held.is_empty()) {
            agenda.date_later(qpn, &mut qp.listing);
        }
        let is_sending = qp.core.outstanding_sends() > 0 && qp.core.state() != QpState::Error;
        let doomed = &resources.common.doomed;
        if let Some(status) = (is_sending && doomed.has_any()).then(|| doomed.take(qpn)).flatten() {
            qp.core.fail(Some(status), INJECTED.to_owned(), resources);
        }
        self.follow_up(qpn);
    }

    #[cold]
    fn follow_up(&mut self, qpn: Qpn) {
        let Queues { qps, resources, .. } = &mut self.queues;
        let Some(qp) = qps.get(qpn) else { return };
        let port = &mut self.ports[qp.port].1;
        let starvation = qp.core.take_starvation().or(qp.held.as_ref().map(|_| qp.shared_queue()));
        if let Some(shared) = starvation
            && !replace(&mut qp.is_starving, true)
            && let Some(queue) = shared.and_then(|srq| resources.srqs.get_mut(srq.0))
        {
            queue.starving.push_back(qpn);
        }

        let (failure, shown) = (qp.core.take_failure(), qp.published.notes());
        let has_short_receive = failure.as_ref().is_some_and(|failure| {
            failure.request.is_none() && failure.status == Some(Status::LocalLength)
        });
        let notes = Notes {
            owes_replies: qp.core.owes_replies(),
            pauses: qp.held.as_ref().is_some_and(|held| !held.is_empty()),
            had_short_receive: has_short_receive
                || shown.had_short_receive && qp.core.state() == QpState::Error,
            ..shown
        };
        if notes != shown {
            qp.published.set_notes(notes);
        }
        if notes.pauses != shown.pauses {
            port.note_pause(notes.pauses);
        }
        if qp.published.is_outdated(&qp.core) {
            qp.published.show(&qp.core);
            if qp.core.state() == QpState::Error {
                // Its loans end. Nobody need wait, since a borrower checks again after its copy.
                port.revoke(Withdrawn::Qp(qpn), &mut Vec::new());
            }
        }
        if let Some(failure) = failure {
            let finding = port.explain(&mut qp.connection, &qp.core, &failure);
            resources.common.host.report(&causes::describe(qpn, &failure, finding));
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

    /// The lock is about to be let go: delivers the events that the work has caused.
    #[inline(always)]
    pub(crate) fn leave(&mut self) -> Option<Box<Leftovers<H>>> {
        if !self.queues.resources.news.is_empty() {
            self.spread_news();
        }
        let mut wants_tick = self.queues.agenda.needs_tick();
        self.ports().for_each(|(_, port)| wants_tick |= port.leave());
        self.wants_tick |= wants_tick;
        if wants_tick && !replace(&mut self.is_ticking, true) {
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
