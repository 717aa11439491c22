//! The peer's shared regions that are mapped here.

use crate::accelerations::Setting;
use device::Found;
use os::memory::View;
use rustc_hash::FxHashMap;
use wire::Key;

/// Mapping a region costs about as much as this many copies by system call.
const USES_BEFORE_MAPPING: u32 = 16;
const MOST_REGIONS: usize = 4096;

struct Entry {
    stamp: u64,
    uses: u32,
    view: Option<View>,
}

#[derive(Default)]
pub struct Views(FxHashMap<Key, Entry>);

impl Views {
    /// Counts a use of a shared region of `thread`'s process, and maps it once that pays.
    #[inline]
    pub fn of(
        &mut self,
        key: Key,
        found: &Found<'_>,
        thread: u32,
        setting: Setting,
    ) -> Option<&View> {
        if self.0.len() > MOST_REGIONS {
            self.0.clear();
        }
        let fresh = || Entry { stamp: found.stamp, uses: 0, view: None };
        let entry = self.0.entry(key).or_insert_with(fresh);
        if entry.stamp != found.stamp {
            *entry = fresh();
        }
        if entry.uses < USES_BEFORE_MAPPING {
            entry.uses += 1;
            if setting.applies(|| entry.uses == USES_BEFORE_MAPPING) {
                entry.uses = USES_BEFORE_MAPPING;
                let start = found.region.address;
                entry.view = View::of(thread, start..start + found.region.length);
            }
        }
        entry.view.as_ref()
    }

    /// Keeps the regions for which `is_current` says yes to the key and its stamp.
    pub fn retain(&mut self, is_current: impl Fn(Key, u64) -> bool) {
        self.0.retain(|&key, entry| is_current(key, entry.stamp));
    }
}
