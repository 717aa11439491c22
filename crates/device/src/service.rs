//! A port's turn: its packets come in, and the queue pairs that they reach are served.

use crate::causes;
use crate::host::Host;
use crate::port::{Look, Port, Sent};
use crate::queues::Queues;
use crate::resources::{Chore, News};
use crate::summary::Notes;
use protocol::xrc::Request;
use shm::Withdrawn;
use std::mem::{replace, take};
use transport::{QpState, Status};
use wire::Qpn;

pub const INJECTED: &str = "a fault was injected";
/// A turn takes in at most this many batches, if each is cut short.
const BATCHES_IN_A_TURN: u32 = 64;

impl<H: Host> Queues<H> {
    /// Returns whether there was any work.
    #[inline(always)]
    pub fn take_turn(&mut self, port: &mut H::Port, look: Look) -> bool {
        let mut batches = 0;
        while port.receive(look, self) {
            while let Some(qpn) = self.agenda.next_touched() {
                self.serve(port, qpn, false);
            }
            port.finish_batch();
            batches += 1;
            if !take(&mut self.has_put_off) || batches == BATCHES_IN_A_TURN {
                break;
            }
        }
        let mut worked = batches > 0;
        while !self.allowance.is_spent()
            && let Some(qpn) = port.next_in_line()
        {
            self.serve(port, qpn, true);
            worked = true;
        }
        port.end_turn();
        worked
    }

    /// Sends what a queue pair of this port has due, and follows up on whatever has happened to it.
    pub fn serve(&mut self, port: &mut H::Port, qpn: Qpn, has_turn: bool) -> Sent {
        let has_doomed = self.resources.common.doomed.has_any();
        let Some(mut qp) = self.qps.get(qpn) else { return Sent::WhatItCould };
        qp.listing.note_served();
        if has_doomed || qp.held.is_some() || qp.core.has_news() {
            // A peer that gets a NAK must find the reason published.
            self.prepare(port, qpn);
            let Some(prepared) = self.qps.get(qpn) else { return Sent::WhatItCould };
            qp = prepared;
        }
        let (turn, agenda) = ((&mut self.allowance, has_turn), &mut self.agenda);
        let sent = port.transmit(&mut qp.connection, &mut qp.core, &mut self.resources, turn);
        if sent != Sent::WhatItCould {
            agenda.resume_later(qpn, &mut qp.listing);
        }
        if qp.core.needs_tick() {
            agenda.date_later(qpn, &mut qp.listing);
        }
        let owes_as_shown = qp.core.owes_replies() == qp.published.notes().owes_replies;
        if !owes_as_shown || qp.core.has_news() || qp.published.is_outdated(&qp.core) {
            self.follow_up(port, qpn);
        }
        sent
    }

    #[inline(never)]
    fn prepare(&mut self, port: &mut H::Port, qpn: Qpn) {
        let Self { qps, resources, agenda, .. } = self;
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
        self.follow_up(port, qpn);
    }

    #[cold]
    fn follow_up(&mut self, port: &mut H::Port, qpn: Qpn) {
        let Self { qps, resources, .. } = self;
        let Some(qp) = qps.get(qpn) else { return };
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
            if qpn.is_shared() {
                qp.published.note_shared_failure();
                resources.news.push(News::Chore(Chore::Share(Request::Fail(qpn))));
            }
            let finding = port.explain(&mut qp.connection, &qp.core, &failure);
            resources.common.host.report(&causes::describe(qpn, &failure, finding));
        }
    }
}
