//! The shards' locks, and which of them guards each lane.

use os::lock::{BiasedLock, Guard};
use protocol::Lane;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// Stands for the shard, without a port, in which queues wait until a queue pair uses them.
pub const UNTIED: Lane = Lane(Lane::COUNT as u8);
const SHARDS: usize = Lane::COUNT + 1;

/// The lane whose shard holds a queue. It changes once, under the locks of both shards.
#[derive(Debug)]
pub struct Home(AtomicU8);

impl Default for Home {
    fn default() -> Self {
        Self(AtomicU8::new(UNTIED.0))
    }
}

impl Home {
    #[inline(always)]
    pub fn get(&self) -> Lane {
        Lane(self.0.load(Relaxed))
    }

    pub fn set(&self, lane: Lane) {
        self.0.store(lane.0, Relaxed);
    }
}

#[repr(align(128))]
struct Padded<S>(BiasedLock<S>);

/// Each lane begins with a shard of its own. Two shards become one when an object ties them.
pub struct Shards<S> {
    /// For each lane, the lane that its shard began with. It changes under the locks of both shards.
    owners: [AtomicU8; SHARDS],
    locks: Box<[Padded<S>; SHARDS]>,
}

impl<S> Shards<S> {
    pub fn new(make: impl Fn(Lane) -> S) -> Self {
        let locks = (0..=UNTIED.0)
            .map(|lane| Padded(BiasedLock::new(make(Lane(lane)))))
            .collect::<Box<_>>();
        let Ok(locks) = locks.try_into() else { unreachable!("there is one for each shard") };
        Self { owners: std::array::from_fn(|lane| AtomicU8::new(lane as u8)), locks }
    }

    #[inline(always)]
    pub fn owner(&self, lane: Lane) -> Lane {
        Lane(self.owners[lane.index()].load(Relaxed))
    }

    /// Locks the shard of a lane, which `lane` may give differently until then.
    #[inline(always)]
    pub fn lock(&self, lane: impl Fn() -> Lane) -> Guard<'_, S> {
        loop {
            let owner = self.owner(lane());
            let guard = self.locks[owner.index()].0.lock();
            if self.owner(lane()) == owner {
                return guard;
            }
        }
    }

    /// Whether a thread waits for the lane's lock.
    #[inline(always)]
    pub fn is_contended(&self, lane: Lane) -> bool {
        self.locks[self.owner(lane).index()].0.is_contended()
    }

    /// Runs `change` on the shards of two lanes, unless they are one. One thread at a time may do so.
    pub fn with_both(&self, lanes: [Lane; 2], change: impl FnOnce(&mut S, &mut S)) {
        if self.owner(lanes[0]) != self.owner(lanes[1]) {
            let [mut first, mut second] = lanes.map(|lane| self.lock(|| lane));
            change(&mut first, &mut second);
        }
    }

    /// Gives the lanes of `from`'s shard to that of `into`, once `absorb` has moved its contents.
    pub fn merge(&self, into: Lane, from: Lane, absorb: impl FnOnce(&mut S, &mut S)) {
        self.with_both([into, from], |keeper, giver| {
            absorb(keeper, giver);
            let (into, from) = (self.owner(into), self.owner(from));
            let moved = self.owners.iter().filter(|owner| owner.load(Relaxed) == from.0);
            moved.for_each(|owner| owner.store(into.0, Relaxed));
        });
    }
}
