//! The key table. It lives on the board, where peers read it with the same code as its owner.

use crate::pool::Pool;
use crate::{Error, Result, require};
use rustix::io::Errno;
use shm::{Board, Record};
use std::sync::atomic::Ordering::Relaxed;
use transport::{Access, Bind, Denial, Pd, Region, RegionKind, limits};
use wire::{Key, Qpn};

const NAME_MASK: u32 = 0xff_ffff;

/// A secret permutation between a key's top 24 bits and its place in the table, so that the table
/// stays dense while the keys are hard to guess.
#[derive(Clone, Copy, Debug)]
struct Scatter([u32; 3]);

impl Scatter {
    fn of(board: &Board) -> Self {
        Self(board.key_secret.0.each_ref().map(|word| word.load(Relaxed)))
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
    let product = name.wrapping_mul(factor | 1) & NAME_MASK;
    product ^ product >> 12
}

fn unfold(folded: u32, factor: u32) -> u32 {
    // Newton's method doubles the right bits of an odd number's inverse with each step.
    let factor = factor | 1;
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
}

/// Looks in any member's table. Its secret is set before it can have a QP.
#[inline(always)]
pub fn on(board: &Board, key: Key) -> Option<Found<'_>> {
    find(board, Scatter::of(board), key)
}

#[inline(always)]
fn find(board: &Board, scatter: Scatter, key: Key) -> Option<Found<'_>> {
    let record = board.keys.get(scatter.index(key) as usize)?;
    let (stamp, [owner, iova, length, address, traits]) =
        record.read().filter(|(stamp, _)| *stamp as u32 == key.0)?;
    let kind = match traits as u8 {
        0 => RegionKind::Memory,
        1 => RegionKind::Null,
        2 => RegionKind::Window(None),
        _ => RegionKind::Window(Some(Qpn::new((traits >> 32) as u32))),
    };
    let (pd, access) = (Pd(owner as u32), Access::from_bits_retain((owner >> 32) as u32));
    let cpu = ((traits >> 16) as u16).checked_sub(1);
    let region = Region { kind, pd, access, iova, length, address, cpu };
    Some(Found { region, shared: traits & 0x100 != 0, stamp, record })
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
    let owner = u64::from(region.pd.0) | u64::from(region.access.bits()) << 32;
    [owner, region.iova, region.length, region.address, traits]
}

/// `enum ibv_mw_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// Serves its whole domain, and is closed by binding it again.
    Type1,
    /// Serves the QP that bound it, and is closed by invalidating its key.
    Type2,
}

#[derive(Debug)]
enum Holder {
    Region { windows: u32 },
    Window { kind: WindowKind, pd: Pd, bound_to: Option<u32> },
}

pub struct Keys {
    board: &'static Board,
    scatter: Scatter,
    holders: Pool<Holder>,
    publications: u32,
    /// Each place's last tag, which its next key must not repeat.
    tags: Vec<u8>,
    random: fastrand::Rng,
}

