//! Keys and rights: the one check that every access to registered memory goes through.

use crate::{Device, limits};
use arrayvec::ArrayVec;
use bitflags::bitflags;

use serde::{Deserialize, Serialize};
use std::fmt;
use wire::packet::RemoteAddress;
use wire::{Key, Pin, Qpn, Span, quirks};

bitflags! {
    /// `enum ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const FLUSH_GLOBAL = 1 << 8;
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl Access {
    /// The rights that let bytes change.
    pub const WRITING: Self =
        Self::LOCAL_WRITE.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flags(f, "IBV_ACCESS_", self)
    }
}

/// Writes flags as a C programmer would.
pub(crate) fn write_flags(
    f: &mut fmt::Formatter<'_>,
    prefix: &str,
    flags: &impl bitflags::Flags,
) -> fmt::Result {
    let names: Vec<String> =
        flags.iter_names().map(|(name, _)| format!("{prefix}{name}")).collect();
    f.write_str(&names.join(" | "))
}

/// A protection domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pd(pub u32);

/// A scatter/gather element, laid out as `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

pub type Spans = ArrayVec<Span, { limits::SGES as usize }>;

/// A request's own buffers. The usual single one needs no allocation.
#[derive(Debug, Default)]
pub(crate) struct SgeList {
    only: Sge,
    several: Vec<Sge>,
    pub length: u64,
}

impl SgeList {
    #[inline(always)]
    pub fn set(&mut self, sges: &[Sge]) {
        self.several.clear();
        self.length = total_length(sges);
        match *sges {
            // The program has just stored the address. One load of the whole element could not
            // be served from that store, and would wait for every store before it.
            [Sge { address, length, key }] => {
                self.only = Sge { address: std::hint::black_box(address), length, key }
            }
            _ => self.several.extend_from_slice(sges),
        }
    }

    /// Leaves anything in `other`.
    #[inline(always)]
    pub fn take_from(&mut self, other: &mut Self) {
        (self.only, self.length) = (other.only, other.length);
        if !self.several.is_empty() || !other.several.is_empty() {
            std::mem::swap(&mut self.several, &mut other.several);
        }
    }

    #[inline(always)]
    pub fn only_key(&self) -> Option<Key> {
        self.several.is_empty().then_some(Key(self.only.key))
    }

    /// Finds a range, given as offset and length, that lies within the buffers.
    #[inline(always)]
    pub fn resolve(
        &self,
        range: (u32, u32),
        (pd, needed): (Pd, Access),
        device: &mut impl Device,
        spans: &mut Spans,
    ) -> Result<(), Box<Denial>> {
        if !self.several.is_empty() {
            return self.resolve_several(range, (pd, needed), device, spans);
        }
        if range.1 > 0 {
            spans.push(resolve_local(device, &self.only, range, pd, needed)?);
        }
        Ok(())
    }

    #[inline(never)]
    fn resolve_several(
        &self,
        (mut offset, mut length): (u32, u32),
        (pd, needed): (Pd, Access),
        device: &mut impl Device,
        spans: &mut Spans,
    ) -> Result<(), Box<Denial>> {
        for sge in &self.several {
            // Like hardware, check only the bytes that move.
            let part = length.min(sge.length.saturating_sub(offset));
            if part > 0 {
                spans.push(resolve_local(device, sge, (offset, part), pd, needed)?);
            }
            (offset, length) = (offset.saturating_sub(sge.length), length - part);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionKind {
    Memory,
    Null,
    /// A window of type 2 serves only the QP that bound it.
    Window(Option<Qpn>),
}

/// What a key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub kind: RegionKind,
    pub pd: Pd,
    pub access: Access,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub length: u64,
    /// Where the first byte is in the owner's memory.
    pub address: u64,
    /// An on-demand region has none, and nor has the null region.
    pub pin: Pin,
    /// The CPU that its DMA handle names.
    pub cpu: Option<u16>,
}

/// Why a key does not grant an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error(
        "key {0} names no region: it is wrong, or stale since its region was deregistered or invalidated"
    )]
    Unknown(Key),
    #[error("key {0} belongs to another protection domain than the queue pair")]
    OtherDomain(Key),
    #[error("key {0} is a window that was bound through another queue pair")]
    OtherQp(Key),
    #[error("key {0} is a window, which only peers can use")]
    NotLocal(Key),
    #[error("key {0} lacks {1}")]
    Lacks(Key, Access),
    #[error(
        "{length} bytes at {address:#x} lie outside key {key}, which covers {size} bytes at {iova:#x}"
    )]
    OutOfRange { key: Key, address: u64, length: u64, iova: u64, size: u64 },
    #[error("the memory at {1:#x} under key {0} is unmapped or protected")]
    Unmapped(Key, u64),
}

