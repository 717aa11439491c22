//! Moves the busy parts of regions onto huge pages.
//!
//! A copy by system call must pin each of the other process's pages, and on small pages that takes
//! twice as long as the copying.

use device::Found;
use os::memory::HugePages;
use ports::Setting;
use rustc_hash::FxHashMap;
use std::cell::LazyCell;
use transport::{RegionKind, Span};

/// Moving a block costs about as much as is then saved in this many passes over it.
const PASSES: u64 = 32;
/// Each may take a millisecond, so one transfer pays for few.
const MOVES_AT_ONCE: u32 = 4;
const MOST_BLOCKS: usize = 1 << 16;

/// A huge page's worth of a region.
struct Block {
    traffic: u64,
    /// The traffic at which to move it. This doubles each time, so that failures cost little.
    due: u64,
}

pub struct HugePagePromoter {
    setting: Setting,
    huge_pages: LazyCell<Option<HugePages>>,
    /// By the region's stamp and the block's address.
    blocks: FxHashMap<(u64, u64), Block>,
}

impl HugePagePromoter {
    pub fn new(setting: Setting) -> Self {
        let allowed =
            if setting == Setting::Off { || None } else { HugePages::if_allowed as fn() -> _ };
        Self { setting, huge_pages: LazyCell::new(allowed), blocks: FxHashMap::default() }
    }

    /// Counts a long transfer. Returns how many huge pages it has asked for.
    pub fn note(&mut self, found: &Found<'_>, span: Span) -> u32 {
        let region = &found.region;
        let (Some(huge_pages), RegionKind::Memory, false) =
            (*self.huge_pages, region.kind, found.shared || !found.is_in_place())
        else {
            return 0;
        };
        if self.blocks.len() > MOST_BLOCKS {
            self.blocks.clear();
        }
        // Only registered memory is touched: hardware would have made all of that resident.
        let (size, span_end) = (huge_pages.size, span.address + u64::from(span.length));
        let first = region.address.div_ceil(size).max(span.address / size);
        let end =
            (region.address.saturating_add(region.length) / size).min(span_end.div_ceil(size));
        let mut moves = 0;
        for address in (first..end).map(|number| number * size) {
            let fresh = Block {
                traffic: 0,
                due: if self.setting == Setting::On { 0 } else { PASSES * size },
            };
            let block = self.blocks.entry((found.stamp, address)).or_insert(fresh);
            block.traffic += span_end.min(address + size) - span.address.max(address);
            if block.traffic >= block.due && moves < MOVES_AT_ONCE {
                (block.due, moves) = (2 * block.traffic, moves + 1);
                if huge_pages.collapse(address) {
                    found.mark_huge();
                }
            }
        }
        moves
    }
}
