//! The data path's verbs: posting, polling and arming.

use crate::device::{Locked, State};
use crate::direct::pace::Look;
use crate::resources::Resources;
use crate::{Adapter, Result};
use os::courtesy::{Courtesy, Taker};
use shm::Attention;
use std::time::Duration;
use transport::{Completion, Cq, QpKind, SendRequest, Sge, Slot, Srq};
use wire::Qpn;

/// A program that keeps finding completions waiting still lets packets in this often.
const POLLS_BETWEEN_TURNS: u32 = 128;
/// A program that polls in vain this often in a row has posted all that it can.
const POLLS_OF_A_WAIT: u32 = 8;
/// A program that has armed a queue and then polls in vain this often is not about to sleep.
const POLLS_AFTER_ARMING: u32 = 64;

/// Sleeping and being woken costs about this much, so an event is waited for this long first.
const SHORT_WAIT: Duration = Duration::from_micros(20);
/// After this many long waits in a row, only every so many-th is tried as a short one.
const LONG_WAITS: u32 = 8;

/// How the program has been polling.
#[derive(Debug, Default)]
pub struct Polling {
    /// Polls in a row that found nothing to do.
    idle: u32,
    courtesy: Courtesy,
    since_turn: u32,
    vain_since_arming: u32,
    /// How many waits for an event have found none in time, in a row.
    long_waits: u32,
    /// The last one found its event, so the program will be back to wait, and to work, again.
    waits_briefly: bool,
}

impl Polling {
    /// How many idle polls go by before the thread offers its CPU to others.
    #[inline(always)]
    fn patience(&self) -> u32 {
        match self.courtesy.last_taker {
            Taker::Nobody => 256,
            Taker::Polite => 0,
            Taker::Greedy => 4096,
        }
    }

    /// Whether a program that has polled just now is likely to poll again.
    pub fn can_be_relied_on(&self, resources: &Resources) -> bool {
        resources.armed_cqs == 0
            || self.waits_briefly
            || self.vain_since_arming >= POLLS_AFTER_ARMING
    }
}

/// Posts requests to one send queue. They start when it is dropped.
pub struct Sender<'a> {
    state: Locked<'a>,
    qpn: Qpn,
}

impl Sender<'_> {
    #[inline(always)]
    pub fn post(&mut self, request: SendRequest, sges: &[Sge]) -> Result {
        let state = &mut *self.state;
        Ok(state.qps.named(self.qpn)?.core.post_send(request, sges, &mut state.resources)?)
    }

    /// Whether `post` would take the request after `earlier` others. Checking a whole list first
    /// makes posting it all or nothing.
    #[inline(always)]
    pub fn check(&mut self, request: &SendRequest, sges: &[Sge], earlier: u32) -> Result {
        self.state.qps.named(self.qpn)?.core.check_send(request, sges, earlier)?;
        Ok(())
    }
}

impl Drop for Sender<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.state.polling.idle = 0;
        self.state.serve_qp(self.qpn);
    }
}

/// Posts receives to one queue.
pub struct Receiver<'a> {
    state: Locked<'a>,
    queue: ReceiveTarget,
}

impl Receiver<'_> {
    #[inline(always)]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result {
        match self.queue {
            ReceiveTarget::Own(qpn) => self.state.post_own_receive(qpn, id, sges),
            ReceiveTarget::Shared(srq) => self.state.post_shared_receive(srq, id, sges),
        }
    }
}

#[derive(Clone, Copy)]
enum ReceiveTarget {
    Own(Qpn),
    Shared(Srq),
}

