//! What the daemon publishes to every member, so that the data path need not ask.
#![allow(unsafe_code)]

use super::Shareable;
use protocol::{MemberId, QpBlock};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

#[repr(C)]
pub struct FabricPage {
    epoch: AtomicU64,
    owners: [AtomicU64; QpBlock::COUNT],
}

// SAFETY: it holds only atomics.
unsafe impl Shareable for FabricPage {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockOwner {
    pub member: MemberId,
    /// How many blocks the member had taken before this one.
    pub ordinal: u32,
}

impl FabricPage {
    /// Changes whenever an answer to `Describe` or `Route` may have.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    pub fn advance_epoch(&self) {
        self.epoch.fetch_add(1, Release);
    }

    #[inline]
    pub fn owner(&self, block: QpBlock) -> Option<BlockOwner> {
        let word = self.owners[usize::from(block.0)].load(Acquire);
        (word != 0)
            .then_some(BlockOwner { member: MemberId(word as u32), ordinal: (word >> 32) as u32 })
    }

    pub fn set_owner(&self, block: QpBlock, owner: Option<BlockOwner>) {
        let word =
            owner.map_or(0, |owner| u64::from(owner.ordinal) << 32 | u64::from(owner.member.0));
        self.owners[usize::from(block.0)].store(word, Release);
    }
}