impl Region {
    /// Checks an access through `key`, and returns where it starts in the owner's memory.
    #[inline(always)]
    pub fn grant(
        &self,
        key: Key,
        pd: Pd,
        needed: Access,
        address: u64,
        length: u64,
    ) -> Result<u64, Denial> {
        if self.pd != pd {
            return Err(Denial::OtherDomain(key));
        }
        if !self.access.contains(needed) {
            return Err(Denial::Lacks(key, needed.difference(self.access)));
        }
        match address.checked_sub(self.iova) {
            _ if self.kind == RegionKind::Null => Ok(0),
            Some(offset) if offset <= self.length && length <= self.length - offset => {
                Ok(self.address + offset)
            }
            _ => {
                Err(Denial::OutOfRange { key, address, length, iova: self.iova, size: self.length })
            }
        }
    }

    /// Checks a peer's access through `qp`, the owner's queue pair.
    #[inline(always)]
    pub fn grant_remote(
        &self,
        remote: RemoteAddress,
        length: u32,
        needed: Access,
        (pd, qp): (Pd, Qpn),
    ) -> Result<Span, Denial> {
        if matches!(self.kind, RegionKind::Window(Some(binder)) if binder != qp) {
            return Err(Denial::OtherQp(remote.key));
        }
        let address = self.grant(remote.key, pd, needed, remote.address, length.into())?;
        Ok(Span { address, length, pin: self.pin })
    }
}

/// Finds the memory that a peer's request names, and makes sure that touching it is safe.
#[inline(always)]
pub(crate) fn resolve_remote(
    device: &mut impl Device,
    remote: RemoteAddress,
    length: u32,
    needed: Access,
    owner: (Pd, Qpn),
) -> Result<Span, Denial> {
    let Some(region) = device.region(remote.key) else {
        if (remote, length) != quirks::FENCE_READ || needed != Access::REMOTE_READ {
            return Err(Denial::Unknown(remote.key));
        }
        return Ok(Span::unpinned(0, length));
    };
    let span = region.grant_remote(remote, length, needed, owner)?;
    prepare(device, remote.key, &region, span, needed, true)?;
    Ok(span)
}

#[inline(always)]
fn resolve_local(
    device: &mut impl Device,
    sge: &Sge,
    (offset, length): (u32, u32),
    pd: Pd,
    needed: Access,
) -> Result<Span, Denial> {
    let key = Key(sge.key);
    let region = device.region(key).ok_or(Denial::Unknown(key))?;
    if matches!(region.kind, RegionKind::Window(_)) {
        return Err(Denial::NotLocal(key));
    }
    let start = sge.address.wrapping_add(offset.into());
    let span = Span {
        address: region.grant(key, pd, needed, start, length.into())?,
        length,
        pin: region.pin,
    };
    let on_demand = region.access.contains(Access::ON_DEMAND);
    let in_doubt = on_demand || device.is_unattended() && region.kind != RegionKind::Null;
    match prepare(device, key, &region, span, needed, in_doubt) {
        // Its pages have gone past the hooks. On hardware nobody would see the data either.
        Err(_) if !on_demand && needed == Access::LOCAL_WRITE && device.has_vanished(span) => {
            Ok(Span::unpinned(0, length))
        }
        prepared => prepared.map(|()| span),
    }
}

#[inline(always)]
fn prepare(
    device: &mut impl Device,
    key: Key,
    region: &Region,
    span: Span,
    needed: Access,
    may_be_unmapped: bool,
) -> Result<(), Denial> {
    let writes = needed.intersects(Access::WRITING);
    if may_be_unmapped && !device.is_accessible(span, writes) {
        return Err(Denial::Unmapped(key, span.address));
    }
    if writes {
        if let Some(cpu) = region.cpu {
            device.steer_to(cpu);
        }
        // Outgoing data may yet find no room, so it is noted once it has left.
        device.note_traffic(key, span);
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn total_length(sges: &[Sge]) -> u64 {
    match sges {
        [only] => only.length.into(),
        _ => sges.iter().map(|sge| u64::from(sge.length)).sum(),
    }
}