impl Keys {
    pub fn new(board: &'static Board) -> Result<Self> {
        let mut secret = [0; 20];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())
            .map_err(Error::from_system("get random numbers"))?;
        let [a, b, c, high, low] =
            std::array::from_fn(|word| u32::from_ne_bytes(secret.as_chunks().0[word]));
        for (place, word) in board.key_secret.0.iter().zip([a, b, c]) {
            place.store(word, Relaxed);
        }
        let random = fastrand::Rng::with_seed(u64::from(high) << 32 | u64::from(low));
        let (scatter, holders) = (Scatter::of(board), Pool::new(limits::KEYS));
        Ok(Self { board, scatter, holders, publications: 0, tags: Vec::new(), random })
    }

    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Found<'static>> {
        find(self.board, self.scatter, key)
    }

    #[inline(always)]
    pub fn region(&self, key: Key) -> Option<Region> {
        self.find(key).map(|found| found.region)
    }

    pub fn regions(&self) -> impl Iterator<Item = (Key, Region)> {
        let regions = self.holders.iter().filter(|(_, held)| matches!(held, Holder::Region { .. }));
        regions.filter_map(|(index, _)| {
            let key = Key(self.board.keys[index as usize].stamp() as u32);
            Some((key, self.region(key)?))
        })
    }

    pub fn add_region(&mut self, region: &Region, shared: bool) -> Result<Key> {
        let key = self.allocate(Holder::Region { windows: 0 })?;
        self.publish(key, region, shared);
        Ok(key)
    }

    /// The region under `key`, if no window stands in the way of changing it.
    pub fn changeable_region(&self, key: Key) -> Result<Found<'static>> {
        match (self.find(key), self.holders.get(self.scatter.index(key))) {
            (Some(found), Some(&Holder::Region { windows })) => {
                require!(
                    windows == 0,
                    BUSY,
                    "the region is still in use by {windows} × bound memory window"
                );
                Ok(found)
            }
            _ => Err(Error::no_such("memory region")()),
        }
    }

    pub fn publish(&mut self, key: Key, region: &Region, shared: bool) {
        self.publications = self.publications.checked_add(1).unwrap_or(1);
        let stamp = u64::from(self.publications) << 32 | u64::from(key.0);
        self.board.keys[self.scatter.index(key) as usize].publish(stamp, words(region, shared));
    }

    pub fn remove_region(&mut self, key: Key) {
        let index = self.scatter.index(key);
        self.board.keys[index as usize].withdraw();
        self.holders.remove(index);
    }

    pub fn add_window(&mut self, pd: Pd, kind: WindowKind) -> Result<Key> {
        self.allocate(Holder::Window { kind, pd, bound_to: None })
    }

    /// Returns the window's domain. The key's tag is not looked at.
    pub fn remove_window(&mut self, key: Key) -> Result<Pd> {
        let index = self.scatter.index(key);
        let Some(&Holder::Window { pd, .. }) = self.holders.get(index) else {
            return Err(Error::no_such("memory window")());
        };
        self.close_window(index);
        self.holders.remove(index);
        Ok(pd)
    }

    pub fn bind(&mut self, bind: &Bind, qp_pd: Pd, qp: Qpn) -> std::result::Result<(), String> {
        let (key, index) = (bind.key, self.scatter.index(bind.key));
        let Some(&Holder::Window { kind, pd, bound_to }) = self.holders.get(index) else {
            return Err(format!(
                "key {key} names no memory window; only a key's low 8 bits may change"
            ));
        };
        let zero_based = bind.access.contains(Access::ZERO_BASED);
        match kind {
            _ if pd != qp_pd => return Err(Denial::OtherDomain(key).to_string()),
            WindowKind::Type1 if zero_based => {
                return Err("a window of type 1 cannot be zero-based".into());
            }
            WindowKind::Type1 if bind.length == 0 => {
                self.close_window(index);
                return Ok(());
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
        self.set_binding(index, Some(self.scatter.index(bind.region)));
        let kind = RegionKind::Window((kind == WindowKind::Type2).then_some(qp));
        let iova = if zero_based { 0 } else { bind.address };
        self.tags[index as usize] = key.0 as u8;
        self.publish(
            key,
            &Region { kind, access: bind.access, iova, length: bind.length, address, ..region },
            false,
        );
        Ok(())
    }

    pub fn invalidate(&mut self, key: Key, pd: Pd) -> std::result::Result<(), String> {
        let region = self.region(key).ok_or_else(|| Denial::Unknown(key).to_string())?;
        match region.kind {
            _ if region.pd != pd => Err(Denial::OtherDomain(key).to_string()),
            RegionKind::Window(Some(_)) => {
                self.close_window(self.scatter.index(key));
                Ok(())
            }
            _ => {
                Err(format!("key {key} cannot be invalidated: it is not a memory window of type 2"))
            }
        }
    }

    /// Peers never copy through a window by themselves, so withdrawing it is enough.
    fn close_window(&mut self, index: u32) {
        self.board.keys[index as usize].withdraw();
        self.set_binding(index, None);
    }

    fn set_binding(&mut self, window: u32, region: Option<u32>) {
        let Some(Holder::Window { bound_to, .. }) = self.holders.get_mut(window) else { return };
        for (region, change) in [(std::mem::replace(bound_to, region), -1), (region, 1)] {
            if let Some(Holder::Region { windows }) =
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
        self.tags.resize(self.tags.len().max(index as usize + 1), 0);
        // Programs take a key of 0 for none.
        let last = self.tags[index as usize];
        let tag =
            std::iter::repeat_with(|| self.random.u8(1..)).find(|&tag| tag != last).unwrap_or(1);
        self.tags[index as usize] = tag;
        Ok(self.scatter.key(index, tag))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_leads_back_to_its_place() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let scatter = Scatter([(); 3].map(|()| random.u32(..)));
            let (index, tag) = (random.u32(..limits::KEYS), random.u8(..));
            let key = scatter.key(index, tag);
            assert_eq!((scatter.index(key), key.0 as u8), (index, tag));
        }
    }
}
