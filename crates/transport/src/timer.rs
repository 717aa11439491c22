//! Retries: after silence, after a gap, and after "receiver not ready".
//!
//! The data path reads no clock. It only notes that something happened, and the next tick dates it.

use crate::{Device, QueuePair, Status};
use std::time::Duration;
use wire::packet::RnrDelay;

const ENDLESS_RNR_RETRIES: u8 = 7;

/// How to take the peer's silence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// The peer has not had the chance to answer: its silence costs nothing.
    Excused,
    /// Wait out the QP's timeout.
    Full,
    /// The path loses packets, so send again after this long without using up a retry.
    ProbeAfter(Duration),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Wait {
    /// For an answer, since some time after the last tick.
    #[default]
    Undated,
    Answer {
        since: Duration,
        probe_at: Option<Duration>,
    },
    Receiver {
        delay: Duration,
        until: Option<Duration>,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Timer {
    wait: Wait,
    retries: u8,
    rnr_retries: u8,
    /// A gap has been acted on, and further signs of it are to be ignored.
    recovering: bool,
}

impl Timer {
    #[inline]
    pub fn note_progress(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub fn awaits_receiver(&self) -> bool {
        matches!(self.wait, Wait::Receiver { .. })
    }
}

impl QueuePair {
    #[inline]
    pub fn needs_tick(&self) -> bool {
        self.in_flight() > 0 || self.requester.timer.awaits_receiver()
    }

    /// Whether a tick at `now` would use up a retry, unless the peer is excused.
    pub fn times_out_at(&self, now: Duration) -> bool {
        matches!(self.requester.timer.wait, Wait::Answer { since, .. } if now >= since + self.timeout())
    }

    fn timeout(&self) -> Duration {
        Duration::from_nanos(4096 << self.attributes.timeout)
    }

    /// Lets time pass, and returns when to call again at the latest. `now` never goes back.
    pub fn tick(
        &mut self,
        now: Duration,
        patience: Patience,
        device: &mut impl Device,
    ) -> Option<Duration> {
        if let Wait::Receiver { delay, until } = &mut self.requester.timer.wait {
            let until = *until.get_or_insert(now + *delay);
            if now < until {
                return Some(until);
            }
            self.requester.timer.wait = Wait::Undated;
            return Some(now);
        }
        // A timeout of 0 means for ever.
        if self.in_flight() == 0 || self.attributes.timeout == 0 {
            return None;
        }
        let timeout = self.timeout();
        let probe_delay = match patience {
            Patience::ProbeAfter(delay) if self.attributes.retry_cnt > 0 => Some(delay),
            _ => None,
        };
        let (since, mut probe_at) = match self.requester.timer.wait {
            Wait::Answer { since, probe_at } if patience != Patience::Excused => (since, probe_at),
            _ => (now, probe_delay.map(|delay| now + delay)),
        };
        if now >= since + timeout {
            self.requester.feedback.silent = true;
            self.retry(device);
            return Some(now);
        }
        if probe_at.is_some_and(|due| now >= due) {
            self.requester.feedback.silent = true;
            self.requester.rewind();
            probe_at = Some(now + (now - since));
        }
        self.requester.timer.wait = Wait::Answer { since, probe_at };
        Some(probe_at.map_or(since + timeout, |due| due.min(since + timeout)))
    }

    /// The peer has said that it now has a receive: the wait is cut short, and not counted.
    pub fn receiver_is_ready(&mut self) {
        let timer = &mut self.requester.timer;
        if timer.awaits_receiver() {
            timer.wait = Wait::Undated;
            timer.rnr_retries = timer.rnr_retries.saturating_sub(1);
        }
    }

    /// A packet has been lent. If the peer cannot fetch it, its NAK is to use up no retry.
    pub fn excuse_next_gap(&mut self) {
        self.requester.gap_is_excused = true;
    }

    pub(crate) fn await_receiver(&mut self, delay: RnrDelay, device: &mut impl Device) {
        let (timer, allowed) = (&mut self.requester.timer, self.attributes.rnr_retry);
        if timer.awaits_receiver() {
            return;
        }
        if allowed != ENDLESS_RNR_RETRIES {
            if timer.rnr_retries >= allowed {
                let cause = format!("the peer has no receive posted, and rnr_retry is {allowed}");
                return self.fail_request(Status::RnrRetryExceeded, cause, device);
            }
            timer.rnr_retries += 1;
        }
        // The peer is there, so earlier silences are forgiven.
        (timer.retries, timer.recovering) = (0, false);
        timer.wait = Wait::Receiver { delay: delay.duration(), until: None };
        self.requester.rewind();
    }

    /// A request or a response was lost.
    pub(crate) fn recover_from_gap(&mut self, device: &mut impl Device) {
        if !self.requester.timer.recovering && !self.requester.timer.awaits_receiver() {
            self.requester.timer.recovering = true;
            self.requester.feedback.lost = true;
            self.retry(device);
        }
    }

    fn retry(&mut self, device: &mut impl Device) {
        let (timer, allowed) = (&mut self.requester.timer, self.attributes.retry_cnt);
        if timer.retries >= allowed {
            let (peer, psn) = (self.attributes.dest_qp, self.requester.unacknowledged);
            let cause = format!("QP {peer} did not acknowledge PSN {psn} in {} tries", allowed + 1);
            return self.fail_request(Status::RetryExceeded, cause, device);
        }
        timer.retries += 1;
        timer.wait = Wait::Undated;
        self.requester.rewind();
    }
}
