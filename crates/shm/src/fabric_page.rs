//! What the daemon publishes to every member, so that the data path need not ask.

use protocol::{MemberId, NodeId, QpBlock};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

#[repr(C)]
pub struct FabricPage {
    epoch: AtomicU64,
    owners: [AtomicU64; QpBlock::COUNT],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockOwner {
    pub member: MemberId,
    pub node: NodeId,
    /// How many blocks the member had taken before this one.
    pub ordinal: u8,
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
        (word != 0).then_some(BlockOwner {
            member: MemberId(word as u32),
            node: NodeId((word >> 40) as u32),
            ordinal: (word >> 32) as u8,
        })
    }

    pub fn set_owner(&self, block: QpBlock, owner: Option<BlockOwner>) {
        let word = owner.map_or(0, |BlockOwner { member, node, ordinal }| {
            u64::from(node.0) << 40 | u64::from(ordinal) << 32 | u64::from(member.0)
        });
        self.owners[usize::from(block.0)].store(word, Release);
    }
}
