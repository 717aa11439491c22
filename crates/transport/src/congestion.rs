//! A congestion window, shared by the queue pairs that send to one host.
//!
//! RC goes back to the first lost packet and sends everything again, so loss is dear. The window
//! doubles each round trip until the first loss, then grows by one and halves on loss.

use std::time::Duration;

const SMALLEST: u32 = 2;
const INITIAL: u32 = 32;
/// A large window opens in steps of this, because packets cost less in whole trains.
const QUANTUM: u32 = 16;
const SHORTEST_PROBE: Duration = Duration::from_micros(500);
const LONGEST_PROBE: Duration = Duration::from_secs(1);

/// What has become of a queue pair's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    pub acknowledged: u32,
    /// The peer reported a gap.
    pub lost: bool,
    /// The peer said nothing for too long.
    pub silent: bool,
}

impl Feedback {
    #[inline]
    pub(crate) fn acknowledge(&mut self, packets: u32) {
        self.acknowledged = self.acknowledged.saturating_add(packets);
    }
}

/// All sizes count packets.
#[derive(Debug)]
pub struct CongestionWindow {
    size: u32,
    largest: u32,
    threshold: u32,
    /// Acknowledgements not yet turned into growth.
    credit: u32,
    launched: u64,
    landed: u64,
    /// Losses among the packets launched before this have been paid for.
    recovered_at: u64,
    /// The size and threshold before the latest cut, if mere silence caused it.
    before_silence: Option<(u32, u32)>,
    /// The packet whose round trip is being timed, and when it left.
    timed: Option<(u64, Duration)>,
    round_trip: Duration,
    probe_delay: Duration,
}

impl CongestionWindow {
    pub fn new(largest: u32) -> Self {
        Self {
            size: INITIAL.min(largest),
            largest,
            threshold: largest,
            credit: 0,
            launched: 0,
            landed: 0,
            recovered_at: 0,
            before_silence: None,
            timed: None,
            round_trip: Duration::ZERO,
            probe_delay: 8 * SHORTEST_PROBE,
        }
    }

    /// How many more packets may be put in flight.
    pub fn room(&self) -> u32 {
        let room = self.size.saturating_sub((self.launched - self.landed) as u32);
        if self.size >= 8 * QUANTUM { room - room % QUANTUM } else { room }
    }

    /// For [`Patience::ProbeAfter`](crate::Patience::ProbeAfter).
    pub fn probe_delay(&self) -> Duration {
        self.probe_delay
    }

    pub fn launch(&mut self, packets: u32, now: impl FnOnce() -> Duration) {
        self.launched += u64::from(packets);
        self.timed.get_or_insert_with(|| (self.launched, now()));
    }

    /// A queue pair has `packets` fewer in flight, for the reasons in `feedback` or any other.
    pub fn land(&mut self, packets: u32, feedback: Feedback, now: Duration) {
        let was_limiting = self.room() <= self.size / 2;
        self.landed += u64::from(packets);
        if feedback.lost || feedback.silent {
            // An answer to a packet that was sent twice says nothing about the round trip.
            self.timed = None;
            if self.landed > self.recovered_at {
                self.recovered_at = self.launched;
                self.before_silence = feedback.silent.then_some((self.size, self.threshold));
                self.size = (self.size / 2).max(SMALLEST);
                self.threshold = self.size;
            }
            if feedback.silent {
                self.probe_delay = (self.probe_delay * 3 / 2).min(LONGEST_PROBE);
            }
            return;
        }
        if let Some((_, left)) = self.timed.take_if(|(packet, _)| self.landed >= *packet)
            && feedback.acknowledged > 0
        {
            self.round_trip = (self.round_trip * 7 + (now - left)) / 8;
            self.probe_delay =
                (3 * self.round_trip).max(2 * (now - left)).clamp(SHORTEST_PROBE, LONGEST_PROBE);
        }
        if was_limiting {
            self.grow(feedback.acknowledged.min(self.size));
        }
    }

    /// The peer was only slow, and had lost nothing: takes back what its silence cost.
    pub fn pardon(&mut self) {
        if let Some(before) = self.before_silence.take() {
            (self.size, self.threshold) = before;
        }
    }

    fn grow(&mut self, acknowledged: u32) {
        if self.size < self.threshold {
            self.size += acknowledged;
        } else {
            self.credit += acknowledged;
            if self.credit >= self.size {
                self.credit -= self.size;
                self.size += 1;
            }
        }
        self.size = self.size.min(self.largest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(window: &mut CongestionWindow) {
        let packets = window.room();
        window.launch(packets, || Duration::ZERO);
        window.land(
            packets,
            Feedback { acknowledged: packets, ..Feedback::default() },
            Duration::ZERO,
        );
    }

    #[test]
    fn only_a_cut_for_silence_is_pardoned() {
        for (silent, room) in [(true, INITIAL), (false, INITIAL / 2)] {
            let mut window = CongestionWindow::new(100);
            window.launch(8, || Duration::ZERO);
            window.land(8, Feedback { silent, lost: !silent, acknowledged: 0 }, Duration::ZERO);
            window.pardon();
            assert_eq!(window.room(), room);
        }
    }

    #[test]
    fn doubles_then_halves_once_for_a_burst_of_losses_then_creeps() {
        let mut window = CongestionWindow::new(100);
        round_trip(&mut window);
        assert_eq!(window.room(), 64);
        round_trip(&mut window);
        assert_eq!(window.room(), 100);
        window.launch(100, || Duration::ZERO);
        for _ in 0..4 {
            window.land(25, Feedback { lost: true, ..Feedback::default() }, Duration::ZERO);
        }
        assert_eq!(window.room(), 50);
        round_trip(&mut window);
        assert_eq!(window.room(), 51);
    }
}
