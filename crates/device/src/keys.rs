//! Who holds each key: regions, and the windows on them.

use crate::error::{Error, Result};
use crate::host::Tables;
use crate::key_table::KeyTable;
use crate::pool::Pool;
use crate::require;
use rustix::io::Errno;
use shm::KeyHeader;
use std::sync::atomic::Ordering::{Relaxed, Release};
use transport::{Access, Bind, Denial, Pd, Region, RegionKind, limits};
use wire::{Key, Pin, Qpn};

/// `enum ibv_mw_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// Serves its whole domain, and is closed by binding it again.
    Type1,
    /// Serves the QP that bound it, and is closed by invalidating its key.
    Type2,
}

#[derive(Clone, Copy, Debug)]
pub struct Registered {
    pub region: Region,
    /// The memory lies in one shared mapping.
    pub shared: bool,
}

/// What a region holds on to. The rest of it is only in the table.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    pub pd: Pd,
    pub pin: Pin,
    pub is_shared: bool,
    pub names_cpu: bool,
}

impl Registered {
    pub fn holdings(&self) -> Holdings {
        let Region { pd, pin, cpu, .. } = self.region;
        Holdings { pd, pin, is_shared: self.shared, names_cpu: cpu.is_some() }
    }
}

#[derive(Debug)]
enum Holder {
    Region { holdings: Holdings, windows: u32 },
    Window { kind: WindowKind, pd: Pd, bound_to: Option<u32> },
}

/// Whether a key that has just been withdrawn may be in use in another shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Here,
    Anywhere,
}

pub struct Keys {
    pub table: KeyTable<'static>,
    header: &'static KeyHeader,
    holders: Pool<Holder>,
    publications: u32,
    /// Each place's last tag, which its next key must not repeat.
    tags: Vec<u8>,
    random: fastrand::Rng,
}

impl Keys {
    /// Keys are as hard to guess as `secret` is.
    pub fn new(tables: Tables, secret: [u32; 5]) -> Self {
        let ([scatter @ .., high, low], header) = (secret, tables.key_header);
        header.secret.iter().zip(scatter).for_each(|(place, word)| place.store(word, Relaxed));
        Self {
            table: KeyTable::new(header, tables.keys),
            header,
            holders: Pool::new(limits::KEYS),
            publications: 0,
            tags: Vec::new(),
            random: fastrand::Rng::with_seed(u64::from(high) << 32 | u64::from(low)),
        }
    }

    pub fn regions(&self) -> impl Iterator<Item = (Key, Region)> {
        self.holders.iter().filter_map(|(index, holder)| match holder {
            Holder::Region { .. } => Some((self.key_at(index), self.region(self.key_at(index))?)),
            Holder::Window { .. } => None,
        })
    }

    pub fn add_region(&mut self, registered: Registered) -> Result<Key> {
        let key = self.allocate(Holder::Region { holdings: registered.holdings(), windows: 0 })?;
        self.publish(key, &registered.region, registered.shared);
        Ok(key)
    }

    /// Puts another region under `key`, or none, and returns what the one that was there held.
    pub fn replace_region(&mut self, key: Key, new: Option<Registered>) -> Result<Holdings> {
        let index = self.table.index(key);
        let Some(Holder::Region { holdings, windows }) = self.holders.get_mut(index) else {
            return Err(Error::no_such("memory region")());
        };
        require!(
            *windows == 0,
            BUSY,
            "the region is still in use by {windows} × bound memory window"
        );
        let old = *holdings;
        if let Some(new) = new {
            *holdings = new.holdings();
            self.publish(key, &new.region, new.shared);
        } else {
            self.table.withdraw(index);
            self.holders.remove(index);
        }
        Ok(old)
    }

    pub fn add_window(&mut self, pd: Pd, kind: WindowKind) -> Result<Key> {
        self.allocate(Holder::Window { kind, pd, bound_to: None })
    }

    /// Returns the window's domain. The key's tag is not looked at.
    pub fn remove_window(&mut self, key: Key) -> Result<Pd> {
        let index = self.table.index(key);
        let Some(&Holder::Window { pd, .. }) = self.holders.get(index) else {
            return Err(Error::no_such("memory window")());
        };
        self.close_window(index);
        self.holders.remove(index);
        Ok(pd)
    }

