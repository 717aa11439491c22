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
    /// It will come out of [`DelayLine::release`].
    Held,
}

/// What chance has in store for one packet.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    drop: bool,
    corrupt: bool,
    duplicate: bool,
    reorder: bool,
    delay: Duration,
}

impl Odds {
    /// Every packet takes the same draws, so one kind of fault does not shift another.
    pub fn draw(&self, random: &mut fastrand::Rng) -> Draw {
        let chances = [self.drop, self.corrupt, self.duplicate, self.reorder];
        let [drop, corrupt, duplicate, reorder] =
            chances.map(|chance| random.u32(..Chance::CERTAIN.0) < chance.0);
        Draw { drop, corrupt, duplicate, reorder, delay: self.delay }
    }
}

pub struct DelayLine<P> {
    /// Each packet, when it is due, and whether it waits to be overtaken.
    held: VecDeque<(P, Duration, bool)>,
}

impl<P> Default for DelayLine<P> {
    fn default() -> Self {
        Self { held: VecDeque::new() }
    }
}

impl<P: Clone> DelayLine<P> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// `keep` makes a copy of the packet, if one is needed.
    pub fn admit(&mut self, draw: Draw, now: Duration, keep: impl FnOnce() -> P) -> Fate {
        let Draw { drop, corrupt, duplicate, reorder, delay } = draw;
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

    /// Makes a packet the next to be released.
    pub fn put_back(&mut self, packet: P) {
        self.held.push_front((packet, Duration::ZERO, false));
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
        let (mut line, mut random) = (DelayLine::default(), fastrand::Rng::with_seed(seed));
        let mut arrived = Vec::new();
        for packet in 0..10_000 {
            if line.admit(odds.draw(&mut random), Duration::ZERO, || packet) == Fate::Untouched {
                arrived.push(packet);
            }
            arrived.extend(std::iter::from_fn(|| line.release(Duration::ZERO)));
        }
        arrived.extend(std::iter::from_fn(|| line.release(Duration::MAX)));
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
        let draw = Odds { delay, ..Odds::default() }.draw(&mut fastrand::Rng::with_seed(0));
        let mut line = DelayLine::default();
        assert_eq!(line.admit(draw, delay, || 7), Fate::Held);
        assert_eq!(line.release(2 * delay - Duration::from_nanos(1)), None);
        assert_eq!(line.release(2 * delay), Some(7));
    }
}
