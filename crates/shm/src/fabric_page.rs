//! What the daemon publishes to every member, so that the data path need not ask.

use protocol::xrc::DomainId;
use protocol::{MemberId, NodeId, QpBlock};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use wire::Qpn;

#[repr(C)]
pub struct FabricPage {
    epoch: AtomicU64,
    owners: [AtomicU64; QpBlock::COUNT],
    receivers: [SharedReceiver; QpBlock::SHARED_NUMBERS as usize],
}

/// The receiving queue pair of an XRC domain that spans members.
#[repr(C)]
pub struct SharedReceiver {
    /// Takes the place of each copy's [cursor](crate::Record::cursor).
    pub cursor: AtomicU64,
    domain: AtomicU64,
    holder: AtomicU64,
}

impl SharedReceiver {
    /// In the cursor: a copy has failed, and the others are about to hear.
    pub const FAILED: u64 = 1 << 63;

    pub fn domain(&self) -> DomainId {
        DomainId(self.domain.load(Acquire))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockOwner {
    pub member: MemberId,
    pub node: NodeId,
    /// How many blocks the member had taken before this one.
    pub ordinal: u8,
}

impl FabricPage {
    /// Changes whenever an answer to `Describe` or `Route` may have, or an XRC domain has news.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Acquire)
    }

    pub fn advance_epoch(&self) {
        self.epoch.fetch_add(1, Release);
    }

    #[inline]
    pub fn owner(&self, block: QpBlock) -> Option<BlockOwner> {
        BlockOwner::in_word(&self.owners[usize::from(block.0)])
    }

    pub fn set_owner(&self, block: QpBlock, owner: Option<BlockOwner>) {
        self.owners[usize::from(block.0)].store(owner.map_or(0, BlockOwner::to_word), Release);
    }

    /// For a shared receiver, that is one of the members which have a handle for it.
    #[inline]
    pub fn owner_of(&self, qpn: Qpn) -> Option<BlockOwner> {
        self.owner(QpBlock::of(qpn)).or_else(|| BlockOwner::in_word(&self.receiver(qpn)?.holder))
    }

    #[inline]
    pub fn receiver(&self, qpn: Qpn) -> Option<&SharedReceiver> {
        self.receivers.get(QpBlock::shared_place(qpn)? as usize)
    }

    pub fn show_receiver(&self, qpn: Qpn, domain: DomainId, holder: Option<(MemberId, NodeId)>) {
        let Some((receiver, index)) = self.receiver(qpn).zip(QpBlock::shared_index(qpn)) else {
            return;
        };
        let ordinal = (index / QpBlock::SIZE) as u8;
        let holder = holder.map(|(member, node)| BlockOwner { member, node, ordinal });
        receiver.domain.store(domain.0, Release);
        receiver.holder.store(holder.map_or(0, BlockOwner::to_word), Release);
    }
}

impl BlockOwner {
    #[inline]
    fn in_word(word: &AtomicU64) -> Option<Self> {
        let word = word.load(Acquire);
        (word != 0).then_some(Self {
            member: MemberId(word as u32),
            node: NodeId((word >> 40) as u32),
            ordinal: (word >> 32) as u8,
        })
    }

    fn to_word(self) -> u64 {
        u64::from(self.node.0) << 40 | u64::from(self.ordinal) << 32 | u64::from(self.member.0)
    }
}
