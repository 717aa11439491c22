//! The adapter: its state, and the lock around it.

use crate::daemon::Daemon;
use crate::engine::{self, Pulse};
use crate::faults::Faults;
use crate::home::Home;
use crate::paths::Paths;
use crate::progress::Agenda;
use crate::queue_pairs::QueuePairs;
use crate::resources::Resources;
use crate::verbs::data::Polling;
use crate::{ProgramMemory, Result, require};
use os::lock::{BiasedLock, Guard};
use protocol::{DeviceDescription, PortChange};
use rustix::fd::{AsFd, AsRawFd, RawFd};
use std::ops::{Deref, DerefMut};

use transport::QpEvent;

/// The caller's name for a queue, which its events carry back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed completion queue has a new entry.
    Completion(Cookie),
    CqError(Cookie),
    Qp(Cookie, QpEvent),
    SrqLimit(Cookie),
    Port {
        port: u8,
        change: PortChange,
    },
    DeviceFatal,
}

/// The process's device. It lasts as long as the process; a forked child needs its own.
pub struct Adapter {
    pub(crate) home: &'static Home,
    pub(crate) pulse: &'static Pulse,
    state: BiasedLock<State>,
    sockets: Vec<RawFd>,
}

pub struct State {
    pub home: &'static Home,
    pub pulse: &'static Pulse,
    pub qps: QueuePairs,
    pub resources: Resources,
    pub paths: Paths,
    pub agenda: Agenda,
    pub faults: Option<Box<Faults>>,
    pub polling: Polling,
    pub sink: Box<dyn Fn(Event) + Send>,
    /// Why the device has failed, if it has.
    pub fatal: Option<String>,
}

impl Adapter {
    /// Joins the fabric. `sink` is called under the adapter's lock, so it must call no verb. It
    /// never hears of an object after the verb that destroys it has returned.
    pub fn open(
        memory: ProgramMemory,
        sink: impl Fn(Event) + Send + 'static,
    ) -> Result<&'static Self> {
        let daemon = Daemon::connect()?;
        let (home, notices, orders) = daemon.join(memory)?;
        let home: &'static Home = Box::leak(Box::new(home));
        let pulse: &'static Pulse = Box::leak(Box::default());
        let port = home.network.as_ref().map(|(_, socket)| socket.as_fd());
        let sockets =
            [daemon.as_fd(), notices.as_fd()].iter().chain(&port).map(AsRawFd::as_raw_fd).collect();
        let state = State {
            home,
            pulse,
            qps: QueuePairs::default(),
            resources: Resources::new(home)?,
            paths: Paths::new(home, daemon)?,
            agenda: Agenda::default(),
            faults: None,
            polling: Polling::default(),
            sink: Box::new(sink),
            fatal: None,
        };
        let adapter: &'static Self =
            Box::leak(Box::new(Self { home, pulse, state: BiasedLock::new(state), sockets }));
        shm::admit_peers();
        adapter.lock().obey(orders);
        engine::start(adapter, notices)?;
        Ok(adapter)
    }

    /// The sockets by which the daemon knows that this process lives, and any that holds the
    /// fabric's UDP port. A forked child closes them.
    pub fn sockets(&self) -> impl Iterator<Item = RawFd> {
        self.sockets.iter().copied()
    }

    /// The device and its ports, as they are now.
    pub fn description(&self) -> Result<DeviceDescription> {
        Ok(self.control()?.paths.routes.device.clone())
    }

    /// The clock of completion timestamps, in nanoseconds.
    pub fn clock() -> u64 {
        os::thread::now().as_nanos() as u64
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        let mut state = self.state.lock();
        state.resources.placement.forget_probes();
        if state.paths.routes.are_outdated() {
            state.follow_fabric();
        }
        Locked(state)
    }

    /// Whether a thread waits for the lock. One that takes it in a loop must then stand back.
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.state.is_contended()
    }

    /// Locks for a verb that needs a working device.
    pub(crate) fn control(&self) -> Result<Locked<'_>> {
        let state = self.lock();
        require!(
            state.fatal.is_none(),
            IO,
            "the device has failed: {}",
            state.fatal.as_deref().unwrap_or_default()
        );
        Ok(state)
    }
}

/// The state, locked. The events that the work has caused are delivered when it is let go.
pub struct Locked<'a>(Guard<'a, State>);

impl Deref for Locked<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.resources.news.is_empty() || self.0.paths.network.is_some() {
            self.0.settle();
        }
    }
}

impl State {
    #[inline(never)]
    fn settle(&mut self) {
        if !self.resources.news.is_empty() {
            self.spread_news();
        }
        if let Some(network) = &mut self.paths.network {
            network.flush_if_urgent();
        }
    }

    /// Ends the device: every queue pair fails, and new objects are refused.
    pub fn fail(&mut self, cause: &str) {
        if self.fatal.replace(cause.to_owned()).is_none() {
            crate::report("the device has failed", cause);
            (self.sink)(Event::DeviceFatal);
            for qpn in self.qps.numbers() {
                self.stop_qp(qpn);
            }
        }
    }
}
