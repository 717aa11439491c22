//! What the daemon hands out.

use serde::{Deserialize, Serialize};
use wire::Qpn;

/// A process that has opened the device. A fabric never reuses an id, and 0 is nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberId(pub u32);

/// One of a member's ways in and out. Queue pairs in different lanes share no queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane(pub u8);

impl Lane {
    pub const COUNT: usize = 32;

    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A member's lane: what a queue pair's packets are addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Station {
    pub member: MemberId,
    pub lane: Lane,
}

/// The QP numbers that share their top twelve bits, all owned by one member.
///
/// The first and last blocks hold the special numbers, and are never handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QpBlock(pub u16);

impl QpBlock {
    pub const SHIFT: u32 = 12;
    pub const SIZE: u32 = 1 << Self::SHIFT;
    pub const COUNT: usize = 1 << (24 - Self::SHIFT);

    #[inline]
    pub const fn of(qpn: Qpn) -> Self {
        Self((qpn.get() >> Self::SHIFT) as u16)
    }

    /// Where a queue pair stands in its owner's tables, if the owner took its block after `ordinal`
    /// others.
    #[inline]
    pub const fn index(qpn: Qpn, ordinal: u32) -> u32 {
        ordinal * Self::SIZE + qpn.get() % Self::SIZE
    }

    pub const fn qpn(self, offset: u32) -> Qpn {
        Qpn::new((self.0 as u32) << Self::SHIFT | offset)
    }
}