impl Adapter {
    #[inline(always)]
    pub fn sender(&self, qpn: Qpn) -> Sender<'_> {
        Sender { state: self.lock(), qpn }
    }

    #[inline(always)]
    pub fn receiver(&self, qpn: Qpn) -> Receiver<'_> {
        Receiver { state: self.lock(), queue: ReceiveTarget::Own(qpn) }
    }

    #[inline(always)]
    pub fn shared_receiver(&self, srq: Srq) -> Receiver<'_> {
        Receiver { state: self.lock(), queue: ReceiveTarget::Shared(srq) }
    }

    /// Hands at most `wanted` completions, each with its timestamp, to `take`; returns how many.
    #[inline(always)]
    pub fn poll(
        &self,
        cq: Cq,
        wanted: usize,
        mut take: impl FnMut(&Completion, u64),
    ) -> Result<usize> {
        let mut locked = self.lock();
        let state = &mut *locked;
        state.polling.since_turn += 1;
        let starved = state.resources.cq(cq)?.len() < wanted;
        let worked =
            (starved || state.polling.since_turn > POLLS_BETWEEN_TURNS) && state.take_turn();

        let Resources { cqs, srqs, .. } = &mut state.resources;
        let (queue, mut taken) = (&mut cqs[cq.0 as usize], 0);
        while taken < wanted
            && let Some(entry) = queue.front()
        {
            take(&entry.completion, entry.timestamp);
            match entry.completion.slot {
                Slot::SharedReceive(srq) => srqs[srq.0 as usize].receives.release(),
                slot if let Some(qp) = state.qps.get(entry.completion.qp) => qp.core.release(slot),
                _ => {}
            }
            queue.pop();
            taken += 1;
        }
        queue.seems_empty = taken == 0 && wanted > 0;

        let polling = &mut state.polling;
        if taken > 0 || worked {
            polling.idle = 0;
        } else {
            polling.idle += 1;
            polling.vain_since_arming = polling.vain_since_arming.saturating_add(1);
            if polling.idle == POLLS_OF_A_WAIT {
                state.paths.links.iter_mut().for_each(|link| link.outbox.await_consumer());
            }
            if polling.idle > polling.patience() || self.is_contended() {
                self.stand_back(locked);
            }
        }
        Ok(taken)
    }

    #[cold]
    fn stand_back(&self, mut state: Locked<'_>) {
        state.paths.links.nudge(os::thread::now());
        let mut courtesy = state.polling.courtesy;
        drop(state);
        courtesy.offer_cpu();
        let polling = &mut self.lock().polling;
        (polling.idle, polling.courtesy) = (0, courtesy);
    }

    /// Asks for one [`Event::Completion`](crate::Event::Completion), for the next completion.
    pub fn arm(&self, cq: Cq, solicited_only: bool) -> Result {
        let state = &mut *self.lock();
        state.resources.arm(cq, solicited_only)?;
        if !state.polling.waits_briefly {
            state.stop_relying_on_polls();
        }
        Ok(())
    }

    /// For a thread that is about to sleep until `has_event`: does the device's work for a moment
    /// first, which spares an event that comes soon two wake-ups.
    pub fn wait_briefly(&self, has_event: impl Fn() -> bool) {
        let long_waits = self.lock().polling.long_waits;
        let is_worth_trying = long_waits < LONG_WAITS || long_waits.is_multiple_of(LONG_WAITS);
        let until = os::thread::now() + SHORT_WAIT;
        while is_worth_trying && os::thread::now() < until {
            let worked = self.lock().take_turn();
            if has_event() {
                let polling = &mut self.lock().polling;
                (polling.long_waits, polling.waits_briefly) = (0, true);
                return;
            } else if !worked {
                rustix::thread::sched_yield();
            }
        }
        let mut state = self.lock();
        (state.polling.long_waits, state.polling.waits_briefly) =
            (long_waits.wrapping_add(1), false);
        state.stop_relying_on_polls();
    }
}

impl State {
    /// Does the device's work on the program's thread.
    #[inline(always)]
    fn take_turn(&mut self) -> bool {
        self.polling.since_turn = 0;
        if self.pulse.note_poll() {
            self.tick();
        }
        self.progress(Look::Passing)
    }

    fn stop_relying_on_polls(&mut self) {
        self.polling.vain_since_arming = 0;
        if self.home.board.attention() == Attention::Polled {
            self.home.board.set_attention(Attention::Asleep);
            if self.paths.network.is_some() {
                // Other hosts cannot ring, so the engine must start listening to the socket.
                self.home.doorbell.ring();
            }
            self.catch_up();
        }
    }

    #[inline(always)]
    fn post_own_receive(&mut self, qpn: Qpn, id: u64, sges: &[Sge]) -> Result {
        let mut qp = self.qps.named(qpn)?;
        if qp.core.receive_queue().posted() == 0 && qp.core.config().kind != QpKind::Rc {
            // What came while the queue was empty is lost, however late the engine gets to it.
            self.catch_up();
            qp = self.qps.named(qpn)?;
        }
        qp.core.post_receive(id, sges, &mut self.resources)?;
        if qp.starving {
            self.end_starvation(qpn);
        }
        Ok(())
    }

    #[inline(always)]
    fn post_shared_receive(&mut self, srq: Srq, id: u64, sges: &[Sge]) -> Result {
        self.resources.srq(srq)?.receives.post(id, sges)?;
        while let Some(qpn) = self.resources.srq(srq)?.starving.pop_front()
            && !self.end_starvation(qpn)
        {}
        Ok(())
    }

    /// Tells the queue pair's peer to send again. Returns false if it was not waiting after all.
    #[cold]
    fn end_starvation(&mut self, qpn: Qpn) -> bool {
        let Some(qp) = self.qps.get(qpn).filter(|qp| qp.starving) else { return false };
        let receives = qp.core.state().receives();
        (qp.starving, qp.owes_ready) = (false, receives);
        self.serve_qp(qpn);
        receives
    }
}
