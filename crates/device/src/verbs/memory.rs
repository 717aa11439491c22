//! Protection domains, memory regions and windows.

use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::key_table::Found;
use crate::keys::{Holdings, Registered, WindowKind};
use crate::port::Port;
use crate::registry::{Registry, Users};
use crate::require;
use crate::shard::Shard;
use rustix::io::Errno;
use shm::Withdrawn;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Access, Pd, Region, RegionKind, Sge, limits};
use wire::{Key, Pin};

/// Flags that a device may ignore, relaxed ordering among them.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Any memory of the program.
    Program,
    /// Device memory: it may be empty and at any iova.
    Device,
    /// Nothing: the null region.
    Null,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    pub backing: Backing,
    pub pd: Pd,
    pub address: u64,
    pub length: u64,
    /// Ignored if the access is zero-based.
    pub iova: u64,
    /// As the program gave it, unknown bits included.
    pub access: Access,
    /// The CPU that its DMA handle names.
    pub cpu: Option<u16>,
}

impl<H: Host> Device<H> {
    pub fn allocate_pd(&self) -> Result<Pd> {
        let (pds, limit) = (&mut self.registry()?.pds, limits::PDS);
        require!(pds.len() < limit as usize, NOMEM, "a process can have at most {limit} PDs");
        Ok(Pd(pds.insert(Users::default()) as u32))
    }

    pub fn deallocate_pd(&self, pd: Pd) -> Result {
        let mut registry = self.registry_to_clear_up()?;
        registry.pd(pd)?.check_none("protection domain")?;
        registry.pds.remove(pd.0 as usize);
        Ok(())
    }

    /// Returns the key, which serves as both lkey and rkey.
    pub fn register(&self, registration: &Registration) -> Result<Key> {
        self.with_pages(registration, None, |registered| {
            let mut registry = self.registry()?;
            registry.pd(registration.pd)?;
            let key = self.common.keys().add_region(registered)?;
            self.count_region(&mut registry, registered.holdings(), 1);
            Ok(key)
        })
    }

