//! A completion queue. It takes memory only for the entries that it holds.

use crate::error::Result;
use crate::events::Cookie;
use crate::require;
use rustc_hash::FxHashMap;
use std::time::Duration;
use transport::{Completion, Slots, Status, limits, round_up_less_one};
use wire::Qpn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    No,
    ForSolicited,
    ForAny,
}

impl Armed {
    #[inline(always)]
    fn is_for(self, completion: &Completion) -> bool {
        match self {
            Self::No => false,
            Self::ForSolicited => completion.solicited || completion.status != Status::Success,
            Self::ForAny => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Quietly,
    /// It was armed for this entry.
    Notify,
    /// It was armed for this entry, but a reminder has gone out already.
    Disarm,
    /// There was no room, and the queue is now broken.
    Overflow,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    pub completion: Completion,
    pub timestamp: u64,
}

pub struct CompletionQueue {
    entries: Slots<Entry>,
    capacity: u32,
    timestamps: bool,
    /// It has overflowed or failed, and takes no more entries.
    pub broken: bool,
    pub armed: Armed,
    /// It was armed while it held only entries that an event had told of. So the event that has gone
    /// out is a *reminder*, which is recalled if the program empties the queue before it looks.
    pub is_reminding: bool,
    /// The entries before this position were there at the last event.
    announced: u64,
    pub cookie: Cookie,
    /// How many entries have ever left the front.
    popped: u64,
    /// For QPs that were reset or destroyed: the entries before this position no longer count.
    /// Skipping them later keeps tearing down many QPs linear.
    disowned: FxHashMap<Qpn, u64>,
}

fn capacity_for(entries: u32) -> Result<u32> {
    let limit = limits::CQ_ENTRIES;
    require!(
        (1..=limit).contains(&entries),
        INVAL,
        "a CQ holds from 1 to {limit} entries, not {entries}"
    );
    Ok(round_up_less_one(entries, limit))
}

impl CompletionQueue {
    pub fn new(entries: u32, timestamps: bool, cookie: Cookie) -> Result<Self> {
        Ok(Self {
            entries: Slots::default(),
            capacity: capacity_for(entries)?,
            timestamps,
            broken: false,
            armed: Armed::No,
            is_reminding: false,
            announced: 0,
            cookie,
            popped: 0,
            disowned: FxHashMap::default(),
        })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn resize(&mut self, entries: u32) -> Result<u32> {
        let capacity = capacity_for(entries)?;
        self.retain(|_| true);
        let held = self.len();
        require!(
            held <= capacity as usize,
            INVAL,
            "the CQ holds {held} completions, more than {entries}"
        );
        self.capacity = capacity;
        Ok(capacity)
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion, now: impl FnOnce() -> Duration) -> Pushed {
        if (self.len() >= self.capacity as usize || self.broken) && !self.make_room() {
            let was_broken = std::mem::replace(&mut self.broken, true);
            return if was_broken { Pushed::Quietly } else { Pushed::Overflow };
        }
        let timestamp = if self.timestamps { now().as_nanos() as u64 } else { 0 };
        *self.entries.push() = Entry { completion, timestamp };
        if self.armed.is_for(&completion) { self.fire() } else { Pushed::Quietly }
    }

    /// Returns whether an event is due at once. Any entry that has not been polled counts:
    /// `mlx5_arm_cq` gives the adapter the consumer's index.
    pub fn arm(&mut self, solicited_only: bool) -> bool {
        let narrow = solicited_only && self.armed != Armed::ForAny;
        self.armed = if narrow { Armed::ForSolicited } else { Armed::ForAny };
        let newest = (self.popped..self.end()).rfind(|&position| {
            let entry = &self.entries[(position - self.popped) as usize];
            self.armed.is_for(&entry.completion) && !is_disowned(&self.disowned, entry, position)
        });
        self.is_reminding = newest.is_some_and(|position| position < self.announced);
        if newest.is_some() && !self.is_reminding {
            self.fire();
        }
        newest.is_some()
    }

    #[inline]
    fn fire(&mut self) -> Pushed {
        (self.armed, self.announced) = (Armed::No, self.end());
        if std::mem::take(&mut self.is_reminding) { Pushed::Disarm } else { Pushed::Notify }
    }

    fn end(&self) -> u64 {
        self.popped + self.len() as u64
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        if !self.disowned.is_empty() {
            self.retain(|_| true);
        }
        !self.broken && self.len() < self.capacity as usize
    }

    /// The oldest entry that still counts.
    #[inline(always)]
    pub fn front(&mut self) -> Option<&Entry> {
        if !self.disowned.is_empty() {
            self.skip_disowned();
        }
        self.entries.front()
    }

    #[inline(always)]
    pub fn pop(&mut self) {
        self.entries.pop();
        self.popped += 1;
    }

    #[cold]
    fn skip_disowned(&mut self) {
        while self
            .entries
            .front()
            .is_some_and(|entry| is_disowned(&self.disowned, entry, self.popped))
        {
            self.pop();
        }
        if self.entries.is_empty() {
            self.disowned.clear();
        }
    }

    /// Makes the entries that `qp` has here vanish, as drivers do when it is reset or destroyed.
    pub fn disown(&mut self, qp: Qpn) {
        if !self.entries.is_empty() {
            self.disowned.insert(qp, self.end());
        }
    }

    /// Keeps the entries that still count and that `keep` wants.
    pub fn retain(&mut self, mut keep: impl FnMut(&Completion) -> bool) {
        let (disowned, mut position) = (std::mem::take(&mut self.disowned), self.popped..);
        self.entries.retain(|entry| {
            !is_disowned(&disowned, entry, position.next().unwrap_or(u64::MAX))
                && keep(&entry.completion)
        });
    }
}

fn is_disowned(disowned: &FxHashMap<Qpn, u64>, entry: &Entry, position: u64) -> bool {
    disowned.get(&entry.completion.qp).is_some_and(|&end| position < end)
}
