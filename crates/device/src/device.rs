//! The device: its shards, the way into them, and what befalls all of them at once.
//!
//! Locks are taken in this order: the registry, `following`, a shard, and one of [`Common`]'s.

use crate::common::{Apart, Common};
use crate::error::{Error, Result};
use crate::host::{Host, Tables};
use crate::port::Revocation;
use crate::registry::{Registry, Tie};
use crate::resources::{Chore, Queue};
use crate::service::INJECTED;
use crate::shard::{Leftovers, Shard};
use crate::shards::{Shards, UNTIED};
use crate::shared_receivers::SharedDomains;
use os::lock::{Guard, lock};
use protocol::faults::Fault;
use protocol::xrc::{Change, News, Reply, Request};
use protocol::{DeviceDescription, Lane};
use shm::FabricPage;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::panicking;
use transport::{Cq, Path};

pub struct Device<H: Host> {
    pub(crate) common: Arc<Common<H>>,
    shards: Shards<Shard<H>>,
    open_lanes: AtomicU8,
    fabric: &'static FabricPage,
    /// The epoch of the fabric that the shards have followed.
    epoch: AtomicU64,
    following: Mutex<SharedDomains>,
    registry: Apart<Mutex<Registry>>,
}

impl<H: Host> Device<H> {
    /// `description` holds for `epoch`. Keys are as hard to guess as `secret` is.
    pub fn new(
        host: H,
        tables: Tables,
        secret: [u32; 5],
        (epoch, description): (u64, DeviceDescription),
    ) -> Self {
        let common = Arc::new(Common::new(host, tables, secret, description));
        common.note_followed(epoch);
        Self {
            shards: Shards::new(|lane| Shard::new(common.clone(), lane)),
            common,
            open_lanes: AtomicU8::new(0),
            fabric: tables.fabric,
            epoch: epoch.into(),
            following: Mutex::default(),
            registry: Apart(Mutex::default()),
        }
    }

    #[inline(always)]
    pub fn host(&self) -> &H {
        &self.common.host
    }

    /// The device and its ports, as they are now.
    pub fn description(&self) -> Result<Arc<DeviceDescription>> {
        self.follow_fabric()?;
        self.common.check_working()?;
        Ok(self.common.description())
    }

    /// Refuses a verb that needs a working device.
    pub fn check_working(&self) -> Result {
        self.common.check_working()
    }

    /// Whether any region names a CPU.
    pub fn has_steered_regions(&self) -> bool {
        self.common.steered_regions.load(Relaxed) > 0
    }

    /// The lanes that have been opened.
    #[inline]
    pub fn lanes(&self) -> impl ExactSizeIterator<Item = Lane> + use<H> {
        (0..self.open_lanes.load(Acquire)).map(Lane)
    }

    /// The lane that stands for all those in `lane`'s shard.
    #[inline(always)]
    pub fn shard_of(&self, lane: Lane) -> Lane {
        self.shards.owner(lane)
    }

    /// Whether a thread waits for the lane's lock. One that takes it in a loop must then stand back.
    #[inline(always)]
    pub fn is_contended(&self, lane: Lane) -> bool {
        self.shards.is_contended(lane)
    }

