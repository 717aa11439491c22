//! What becomes of each packet that arrives. It reads no clock, and chance follows the seed.

use protocol::faults::Chance;
use std::collections::VecDeque;
use std::time::Duration;

/// A packet that is to be overtaken waits this long for another.
const OVERTAKING: Duration = Duration::from_millis(1);
/// A link holds no more than this.
const MOST_HELD: usize = 1 << 15;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Odds {
    pub drop: Chance,
    pub corrupt: Chance,
    pub duplicate: Chance,
    pub reorder: Chance,
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Untouched,
    Dropped,
    Corrupted,
    /// It will come out of [`Weather::release`].
    Held,
}

pub struct Weather<P> {
    pub odds: Odds,
    random: fastrand::Rng,
    /// Each packet, when it is due, and whether it waits to be overtaken.
    held: VecDeque<(P, Duration, bool)>,
}

impl<P: Clone> Weather<P> {
    pub fn new(seed: u64) -> Self {
        Self {
            odds: Odds::default(),
            random: fastrand::Rng::with_seed(seed),
            held: VecDeque::new(),
        }
    }

    pub fn is_calm(&self) -> bool {
        self.odds == Odds::default() && self.held.is_empty()
    }

    pub fn holds_packets(&self) -> bool {
        !self.held.is_empty()
    }

    /// `keep` makes a copy of the packet, if one is needed.
    pub fn admit(&mut self, now: Duration, keep: impl FnOnce() -> P) -> Fate {
        let Odds { drop, corrupt, duplicate, reorder, delay } = self.odds;
        // Every packet takes the same draws, so one kind of fault does not shift another.
        let [drop, corrupt, duplicate, reorder] = [drop, corrupt, duplicate, reorder]
            .map(|chance| self.random.u32(..Chance::CERTAIN.0) < chance.0);
        if drop || self.held.len() >= MOST_HELD {
            return Fate::Dropped;
        } else if corrupt {
            return Fate::Corrupted;
        } else if !duplicate && !reorder && delay.is_zero() && self.held.is_empty() {
            return Fate::Untouched;
        }
        let (packet, due) = (keep(), now + delay);
        let overtaken = self.held.pop_back_if(|(_, _, waits)| *waits);
        self.held.extend(duplicate.then(|| (packet.clone(), due, false)));
        self.held.push_back((packet, due, reorder && overtaken.is_none()));
        self.held.extend(overtaken.map(|(packet, ..)| (packet, due, false)));
        Fate::Held
    }

    pub fn release(&mut self, now: Duration) -> Option<P> {
        let is_due = |(_, due, waits): &mut (P, Duration, bool)| {
            now >= *due + OVERTAKING * u32::from(*waits)
        };
        self.held.pop_front_if(is_due).map(|(packet, ..)| packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(seed: u64, odds: Odds) -> Vec<u32> {
        let mut weather = Weather { odds, ..Weather::new(seed) };
        let mut arrived = Vec::new();
        for packet in 0..10_000 {
            if weather.admit(Duration::ZERO, || packet) == Fate::Untouched {
                arrived.push(packet);
            }
            arrived.extend(std::iter::from_fn(|| weather.release(Duration::ZERO)));
        }
        arrived.extend(std::iter::from_fn(|| weather.release(Duration::MAX)));
        arrived
    }

    #[test]
    fn loss_has_its_rate_and_follows_the_seed() {
        let odds = Odds { drop: Chance(100_000), ..Odds::default() };
        assert!((8800..9200).contains(&outcome(1, odds).len()));
        assert_eq!(outcome(1, odds), outcome(1, odds));
        assert_ne!(outcome(1, odds), outcome(2, odds));
    }

    #[test]
    fn certain_reordering_swaps_pairs_and_certain_duplication_doubles() {
        assert_eq!(
            outcome(1, Odds { reorder: Chance::CERTAIN, ..Odds::default() })[..4],
            [1, 0, 3, 2]
        );
        assert_eq!(
            outcome(1, Odds { duplicate: Chance::CERTAIN, ..Odds::default() })[..4],
            [0, 0, 1, 1]
        );
    }

    #[test]
    fn a_delayed_packet_comes_no_sooner() {
        let delay = Duration::from_millis(5);
        let mut weather = Weather { odds: Odds { delay, ..Odds::default() }, ..Weather::new(0) };
        assert_eq!(weather.admit(delay, || 7), Fate::Held);
        assert_eq!(weather.release(2 * delay - Duration::from_nanos(1)), None);
        assert_eq!(weather.release(2 * delay), Some(7));
    }
}
