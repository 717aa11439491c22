//! A device's published keys, which its shards and its peers read alike, without a lock.

use shm::{KeyHeader, Record};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use transport::{Access, Pd, Region, RegionKind};
use wire::{Key, Pin, Qpn};

const NAME_MASK: u32 = 0xff_ffff;

/// A secret permutation between a key's top 24 bits and its place in the table, so that the table
/// stays dense while the keys are hard to guess.
#[derive(Clone, Copy, Debug)]
struct Scatter([u32; 3]);

impl Scatter {
    #[inline(always)]
    fn new([offset, first, second]: [u32; 3]) -> Self {
        Self([offset, first | 1, second | 1])
    }

    #[inline(always)]
    fn index(self, key: Key) -> u32 {
        let [offset, first, second] = self.0;
        fold(fold(key.0 >> 8 ^ offset, first), second)
    }

    fn key(self, index: u32, tag: u8) -> Key {
        let [offset, first, second] = self.0;
        Key((unfold(unfold(index, second), first) ^ offset) << 8 | u32::from(tag))
    }
}

#[inline(always)]
fn fold(name: u32, factor: u32) -> u32 {
    let product = name.wrapping_mul(factor) & NAME_MASK;
    product ^ product >> 12
}

fn unfold(folded: u32, factor: u32) -> u32 {
    // Newton's method doubles the right bits of an odd number's inverse with each step.
    let inverse = (0..3).fold(factor, |inverse: u32, _| {
        inverse.wrapping_mul(2u32.wrapping_sub(factor.wrapping_mul(inverse)))
    });
    (folded ^ folded >> 12).wrapping_mul(inverse) & NAME_MASK
}

/// A key's entry in a table.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub region: Region,
    /// The memory lies in one shared mapping.
    pub shared: bool,
    /// Differs for each registration, even under the same key.
    pub stamp: u64,
    record: &'a Record,
}

impl Found<'_> {
    /// Whether the parts of the region that are busy lie on huge pages.
    pub fn is_huge(&self) -> bool {
        self.record.cursor.load(Relaxed) == self.stamp
    }

    pub fn mark_huge(&self) {
        self.record.cursor.store(self.stamp, Relaxed);
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.record.stamp() == self.stamp
    }

    /// Whether it is current, and its pages are still at its address. Only then may a peer go there.
    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        self.is_current() && self.record.flags.load(SeqCst) == 0
    }
}

#[derive(Clone, Copy)]
pub struct KeyTable<'a> {
    scatter: Scatter,
    records: &'a [Record],
}

impl<'a> KeyTable<'a> {
    /// The header's secret is set before its owner can have a queue pair.
    #[inline(always)]
    pub fn new(header: &KeyHeader, records: &'a [Record]) -> Self {
        Self {
            scatter: Scatter::new(header.secret.each_ref().map(|word| word.load(Relaxed))),
            records,
        }
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Found<'a>> {
        let record = self.records.get(self.index(key) as usize)?;
        let (stamp, [owner, iova, length, address, traits]) =
            record.read().filter(|(stamp, _)| *stamp as u32 == key.0)?;
        let kind = match traits as u8 {
            0 => RegionKind::Memory,
            1 => RegionKind::Null,
            2 => RegionKind::Window(None),
            _ => RegionKind::Window(Some(Qpn::new((traits >> 32) as u32))),
        };
        let (pd, pin) = (Pd(owner as u32 & NAME_MASK), Pin((owner >> 40) as u32));
        let access = Access::from_bits_retain(((owner >> 24) as u16).into());
        let cpu = ((traits >> 16) as u16).checked_sub(1);
        let region = Region { kind, pd, access, iova, length, address, pin, cpu };
        Some(Found { region, shared: traits & 0x100 != 0, stamp, record })
    }

    /// The key's tag is not looked at.
    #[inline(always)]
    pub(crate) fn index(&self, key: Key) -> u32 {
        self.scatter.index(key)
    }

    pub(crate) fn key(&self, index: u32, tag: u8) -> Key {
        self.scatter.key(index, tag)
    }

    /// `publication` must differ from the last few, and not be 0.
    pub(crate) fn publish(&self, key: Key, publication: u32, region: &Region, shared: bool) {
        let stamp = u64::from(publication) << 32 | u64::from(key.0);
        self.records[self.index(key) as usize].publish(stamp, words(region, shared));
    }

    /// The word that is not 0 once a region's pin has been displaced.
    pub(crate) fn notice(&self, key: Key) -> &'a AtomicU64 {
        &self.records[self.index(key) as usize].flags
    }

    pub(crate) fn withdraw(&self, index: u32) {
        self.records[index as usize].withdraw();
    }
}

/// What a shard has lately found in its device's table.
pub(crate) struct RecentKeys {
    table: KeyTable<'static>,
    found: [Option<Found<'static>>; 16],
}

impl RecentKeys {
    pub fn new(table: KeyTable<'static>) -> Self {
        Self { table, found: [None; _] }
    }

    #[inline(always)]
    pub fn region(&mut self, key: Key) -> Option<Region> {
        let recent = &mut self.found[(key.0 >> 8) as usize % 16];
        if !recent.as_ref().is_some_and(|found| found.stamp as u32 == key.0 && found.is_current()) {
            refresh(recent, &self.table, key);
        }
        recent.as_ref().map(|found| found.region)
    }
}

#[inline(never)]
fn refresh<'a>(recent: &mut Option<Found<'a>>, table: &KeyTable<'a>, key: Key) {
    *recent = table.find(key);
}

fn words(region: &Region, shared: bool) -> [u64; Record::WORDS] {
    let kind = match region.kind {
        RegionKind::Memory => 0,
        RegionKind::Null => 1,
        RegionKind::Window(None) => 2,
        RegionKind::Window(Some(qp)) => 3 | u64::from(qp.get()) << 32,
    };
    let traits =
        kind | u64::from(shared) << 8 | region.cpu.map_or(0, |cpu| u64::from(cpu) + 1) << 16;
    let owner = u64::from(region.pd.0)
        | u64::from(region.access.bits()) << 24
        | u64::from(region.pin.0) << 40;
    [owner, region.iova, region.length, region.address, traits]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_leads_back_to_its_place() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let scatter = Scatter::new([(); 3].map(|()| random.u32(..)));
            let (index, tag) = (random.u32(..transport::limits::KEYS), random.u8(..));
            let key = scatter.key(index, tag);
            assert_eq!((scatter.index(key), key.0 as u8), (index, tag));
        }
    }
}