    #[inline(always)]
    pub fn lock(&self, lane: Lane) -> Result<Locked<'_, H>> {
        self.lock_home(|| lane)
    }

    #[inline(always)]
    pub(crate) fn lock_home(&self, lane: impl Fn() -> Lane) -> Result<Locked<'_, H>> {
        self.follow_fabric()?;
        self.lock_as_it_is(lane)
    }

    #[inline(always)]
    fn lock_as_it_is(&self, lane: impl Fn() -> Lane) -> Result<Locked<'_, H>> {
        let mut shard = self.shards.lock(lane);
        self.common.check_intact()?;
        shard.enter();
        Ok(Locked { shard: Some(shard), device: self })
    }

    /// Visits the shard of each open lane, one lock at a time. A shard with several is visited as
    /// often, so that one which is merged meanwhile cannot be missed.
    pub fn for_each_shard(&self, mut visit: impl FnMut(&mut Shard<H>)) -> Result {
        self.follow_fabric()?;
        self.lanes()
            .try_for_each(|lane| self.lock_as_it_is(|| lane).map(|mut shard| visit(&mut shard)))
    }

    /// For a verb that needs a working device.
    pub(crate) fn registry(&self) -> Result<MutexGuard<'_, Registry>> {
        self.common.check_working()?;
        self.registry_to_clear_up()
    }

    pub(crate) fn registry_to_clear_up(&self) -> Result<MutexGuard<'_, Registry>> {
        let registry = lock(&self.registry.0);
        self.common.check_intact().map(|()| registry)
    }

    /// Brings objects into one shard, and returns a lane of it. On failure nothing changes.
    pub(crate) fn tie(&self, registry: &mut Registry, ties: &[Tie]) -> Result<Lane> {
        let mut lane = UNTIED;
        for &tie in ties {
            lane = lane.min(registry.tied(tie)?.home.get());
        }
        if lane == UNTIED {
            lane = self.choose_lane(registry)?;
        }
        for tie in ties {
            let home = &registry.tied(*tie)?.home;
            if home.get() != UNTIED {
                self.shards.merge(lane, home.get(), Shard::absorb);
                continue;
            }
            self.shards.with_both([lane, UNTIED], |shard, untied| {
                let (resources, untied) =
                    (&mut shard.queues.resources, &mut untied.queues.resources);
                match *tie {
                    Tie::Cq(cq) => resources.adopt(untied, Queue::Cq(cq)),
                    Tie::Srq(srq) => resources.adopt(untied, Queue::Srq(srq)),
                    Tie::Xrcd(_) => {}
                }
                home.set(lane);
            });
            registry.loads[lane.index()] += 1;
        }
        Ok(lane)
    }

    /// A lane of an empty shard, a new lane, or else one of the emptiest shard.
    fn choose_lane(&self, registry: &mut Registry) -> Result<Lane> {
        let mut loads = [0; Lane::COUNT];
        self.lanes()
            .for_each(|lane| loads[self.shard_of(lane).index()] += registry.loads[lane.index()]);
        let load = |lane: &Lane| loads[self.shard_of(*lane).index()];
        let is_full = self.lanes().len() == self.host().lane_limit();
        if let Some(lane) = self.lanes().min_by_key(load).filter(|lane| is_full || load(lane) == 0)
        {
            return Ok(lane);
        }
        let lane = Lane(self.lanes().len() as u8);
        // A change of the fabric must find the lane open, or be there before it.
        let _alone = lock(&self.following);
        let port = self.host().open_port(lane)?;
        self.shards.lock(|| lane).add_port(lane, port);
        registry.loads.push(0);
        self.open_lanes.store(lane.0 + 1, Release);
        // Whoever does the work of lanes that are not polled must hear of this one.
        self.host().request_tick(lane);
        Ok(lane)
    }

    /// Catches up with changes to ports and routes. The fabric is asked under no shard's lock.
    #[inline(always)]
    pub fn follow_fabric(&self) -> Result {
        if self.fabric.epoch() == self.epoch.load(Acquire) { Ok(()) } else { self.follow_change() }
    }

    #[cold]
    fn follow_change(&self) -> Result {
        let domains = self.shared_domains();
        let epoch = self.fabric.epoch();
        if epoch == self.epoch.load(Relaxed) {
            return Ok(());
        }
        let description = self.host().refresh();
        let concerns_qps =
            description.map(|description| self.common.set_description(description)).is_some();
        // Chores take locks as verbs do, so they must wait until this is over.
        let mut leftovers = Vec::new();
        let mut visit = |lane: Lane, work: &dyn Fn(&mut Shard<H>)| {
            let mut shard = self.shards.lock(|| lane);
            self.common.check_intact()?;
            shard.enter();
            shard.unattended(work);
            leftovers.extend(shard.leave());
            Result::Ok(())
        };
        self.lanes()
            .try_for_each(|lane| visit(lane, &|shard| shard.follow_fabric(concerns_qps)))?;
        for News { domain, receiver, change } in self.take_xrc_news(&domains) {
            let (Some(&place), path) = (domains.get(&domain), self.path_after(change)) else {
                continue;
            };
            visit(place.1, &|shard| {
                if let Err(error) = shard.follow_receiver(place, receiver, change, path) {
                    self.host().report(&format!("QP {receiver} cannot follow a change: {error}"));
                }
            })?;
        }
        self.common.note_followed(epoch);
        self.epoch.store(epoch, Release);
        drop(domains);
        leftovers.into_iter().try_for_each(|leftovers| self.finish(*leftovers))
    }

    /// While it is held, the device follows no change.
    pub(crate) fn shared_domains(&self) -> MutexGuard<'_, SharedDomains> {
        lock(&self.following)
    }

    fn take_xrc_news(&self, domains: &SharedDomains) -> Vec<News> {
        match (!domains.is_empty()).then(|| self.host().ask_about_xrc(Request::TakeNews)) {
            Some(Ok(Reply::News(news))) => news,
            // Without the daemon the device is about to fail.
            _ => Vec::new(),
        }
    }

    /// The way to a shared receiver's peer, if a change leaves it with one.
    fn path_after(&self, change: Change) -> Option<Path> {
        let Change::Modified(attributes) = change else { return None };
        let path = attributes.state.receives().then(|| self.common.path(&attributes.address))?;
        let report = |error: &Error| {
            self.host().report(&format!("an XRC receiver has no way to its peer: {error}"))
        };
        path.inspect_err(report).ok().map(|(path, _)| path)
    }

    /// Ends the device: every queue pair fails, and new objects are refused.
    pub fn fail(&self, cause: &str) {
        if self.common.note_failure(cause) {
            // A broken device has nothing left to stop.
            let _ = self.for_each_shard(Shard::stop_qps);
        }
    }

    /// Code that may have changed the device has panicked. From now on every verb fails.
    pub fn note_panic(&self) {
        self.common.note_panic();
    }

    /// Suffers a fault that concerns its objects. Those that concern packets are for a port.
    pub fn inject(&self, fault: &Fault) -> Result {
        match *fault {
            Fault::Qp { qp, status: Some(status) } => {
                self.common.doomed.add(qp, status);
                self.for_each_shard(|shard| {
                    let sending = shard.queues.qps.find(|qp| qp.outstanding_sends() > 0);
                    shard.unattended(|shard| sending.into_iter().for_each(|qpn| shard.serve(qpn)));
                })
            }
            Fault::Qp { qp: named, status: None } => {
                let mut is_done = false;
                self.for_each_shard(|shard| {
                    let fits = shard.queues.qps.find(|qp| {
                        named.map_or(qp.state().receives(), |named| named == qp.number())
                    });
                    if let Some(&qpn) = fits.first().filter(|_| !is_done) {
                        shard.break_qp(qpn, INJECTED);
                        is_done = true;
                    }
                })
            }
            Fault::CqError { qp: named } => self.lanes().chain([UNTIED]).try_for_each(|lane| {
                let shard = &mut *self.lock(lane)?;
                let (qps, cqs) = (&mut shard.queues.qps, &shard.queues.resources.cqs);
                let only = named.map(|qpn| qps.get(qpn).map(|qp| qp.core.config().send_cq));
                let whole =
                    cqs.iter().filter(|(_, queue)| !queue.broken).map(|(number, _)| Cq(number));
                let struck: Vec<Cq> =
                    whole.filter(|&cq| only.is_none_or(|only| only == Some(cq))).collect();
                struck.into_iter().for_each(|cq| shard.break_cq(cq, INJECTED));
                Ok(())
            }),
            Fault::Fatal => {
                self.fail(INJECTED);
                Ok(())
            }
            Fault::Clear => {
                self.common.doomed.clear();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// It takes the guard by value, so that no caller need keep one in memory.
    #[inline(never)]
    fn let_go(&self, mut shard: Guard<'_, Shard<H>>) {
        if panicking() {
            return self.note_panic();
        }
        if let Some(leftovers) = shard.leave() {
            drop(shard);
            // This fails only if the device is broken, which the next verb will say.
            let _ = self.finish(*leftovers);
        }
    }

    #[cold]
    fn finish(&self, Leftovers { revocations, chores }: Leftovers<H>) -> Result {
        revocations.into_iter().for_each(Revocation::wait);
        chores.into_iter().try_for_each(|chore| match chore {
            Chore::Persist(lane, qpn, parts) => {
                parts.into_iter().for_each(|part| self.host().persist(part));
                let shard = &mut *self.lock(lane)?;
                if let Some(qp) = shard.queues.qps.get(qpn) {
                    qp.core.note_persisted();
                    shard.unattended(|shard| shard.serve(qpn));
                }
                Ok(())
            }
            Chore::AwaitOtherShards => self.for_each_shard(|_| ()),
            Chore::Inject(fault) => self.inject(&fault),
            Chore::Share(request) => {
                // The receiver may have been destroyed meanwhile.
                let _ = self.host().ask_about_xrc(request);
                self.follow_fabric()
            }
            Chore::CatchUp => self.for_each_shard(Shard::catch_up),
        })
    }
}

/// A shard, locked. Letting it go delivers the events that the work has caused, and then does
/// whatever could not be done under the lock.
pub struct Locked<'a, H: Host> {
    /// Only `drop` takes it.
    shard: Option<Guard<'a, Shard<H>>>,
    device: &'a Device<H>,
}

impl<H: Host> Deref for Locked<'_, H> {
    type Target = Shard<H>;

    #[inline(always)]
    fn deref(&self) -> &Shard<H> {
        self.shard.as_ref().expect("it is held")
    }
}

impl<H: Host> DerefMut for Locked<'_, H> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Shard<H> {
        self.shard.as_mut().expect("it is held")
    }
}

impl<H: Host> Drop for Locked<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        let has_loose_ends = |shard: &Guard<'_, Shard<H>>| shard.has_loose_ends() || panicking();
        if let Some(shard) = self.shard.take().filter(has_loose_ends) {
            self.device.let_go(shard);
        }
    }
}
