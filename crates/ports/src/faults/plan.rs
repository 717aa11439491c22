//! The faults that are in force for a device's packets and calls, and those that are yet to start.

use super::calls;
use super::odds::{Draw, Odds};
use os::lock::lock;
use protocol::faults::{Fault, Spec};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
struct Plan {
    odds: Odds,
    random: fastrand::Rng,
    /// Each counts down the packets that are to come before it.
    waiting: Vec<Spec>,
}

/// All lanes share it, so that a seed and a count of packets mean the same however many there are.
#[derive(Default)]
pub struct Faults {
    /// Whether packets are to be looked at.
    is_active: AtomicBool,
    plan: Mutex<Plan>,
}

impl Faults {
    /// Returns the faults that start now and concern the device's objects.
    pub fn add(&self, specs: Vec<Spec>, seed: u64) -> Vec<Fault> {
        self.change(|plan| {
            if !self.is_active() {
                plan.random.seed(seed);
            }
            let add = |spec: Spec| match spec.after {
                0 => plan.start(spec.fault),
                _ => {
                    plan.waiting.push(spec);
                    None
                }
            };
            specs.into_iter().filter_map(add).collect()
        })
    }

    #[inline(always)]
    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Counts a packet. Also returns the faults of the device's objects that start after it.
    pub(super) fn draw(&self) -> (Draw, Vec<Fault>) {
        self.change(|plan| {
            let draw = plan.odds.draw(&mut plan.random);
            let is_due = |spec: &mut Spec| {
                spec.after -= 1;
                spec.after == 0
            };
            let due: Vec<_> = plan.waiting.extract_if(.., is_due).collect();
            (draw, due.into_iter().filter_map(|spec| plan.start(spec.fault)).collect())
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Plan) -> T) -> T {
        let mut plan = lock(&self.plan);
        let result = change(&mut plan);
        self.is_active.store(plan.odds != Odds::default() || !plan.waiting.is_empty(), Relaxed);
        result
    }
}

impl Plan {
    /// Gives the fault back if it concerns the device's objects.
    fn start(&mut self, fault: Fault) -> Option<Fault> {
        match fault {
            Fault::Drop(chance) => self.odds.drop = chance,
            Fault::Corrupt(chance) => self.odds.corrupt = chance,
            Fault::Duplicate(chance) => self.odds.duplicate = chance,
            Fault::Reorder(chance) => self.odds.reorder = chance,
            Fault::Delay(delay) => self.odds.delay = delay,
            Fault::Call { verb, nth, errno } => calls::doom(verb, nth, errno),
            // Ports and links are the daemon's.
            Fault::Link { .. } => {}
            Fault::Qp { .. } | Fault::CqError { .. } | Fault::Fatal => return Some(fault),
            Fault::Clear => {
                (self.odds, self.waiting) = Default::default();
                calls::clear();
                return Some(fault);
            }
        }
        None
    }
}