    pub fn bind(&mut self, bind: &Bind, qp_pd: Pd, qp: Qpn) -> std::result::Result<Usage, String> {
        let (key, index) = (bind.key, self.table.index(bind.key));
        let Some(&Holder::Window { kind, pd, bound_to }) = self.holders.get(index) else {
            return Err(format!(
                "key {key} names no memory window; only a key's low 8 bits may change"
            ));
        };
        let usage = if bound_to.is_some() { Usage::Anywhere } else { Usage::Here };
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        match kind {
            _ if pd != qp_pd => return Err(Denial::OtherDomain(key).to_string()),
            WindowKind::Type1 if zero_based => {
                return Err("a window of type 1 cannot be zero-based".into());
            }
            WindowKind::Type1 if bind.length == 0 => {
                self.close_window(index);
                return Ok(usage);
            }
            WindowKind::Type2 if bound_to.is_some() => {
                return Err(
                    "a window of type 2 must be invalidated before it is bound again".into()
                );
            }
            WindowKind::Type2 if bind.length == 0 => {
                return Err("a window of type 2 cannot be empty".into());
            }
            _ => {}
        }
        let region = self.region(bind.region).filter(|region| region.kind == RegionKind::Memory);
        let region = region.ok_or_else(|| Denial::Unknown(bind.region).to_string())?;
        let writes = bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let needed = Access::MW_BIND | if writes { Access::LOCAL_WRITE } else { Access::empty() };
        let address = region
            .grant(bind.region, pd, needed, bind.address, bind.length)
            .map_err(|denial| denial.to_string())?;

        self.close_window(index);
        self.set_binding(index, Some(self.table.index(bind.region)));
        let kind = RegionKind::Window((kind == WindowKind::Type2).then_some(qp));
        let iova = if zero_based { 0 } else { bind.address };
        self.tags[index as usize] = key.0 as u8;
        self.publish(
            key,
            &Region { kind, access: bind.access, iova, length: bind.length, address, ..region },
            false,
        );
        Ok(usage)
    }

    /// Only the queue pair that bound a window can invalidate it (IBTA volume 1, section 10.6.7.2), and no other
    /// can be using it.
    pub fn invalidate(&mut self, key: Key, pd: Pd, qp: Qpn) -> std::result::Result<(), String> {
        let region = self.region(key).ok_or_else(|| Denial::Unknown(key).to_string())?;
        match region.kind {
            _ if region.pd != pd => Err(Denial::OtherDomain(key).to_string()),
            RegionKind::Window(Some(binder)) if binder != qp => {
                Err(Denial::OtherQp(key).to_string())
            }
            RegionKind::Window(Some(_)) => {
                self.close_window(self.table.index(key));
                Ok(())
            }
            _ => {
                Err(format!("key {key} cannot be invalidated: it is not a memory window of type 2"))
            }
        }
    }

    fn region(&self, key: Key) -> Option<Region> {
        self.table.find(key).map(|found| found.region)
    }

    fn key_at(&self, index: u32) -> Key {
        self.table.key(index, self.tags[index as usize])
    }

    fn publish(&mut self, key: Key, region: &Region, shared: bool) {
        self.publications = self.publications.checked_add(1).unwrap_or(1);
        self.table.publish(key, self.publications, region, shared);
    }

    /// Peers never copy through a window by themselves, so withdrawing it is enough.
    fn close_window(&mut self, index: u32) {
        self.table.withdraw(index);
        self.set_binding(index, None);
    }

    fn set_binding(&mut self, window: u32, region: Option<u32>) {
        let Some(Holder::Window { bound_to, .. }) = self.holders.get_mut(window) else { return };
        for (region, change) in [(std::mem::replace(bound_to, region), -1), (region, 1)] {
            if let Some(Holder::Region { windows, .. }) =
                region.and_then(|region| self.holders.get_mut(region))
            {
                *windows = windows.wrapping_add_signed(change);
            }
        }
    }

    fn allocate(&mut self, holder: Holder) -> Result<Key> {
        let full = || {
            Error::new(
                Errno::NOMEM,
                format!("a process can have at most {} memory keys", limits::KEYS),
            )
        };
        let index = self.holders.vacancy().ok_or_else(full)?;
        self.holders.insert(index, holder);
        if index as usize == self.tags.len() {
            self.tags.push(0);
            self.header.used.store(index + 1, Release);
        }
        // Programs take a key of 0 for none.
        let last = self.tags[index as usize];
        let tag =
            std::iter::repeat_with(|| self.random.u8(1..)).find(|&tag| tag != last).unwrap_or(1);
        self.tags[index as usize] = tag;
        Ok(self.key_at(index))
    }
}
