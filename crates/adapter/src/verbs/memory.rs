//! Protection domains, memory regions and windows.

use crate::device::State;
use crate::direct::frames;
use crate::resources::Users;
use crate::resources::keys::Found;
use crate::{Adapter, Error, Result, WindowKind, require};
use os::memory::Fit;
use rustix::io::Errno;
use shm::Withdrawn;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Access, Pd, Region, RegionKind, Sge, limits};
use wire::Key;

/// Flags that a device may ignore, relaxed ordering among them.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Any memory of the program.
    Program,
    /// Device memory from [`Adapter::allocate_buffer`]: it may be empty and at any iova.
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

impl Adapter {
    pub fn allocate_pd(&self) -> Result<Pd> {
        let pds = &mut self.control()?.resources.pds;
        require!(
            pds.len() < limits::PDS as usize,
            NOMEM,
            "a process can have at most {} PDs",
            limits::PDS
        );
        Ok(Pd(pds.insert(Users::default()) as u32))
    }

    pub fn deallocate_pd(&self, pd: Pd) -> Result {
        let resources = &mut self.lock().resources;
        resources.pd(pd)?.check_none("protection domain")?;
        resources.pds.remove(pd.0 as usize);
        Ok(())
    }

    /// Returns the key, which serves as both lkey and rkey.
    pub fn register(&self, registration: &Registration) -> Result<Key> {
        let state = &mut *self.control()?;
        let (region, shared) = state.check_registration(registration)?;
        let key = state.resources.keys.add_region(&region, shared)?;
        state.count_region(&region, 1);
        Ok(key)
    }

    /// Changes what a key stands for. On failure the region stays as it was.
    pub fn reregister(&self, key: Key, registration: &Registration) -> Result {
        let state = &mut *self.control()?;
        state.catch_up();
        let old = state.resources.keys.changeable_region(key)?;
        let (region, shared) = state.check_registration(registration)?;
        state.resources.keys.publish(key, &region, shared);
        state.count_region(&region, 1);
        state.retire_region(key, &old);
        Ok(())
    }

    /// Once this returns, no byte changes through the key.
    pub fn deregister(&self, key: Key) -> Result {
        let state = &mut *self.lock();
        state.catch_up();
        let old = state.resources.keys.changeable_region(key)?;
        state.resources.keys.remove_region(key);
        state.retire_region(key, &old);
        Ok(())
    }

    /// Faults in parts of on-demand regions.
    pub fn prefetch(&self, pd: Pd, sges: &[Sge], write: bool, fault: bool) -> Result {
        let resources = &self.control()?.resources;
        for sge in sges {
            let key = Key(sge.key);
            let region = resources.keys.region(key);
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
                resources.placement.space.prefetch(start..start + u64::from(sge.length), write);
            }
        }
        Ok(())
    }

    /// Returns the window's first key, which grants nothing until it is bound.
    pub fn allocate_window(&self, pd: Pd, kind: WindowKind) -> Result<Key> {
        let resources = &mut self.control()?.resources;
        resources.pd(pd)?;
        let key = resources.keys.add_window(pd, kind)?;
        resources.pd(pd)?.keys += 1;
        Ok(key)
    }

    /// Takes any of the window's keys.
    pub fn deallocate_window(&self, key: Key) -> Result {
        let state = &mut *self.lock();
        state.catch_up();
        let pd = state.resources.keys.remove_window(key)?;
        state.resources.pd(pd)?.keys -= 1;
        Ok(())
    }

    /// Returns the address of zeroed, page-aligned memory that peers can map.
    pub fn allocate_buffer(&self, length: usize) -> Result<u64> {
        require!(length > 0, INVAL, "a buffer cannot be empty");
        self.control()?
            .resources
            .buffers
            .allocate(length)
            .map_err(Error::from_system("allocate the buffer"))
    }

    pub fn free_buffer(&self, address: u64) -> Result {
        self.lock().resources.buffers.free(address).map_err(Error::from_system("free the buffer"))
    }
}

impl State {
    /// Also says whether the memory lies in one shared mapping.
    fn check_registration(&mut self, registration: &Registration) -> Result<(Region, bool)> {
        let Registration { backing, pd, address, length, iova, access, cpu } = *registration;
        self.resources.pd(pd)?;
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
        let region = Region { kind: RegionKind::Memory, pd, access, iova, length, address, cpu };
        match backing {
            Backing::Null => {
                return Ok((
                    Region { kind: RegionKind::Null, access: Access::LOCAL_WRITE, ..region },
                    false,
                ));
            }
            Backing::Device => return Ok((region, true)),
            Backing::Program => {}
        }
        require!(length > 0, INVAL, "a region cannot be empty");
        let fits = address.checked_add(length).is_some() && iova.checked_add(length).is_some();
        require!(
            fits,
            INVAL,
            "{length} bytes at {address:#x} run past the end of the address space"
        );
        let page = rustix::param::page_size() as u64;
        require!(
            zero_based || iova % page == address % page,
            INVAL,
            "iova {iova:#x} and address {address:#x} differ in their offset within a page"
        );
        if access.contains(Access::ON_DEMAND) {
            return Ok((region, false));
        }
        let write = access.intersects(Access::WRITING | Access::MW_BIND);
        match self.resources.placement.space.examine(address..address + length, write) {
            Fit::Whole { shared, .. } => Ok((region, shared)),
            Fit::BreaksAt(address) => {
                let lack = if write { "not mapped writable" } else { "not mapped readable" };
                Err(Error::new(Errno::FAULT, format!("the memory at {address:#x} is {lack}")))
            }
        }
    }

    fn count_region(&mut self, region: &Region, change: i32) {
        let resources = &mut self.resources;
        let keys = &mut resources.pds[region.pd.0 as usize].keys;
        let hinted = region.cpu.map(|_| &mut resources.placement.hinted_regions);
        for count in [keys].into_iter().chain(hinted) {
            *count = count.wrapping_add_signed(change);
        }
    }

    /// Follows the withdrawal of what a key stood for.
    fn retire_region(&mut self, key: Key, old: &Found<'_>) {
        self.count_region(&old.region, -1);
        self.paths.links.revoke(Withdrawn::Key(key));
        for link in self.paths.links.iter_mut().filter(|_| old.shared) {
            if link.theirs.lease.maps_regions.load(Relaxed) {
                // If the ring is full, the next such hint does this one's job too.
                frames::send_region_gone(link);
            }
        }
    }
}