    /// Changes what a key stands for. As on mlx5, it keeps its pages unless it `moves`, or comes to
    /// allow writing.
    pub fn reregister(&self, key: Key, registration: &Registration, moves: bool) -> Result {
        self.common.check_working()?;
        let keeps_pages = |old: &Found<'_>| {
            !moves
                && old.region.pin != Pin::NONE
                && (writes(old.region.access) || !writes(registration.access))
        };
        let old = self.common.key_table.find(key).filter(keeps_pages);
        self.with_pages(registration, old.map(|old| (old.region.pin, old.shared)), |new| {
            self.replace_region(key, Some(new)).map(|()| key)
        })?;
        Ok(())
    }

    /// Once this returns, no byte changes through the key.
    pub fn deregister(&self, key: Key) -> Result {
        self.replace_region(key, None)
    }

    /// Lets no new request use a region that is about to be deregistered. It takes no lock, so a
    /// signal handler may call it.
    pub fn close_region(&self, key: Key) {
        self.common.key_table.withdraw(self.common.key_table.index(key));
    }

    /// Faults in parts of on-demand regions.
    pub fn prefetch(&self, pd: Pd, sges: &[Sge], write: bool, fault: bool) -> Result {
        self.common.check_working()?;
        for sge in sges {
            let key = Key(sge.key);
            let region = self.common.key_table.find(key).map(|found| found.region);
            let region = region
                .ok_or_else(|| Error::new(Errno::NOENT, format!("key {key} names no region")))?;
            require!(
                region.access.contains(Access::ON_DEMAND),
                INVAL,
                "key {key} is not an on-demand region"
            );
            let needed = if write { Access::LOCAL_WRITE } else { Access::empty() };
            let start = region.grant(key, pd, needed, sge.address, sge.length.into()).map_err(
                |denial| {
                    let outside = matches!(denial, transport::Denial::OutOfRange { .. });
                    Error::new(if outside { Errno::FAULT } else { Errno::PERM }, denial.to_string())
                },
            )?;
            if fault {
                self.host().prefetch(start..start + u64::from(sge.length), write);
            }
        }
        Ok(())
    }

    /// Returns the window's first key, which grants nothing until it is bound.
    pub fn allocate_window(&self, pd: Pd, kind: WindowKind) -> Result<Key> {
        let mut registry = self.registry()?;
        let users = registry.pd(pd)?;
        self.common.keys().add_window(pd, kind).inspect(|_| users.keys += 1)
    }

    /// Takes any of the window's keys.
    pub fn deallocate_window(&self, key: Key) -> Result {
        self.for_each_shard(Shard::catch_up)?;
        let pd = self.common.keys().remove_window(key)?;
        self.registry_to_clear_up()?.pd(pd)?.keys -= 1;
        self.for_each_shard(|_| ())
    }

    fn replace_region(&self, key: Key, new: Option<Registered>) -> Result {
        self.for_each_shard(Shard::catch_up)?;
        let mut registry = self.registry_to_clear_up()?;
        new.map(|new| registry.pd(new.region.pd).map(drop)).transpose()?;
        let old = self.common.keys().replace_region(key, new)?;
        self.count_region(&mut registry, old, -1);
        if let Some(new) = new {
            self.count_region(&mut registry, new.holdings(), 1);
        }
        drop(registry);
        // Having had a shard's lock also means that no copy of its own is under way.
        self.for_each_shard(|shard| {
            shard.revoke(Withdrawn::Key(key));
            shard
                .ports()
                .filter(|_| old.is_shared)
                .for_each(|(_, port)| port.announce_region_gone());
        })?;
        if new.is_none_or(|new| new.region.pin != old.pin) {
            self.host().unpin(old.pin);
        }
        Ok(())
    }

    fn count_region(&self, registry: &mut Registry, region: Holdings, change: i32) {
        let keys = &mut registry.pds[region.pd.0 as usize].keys;
        *keys = keys.wrapping_add_signed(change);
        if region.names_cpu {
            self.common.steered_regions.fetch_add(change as u32, Relaxed);
        }
    }

    /// Checks a registration, pins its pages unless they are `kept` from before, and has it published.
    fn with_pages(
        &self,
        registration: &Registration,
        kept: Option<(Pin, bool)>,
        publish: impl FnOnce(Registered) -> Result<Key>,
    ) -> Result<Key> {
        let region = registration.check()?;
        let has_pages = region.kind == RegionKind::Memory
            && (region.length > 0 || registration.backing == Backing::Program)
            && !region.access.contains(Access::ON_DEMAND);
        let (pin, shared) = match kept {
            _ if !has_pages => (Pin::NONE, false),
            Some(kept) => kept,
            None => self.host().pin(
                region.address..region.address.saturating_add(region.length.max(1)),
                writes(region.access),
            )?,
        };
        let published = publish(Registered { region: Region { pin, ..region }, shared });
        match published {
            _ if kept.is_some_and(|(kept, _)| kept == pin) => {}
            Ok(key) => self.host().watch_pin(pin, self.common.key_table.notice(key)),
            Err(_) => self.host().unpin(pin),
        }
        published
    }
}

fn writes(access: Access) -> bool {
    access.intersects(Access::WRITING | Access::MW_BIND)
}

impl Registration {
    fn check(&self) -> Result<Region> {
        let Registration { backing, pd, address, length, iova, access, cpu } = *self;
        let access = Access::from_bits(access.bits() & !OPTIONAL_ACCESS).ok_or_else(|| {
            Error::new(
                Errno::INVAL,
                format!("the access flags {:#x} have unknown bits", access.bits()),
            )
        })?;
        let remote = access & (Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require!(
            remote.is_empty() || access.contains(Access::LOCAL_WRITE),
            INVAL,
            "{remote} needs IBV_ACCESS_LOCAL_WRITE too"
        );
        let zero_based = access.contains(Access::ZERO_BASED);
        let iova = if zero_based { 0 } else { iova };
        let region = Region {
            kind: RegionKind::Memory,
            pd,
            access,
            iova,
            length,
            address,
            pin: Pin::NONE,
            cpu,
        };
        match backing {
            Backing::Null => {
                return Ok(Region {
                    kind: RegionKind::Null,
                    access: Access::LOCAL_WRITE,
                    ..region
                });
            }
            Backing::Device => return Ok(region),
            Backing::Program => {}
        }
        // `ib_umem_get` counts pages, not bytes.
        let page = os::memory::page_size();
        require!(
            length > 0 || !address.is_multiple_of(page),
            INVAL,
            "an empty region at the start of a page has no page"
        );
        let fits = address.checked_add(length).is_some() && iova.checked_add(length).is_some();
        require!(
            fits,
            INVAL,
            "{length} bytes at {address:#x} run past the end of the address space"
        );
        require!(
            zero_based || (iova ^ address) & (page - 1) == 0,
            INVAL,
            "iova {iova:#x} and address {address:#x} differ in their offset within a page"
        );
        Ok(region)
    }
}
