//! What all of a device's shards use. Its locks are taken last, and only for a moment.

use crate::error::{Error, Result};
use crate::events::Event;
use crate::host::{Host, Tables};
use crate::key_table::KeyTable;
use crate::keys::Keys;
use crate::require;
use os::lock::lock;
use protocol::{DeviceDescription, PortDescription};
use rustix::io::Errno;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use transport::{Path, Status};
use wire::{Address, Gid, GlobalRoute, LinkKind, Qpn};

const BUG: &str = "this is a bug in softhca";

pub struct Common<H> {
    pub host: H,
    pub tables: Tables,
    pub key_table: KeyTable<'static>,
    pub keys: Apart<Mutex<Keys>>,
    /// How many regions name a CPU.
    pub steered_regions: AtomicU32,
    description: Apart<Mutex<Arc<DeviceDescription>>>,
    /// The epoch of the fabric that every shard has followed.
    followed: AtomicU64,
    pub doomed: Doomed,
    /// Why the device has failed, if it has.
    failure: OnceLock<String>,
    /// It has failed by a panic, so its state cannot be trusted even for clearing up.
    is_broken: AtomicBool,
}

/// Keeps what control verbs write off the cache lines that the data path reads.
#[repr(align(128))]
pub struct Apart<T>(pub T);

impl<H: Host> Common<H> {
    pub fn new(host: H, tables: Tables, secret: [u32; 5], description: DeviceDescription) -> Self {
        let keys = Keys::new(tables, secret);
        Self {
            host,
            tables,
            key_table: keys.table,
            keys: Apart(keys.into()),
            steered_regions: AtomicU32::new(0),
            description: Apart(Arc::new(description).into()),
            followed: AtomicU64::new(0),
            doomed: Doomed::default(),
            failure: OnceLock::new(),
            is_broken: AtomicBool::new(false),
        }
    }

    pub fn keys(&self) -> MutexGuard<'_, Keys> {
        lock(&self.keys.0)
    }

    pub fn description(&self) -> Arc<DeviceDescription> {
        lock(&self.description.0).clone()
    }

    pub fn set_description(&self, description: DeviceDescription) {
        *lock(&self.description.0) = Arc::new(description);
    }

    /// Checks an address against its port, and finds the way there. Also gives the hop limit of the
    /// IP route, if there is one.
    pub fn path(&self, address: &Address) -> Result<(Path, Option<u8>)> {
        let description = self.description();
        let (port, global) =
            (port_of(&description, address.port)?, address.global.unwrap_or_default());
        if address.global.is_some() {
            let index = global.sgid_index;
            let in_use =
                port.gids.get(usize::from(index)).is_some_and(|entry| entry.gid != Gid::ZERO);
            require!(in_use, INVAL, "port {} has no GID at sgid_index {index}", address.port);
        } else {
            require!(
                port.link != LinkKind::Roce,
                INVAL,
                "a RoCE address needs a GRH: set is_global, grh.dgid and grh.sgid_index"
            );
        }
        // Connections that differ only in what does not steer them share a route.
        let GlobalRoute { dgid, sgid_index, flow_label, hop_limit, traffic_class } = global;
        let global =
            address.global.map(|_| GlobalRoute { dgid, sgid_index, ..GlobalRoute::default() });
        let found = self.host.resolve(&Address { static_rate: 0, global, ..*address })?;
        let (route, service_level) = (found.route, address.service_level);
        Ok((Path { route, flow_label, hop_limit, traffic_class, service_level }, found.hop_limit))
    }

    /// What the device publishes now holds for this epoch of the fabric.
    pub fn note_followed(&self, epoch: u64) {
        self.followed.store(epoch, Release);
        self.host.note_followed(epoch);
    }

    pub fn is_behind_fabric(&self) -> bool {
        self.tables.fabric.epoch() != self.followed.load(Acquire)
    }

    /// Returns whether this is the device's first failure.
    pub fn note_failure(&self, cause: &str) -> bool {
        let is_first = self.failure.set(cause.to_owned()).is_ok();
        if is_first {
            self.host.report(&format!("the device has failed: {cause}"));
            self.host.raise(Event::DeviceFatal);
        }
        is_first
    }

    #[cold]
    pub fn note_panic(&self) {
        self.is_broken.store(true, Relaxed);
        self.host.play_dead();
        self.note_failure(BUG);
    }

    /// Refuses a verb that needs a working device.
    pub fn check_working(&self) -> Result {
        self.failure.get().map_or(Ok(()), |cause| Err(failed(cause)))
    }

    /// Refuses any verb, even one that clears up.
    #[inline(always)]
    pub fn check_intact(&self) -> Result {
        if self.is_broken.load(Relaxed) { Err(failed(BUG)) } else { Ok(()) }
    }
}

#[cold]
fn failed(cause: &str) -> Error {
    Error::new(Errno::IO, format!("the device has failed: {cause}"))
}

pub fn port_of(description: &DeviceDescription, number: u8) -> Result<&PortDescription> {
    let ports = &description.ports;
    ports.get(usize::from(number).wrapping_sub(1)).ok_or_else(|| {
        Error::new(
            Errno::INVAL,
            format!("there is no port {number}; ports go from 1 to {}", ports.len()),
        )
    })
}

/// Send requests that a fault is to fail: the next of a queue pair, or of any.
#[derive(Default)]
pub struct Doomed {
    has_any: AtomicBool,
    requests: Mutex<Vec<(Option<Qpn>, Status)>>,
}

impl Doomed {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn add(&self, qp: Option<Qpn>, status: Status) {
        self.change(|requests| requests.push((qp, status)));
    }

    pub fn take(&self, qpn: Qpn) -> Option<Status> {
        let applies = |(qp, _): &mut (Option<Qpn>, Status)| qp.is_none_or(|qp| qp == qpn);
        self.change(|requests| requests.extract_if(.., applies).next()).map(|(_, status)| status)
    }

    pub fn clear(&self) {
        self.change(Vec::clear);
    }

    fn change<T>(&self, change: impl FnOnce(&mut Vec<(Option<Qpn>, Status)>) -> T) -> T {
        let mut requests = lock(&self.requests);
        let result = change(&mut requests);
        self.has_any.store(!requests.is_empty(), Relaxed);
        result
    }
}
