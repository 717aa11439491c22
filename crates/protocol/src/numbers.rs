//! What the daemon hands out.

use serde::{Deserialize, Serialize};
use wire::Qpn;

/// A process that has opened the device. A fabric never reuses an id, and 0 is nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberId(pub u32);

/// The QP numbers that share their top ten bits, all owned by one member.
///
/// The first and last blocks hold the special numbers and are never handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QpBlock(pub u16);

impl QpBlock {
    pub const SHIFT: u32 = 14;
    pub const SIZE: u32 = 1 << Self::SHIFT;
    pub const COUNT: usize = 1 << (24 - Self::SHIFT);

    pub const fn of(qpn: Qpn) -> Self {
        Self((qpn.get() >> Self::SHIFT) as u16)
    }

    pub const fn qpn(self, offset: u32) -> Qpn {
        Qpn::new((self.0 as u32) << Self::SHIFT | offset)
    }
}
