//! Events that the program has yet to take, behind a descriptor that is readable while there are some.

use device::{Error, Result};
use libc::c_int;
use os::lock::lock;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

pub struct EventQueue<T> {
    /// A semaphore, with one unit for each event.
    counter: OwnedFd,
    has_blocked: AtomicBool,
    backlog: Mutex<Backlog<T>>,
}

struct Backlog<T> {
    events: VecDeque<T>,
    /// Those that have been put into the counter, less those that are known to have left it.
    units: usize,
    /// Threads that may be reading the counter. While there are any, nobody else does, since the
    /// unit could go first; and before Linux 5.8, one read cannot be told not to block.
    sleepers: usize,
    /// Threads that are about to take an event without the counter.
    watchers: usize,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE);
        let counter = counter.map_err(Error::from_system("make a descriptor for events"))?;
        let backlog = Backlog { events: VecDeque::new(), units: 0, sleepers: 0, watchers: 0 };
        Ok(Self {
            counter: os::kept::keep(counter),
            has_blocked: false.into(),
            backlog: Mutex::new(backlog),
        })
    }

    pub fn descriptor(&self) -> c_int {
        self.counter.as_raw_fd()
    }

    /// Does not block if `other` does not.
    pub fn wait_like(&self, other: BorrowedFd) {
        if let Ok(flags) = fcntl_getfl(other) {
            let _ = fcntl_setfl(&self.counter, flags & OFlags::NONBLOCK);
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.backlog).events.is_empty()
    }

    /// A program that has just set `O_NONBLOCK` gets a wrong answer, until one of its reads fails.
    pub fn seems_to_block(&self) -> bool {
        if !self.has_blocked.load(Relaxed) {
            let flags = fcntl_getfl(&self.counter).unwrap_or(OFlags::NONBLOCK);
            self.has_blocked.store(!flags.contains(OFlags::NONBLOCK), Relaxed);
        }
        self.has_blocked.load(Relaxed)
    }

    /// Changes the events, and then the counter to match.
    pub fn edit<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut backlog = lock(&self.backlog);
        let result = change(&mut backlog.events);
        self.balance(backlog);
        result
    }

    /// Does `wait` as a watcher, so that an event which comes meanwhile costs no system call. Then
    /// takes the first event. If that gives `None`, the thread is a sleeper: it must read a unit from
    /// the descriptor, and call [`wake`](Self::wake).
    pub fn watch<R>(
        &self,
        wait: impl FnOnce() -> Result,
        take: impl FnOnce(T) -> R,
    ) -> Result<Option<R>> {
        lock(&self.backlog).watchers += 1;
        let waited = wait();
        let mut backlog = lock(&self.backlog);
        backlog.watchers -= 1;
        if let Err(error) = waited {
            self.balance(backlog);
            return Err(error);
        }
        let is_free = backlog.sleepers == 0 || backlog.events.len() > backlog.units;
        let taken = backlog.events.pop_front_if(|_| is_free).map(take);
        backlog.sleepers += usize::from(taken.is_none());
        self.balance(backlog);
        Ok(taken)
    }

    /// Even with a unit there is no event, if that has been withdrawn meanwhile.
    pub fn wake<R>(&self, has_unit: bool, take: impl FnOnce(T) -> R) -> Option<R> {
        let mut backlog = lock(&self.backlog);
        backlog.sleepers -= 1;
        self.has_blocked.fetch_and(has_unit, Relaxed);
        backlog.units = backlog.units.saturating_sub(has_unit.into());
        let taken = backlog.events.pop_front_if(|_| has_unit).map(take);
        self.balance(backlog);
        taken
    }

    fn balance(&self, mut backlog: MutexGuard<'_, Backlog<T>>) {
        while backlog.units > backlog.events.len()
            && backlog.sleepers == 0
            && rustix::io::read(&self.counter, &mut [0; 8]).is_ok()
        {
            backlog.units -= 1;
        }
        let lacking = backlog.events.len().saturating_sub(backlog.units + backlog.watchers);
        backlog.units += lacking;
        // The thread that wakes needs the lock.
        drop(backlog);
        if lacking > 0 {
            let _ = rustix::io::write(&self.counter, &(lacking as u64).to_ne_bytes());
        }
    }
}
