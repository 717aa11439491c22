//! Which of a shard's queue pairs need looking after, and when.
//!
//! The data path reads no clock. It lists a queue pair as *undated*, and the next tick gives it a
//! place in the one table of deadlines.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::time::Duration;
use wire::Qpn;

/// Where one queue pair stands in the agenda.
#[derive(Debug, Default)]
pub struct Listing {
    is_touched: bool,
    is_unfinished: bool,
    is_undated: bool,
    deadline: Option<Duration>,
}

impl Listing {
    /// Whether a packet has reached it since it was last served.
    #[inline(always)]
    pub fn is_touched(&self) -> bool {
        self.is_touched
    }

    #[inline(always)]
    pub fn note_served(&mut self) {
        self.is_touched = false;
    }

    pub fn note_resumed(&mut self) {
        self.is_unfinished = false;
    }

    pub fn note_ticked(&mut self, now: Duration) {
        self.is_undated = false;
        self.deadline.take_if(|deadline| *deadline <= now);
    }
}

#[derive(Debug, Default)]
pub struct Agenda {
    /// Those that the current batch of packets has reached.
    touched: Vec<Qpn>,
    /// Those that go on sending at the next turn.
    unfinished: Vec<Qpn>,
    undated: Vec<Qpn>,
    /// A deadline may be too early, since progress does not move it.
    deadlines: BTreeSet<(Duration, Qpn)>,
}

impl Agenda {
    #[inline(always)]
    pub fn touch(&mut self, qpn: Qpn, listing: &mut Listing) {
        if !replace(&mut listing.is_touched, true) {
            self.touched.push(qpn);
        }
    }

    #[inline(always)]
    pub fn next_touched(&mut self) -> Option<Qpn> {
        self.touched.pop()
    }

    pub fn resume_later(&mut self, qpn: Qpn, listing: &mut Listing) {
        if !replace(&mut listing.is_unfinished, true) {
            self.unfinished.push(qpn);
        }
    }

    #[inline(always)]
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// The first goes last, so that each in turn gets the port's whole share of the lock.
    pub fn take_unfinished(&mut self) -> Vec<Qpn> {
        let first = usize::from(self.has_unfinished());
        self.unfinished.rotate_left(first);
        take(&mut self.unfinished)
    }

    #[inline(always)]
    pub fn date_later(&mut self, qpn: Qpn, listing: &mut Listing) {
        if !replace(&mut listing.is_undated, true) {
            self.undated.push(qpn);
        }
    }

    /// Whether something has started that only a tick can date or retry.
    #[inline(always)]
    pub fn needs_tick(&self) -> bool {
        !self.undated.is_empty() || self.has_unfinished()
    }

    /// The queue pairs whose timers a tick at `now` has to look at.
    pub fn take_due(&mut self, now: Duration) -> Vec<Qpn> {
        let mut due = take(&mut self.undated);
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            due.extend(self.deadlines.pop_first().map(|(_, qpn)| qpn));
        }
        due
    }

    pub fn schedule(&mut self, qpn: Qpn, listing: &mut Listing, deadline: Duration) {
        if listing.deadline.is_none_or(|earlier| deadline < earlier) {
            self.cancel(qpn, listing);
            self.deadlines.insert((*listing.deadline.insert(deadline), qpn));
        }
    }

    pub fn cancel(&mut self, qpn: Qpn, listing: &mut Listing) {
        if let Some(deadline) = listing.deadline.take() {
            self.deadlines.remove(&(deadline, qpn));
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn absorb(&mut self, other: &mut Self) {
        self.unfinished.append(&mut other.unfinished);
        self.undated.append(&mut other.undated);
        self.deadlines.append(&mut other.deadlines);
    }
}
