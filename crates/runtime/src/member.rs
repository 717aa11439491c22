//! A process as a member of its fabric: all that its device asks of the world.

use crate::alarm::Alarm;
use crate::daemon::Daemon;
use crate::memory::ShardMemory;
use device::{Cookie, Error, Event, Host, Resolved, Result, require};
use os::memory::{AddressSpace, Fit};
use pinning::Pinning;
use ports::{Faults, Faulty, Home, Router};
use protocol::{DeviceDescription, Lane, QpBlock, Request, Station, Subscription, xrc};
use rustix::io::Errno;
use shm::{Attention, Mailbox, Segment};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use wire::roce::pause_in_search;
use wire::{Address, Counter, Pin};

/// As in `rdma_addr_find_l2_eth_by_grh`.
const LONGEST_SEARCH: Duration = Duration::from_secs(1);

/// Whoever gets the device's events. It is called under a shard's lock, so it must call no verb.
pub trait Audience: Sync {
    /// See [`Host::raise`].
    fn hear(&self, event: Event);
    /// See [`Host::recall`].
    fn recall(&self, queue: Cookie) -> bool;
}

pub struct Member {
    pub(crate) home: &'static Home,
    pub(crate) daemon: &'static Daemon,
    pub(crate) faults: &'static Faults,
    pub(crate) space: &'static AddressSpace,
    pub(crate) pinning: Pinning,
    pub(crate) alarm: Alarm,
    pub(crate) audience: &'static dyn Audience,
    pub(crate) mailboxes: [OnceLock<Segment<Mailbox>>; Lane::COUNT],
    /// Held from asking for routes until they are in the table, so that none outlives its epoch.
    pub(crate) routing: Mutex<()>,
}

impl Member {
    /// That of a lane which has been opened.
    #[inline]
    pub(crate) fn mailbox(&self, lane: Lane) -> &Mailbox {
        self.mailboxes[lane.index()].get().expect("an open lane has its mailbox")
    }

    pub(crate) fn has_network(&self) -> bool {
        self.home.network.is_some()
    }
}

impl Host for Member {
    type Port = Faulty<Router>;
    type Memory = ShardMemory;

    #[inline]
    fn now(&self) -> Duration {
        os::thread::now()
    }

    #[cold]
    fn request_tick(&self, lane: Lane) {
        self.mailbox(lane).shift_attention(Attention::Asleep, Attention::Awake);
        self.alarm.ring();
    }

    #[inline]
    fn count(&self, lane: Lane, counter: Counter) {
        self.home.count(lane, counter);
    }

    fn raise(&self, event: Event) {
        if matches!(event, Event::DeviceFatal) {
            self.daemon.post(&Request::DeviceFailed);
        }
        self.audience.hear(event);
    }

    fn recall(&self, queue: Cookie) -> bool {
        self.audience.recall(queue)
    }

    fn report(&self, cause: &str) {
        (self.home.report)(cause);
    }

    fn play_dead(&self) {
        self.home.board.identity.end();
    }

    fn memory(&self) -> ShardMemory {
        ShardMemory::new(self.home.memory.another(), self.space, self.home.accelerations.huge_pages)
    }

    /// All packets from the network come through one socket, which ties all queues together.
    fn lane_limit(&self) -> usize {
        if self.has_network() { 1 } else { Lane::COUNT }
    }

    fn open_port(&self, lane: Lane) -> Result<Self::Port> {
        let home = self.home;
        let arrivals = self
            .has_network()
            .then(|| self.daemon.route(Address { port: 1, ..Address::default() }));
        let router = Router::new(home, lane, arrivals.transpose()?.map_or(0, |route| route.meter))?;
        let mailbox = home.arena.mailbox(Station { member: home.member, lane });
        let _ = self.mailboxes[lane.index()]
            .set(mailbox.map_err(Error::from_system("map its queues"))?);
        home.board.lanes.store(u32::from(lane.0) + 1, SeqCst);
        Ok(Faulty::new(router, home, lane, self.faults))
    }

    fn refresh(&self) -> Option<DeviceDescription> {
        let (_alone, table) = (self.routing.lock(), &self.home.routes);
        // Without the daemon the device is about to fail.
        let description = self.daemon.describe(self.home.node).ok()?;
        let routes = self.daemon.routes(table.addresses()).ok()?;
        table.replace(description.clone(), routes).then_some(description)
    }

    fn note_followed(&self, epoch: u64) {
        self.home.board.epoch.store(epoch, Release);
    }

    fn resolve(&self, address: &Address) -> Result<Resolved> {
        if let Some(known) = self.home.routes.find(address) {
            return Ok(known);
        }
        let began = self.now();
        loop {
            let alone = self.routing.lock();
            if let Some((route, hop_limit)) = self.daemon.resolve(*address)? {
                return Ok(self.home.routes.add(*address, route, hop_limit));
            }
            drop(alone);
            let (waited, host) =
                (self.now() - began, address.global.unwrap_or_default().dgid.to_ip());
            require!(
                waited < LONGEST_SEARCH,
                TIMEDOUT,
                "neither {host} nor a router to it answers on the network"
            );
            os::thread::sleep(pause_in_search(waited));
        }
    }

    fn take_qp_block(&self) -> Result<QpBlock> {
        self.daemon.take_qp_block()
    }

    fn ask_about_xrc(&self, request: xrc::Request) -> Result<xrc::Reply> {
        self.daemon.ask_about_xrc(request)
    }

    fn subscribe(&self, subscription: Subscription) -> Result {
        self.daemon.tell(Request::Subscribe(subscription))
    }

    fn unsubscribe(&self, subscription: Subscription) {
        // A daemon that has gone sends nothing more either.
        let _ = self.daemon.tell(Request::Unsubscribe(subscription));
    }

    fn pin(&self, memory: Range<u64>, write: bool) -> Result<(Pin, bool)> {
        let (shared, has_file) = match self.space.examine(memory.clone(), write) {
            Fit::Whole { shared, has_file, .. } => (shared, has_file),
            Fit::BreaksAt(address) => {
                let lack = if write { "not mapped writable" } else { "not mapped readable" };
                return Err(Error::new(
                    Errno::FAULT,
                    format!("the memory at {address:#x} is {lack}"),
                ));
            }
        };
        if has_file && let Err(errno) = self.space.claim_files(memory.clone(), write) {
            return Err(match errno {
                Errno::NOMEM => {
                    Error::new(errno, "there is no memory for the pages of the file that it maps")
                }
                _ => Error::new(
                    Errno::FAULT,
                    "the file that it maps cannot give its pages: that is too short, or its file system is full",
                ),
            });
        }
        Ok((self.pinning.pin(memory).map_err(Error::from_system("note its pages"))?, shared))
    }

    fn watch_pin(&self, pin: Pin, notice: &'static AtomicU64) {
        self.pinning.pins().watch(pin, notice);
    }

    fn unpin(&self, pin: Pin) {
        self.pinning.pins().end(pin);
    }

    fn prefetch(&self, memory: Range<u64>, write: bool) {
        self.space.prefetch(memory, write);
    }

    fn persist(&self, memory: Range<u64>) {
        self.space.persist(memory);
    }
}
