//! Which process a QP number belongs to.

use crate::Qpn;
use serde::{Deserialize, Serialize};
use std::ops::Range;

impl Qpn {
    /// Whether it is that of a receiver in an XRC domain that spans processes.
    #[inline]
    pub fn is_shared(self) -> bool {
        QpBlock::shared_place(self).is_some()
    }
}

/// The QP numbers that share their top twelve bits, all owned by one member.
///
/// The first and last blocks hold the special numbers, and are never handed out. Nor are the
/// [shared](Self::SHARED) ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QpBlock(pub u16);

impl QpBlock {
    pub const SHIFT: u32 = 12;
    pub const SIZE: u32 = 1 << Self::SHIFT;
    pub const COUNT: usize = 1 << (24 - Self::SHIFT);
    /// The most that one member takes.
    pub const PER_MEMBER: u32 = 16;
    /// For the receivers of XRC domains that span members. In each member's tables they come after
    /// its own blocks.
    pub const SHARED: Range<u16> = 0xfef..0xfff;
    pub const SHARED_NUMBERS: u32 = (Self::SHARED.end - Self::SHARED.start) as u32 * Self::SIZE;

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
        Qpn::new(((self.0 as u32) << Self::SHIFT) + offset)
    }

    /// Which of the shared numbers this is, if any.
    #[inline]
    pub fn shared_place(qpn: Qpn) -> Option<u32> {
        let place = qpn.get().wrapping_sub(Self(Self::SHARED.start).qpn(0).get());
        (place < Self::SHARED_NUMBERS).then_some(place)
    }

    /// Where the queue pair with a shared number stands in the tables of every member.
    pub fn shared_index(qpn: Qpn) -> Option<u32> {
        Some(Self::PER_MEMBER * Self::SIZE + Self::shared_place(qpn)?)
    }
}
