//! The numbers that name queue pairs, packets and memory.

use serde::{Deserialize, Serialize};
use std::fmt;

const MASK_24: u32 = 0xff_ffff;

/// A 24-bit queue pair number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Qpn(u32);

impl Qpn {
    /// Carries subnet management datagrams.
    pub const SUBNET: Self = Self(0);
    /// Carries all other management datagrams, the connection manager's among them.
    pub const GENERAL_SERVICES: Self = Self(1);
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A 24-bit packet sequence number. It wraps, so it has distances but no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    pub const fn get(self) -> u32 {
        self.0
    }

    #[must_use]
    pub const fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    #[must_use]
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How far this lies ahead of `other`; negative for the 2^23 numbers behind it.
    pub const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A local or remote memory key: a 24-bit name and an 8-bit tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(pub u32);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

/// The key that a datagram must show to its destination queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QKey(pub u32);

impl QKey {
    pub const GENERAL_SERVICES: Self = Self(0x8001_0000);

    /// In a send request, such a key stands for the sending queue pair's own.
    pub const fn is_controlled(self) -> bool {
        self.0 >> 31 != 0
    }
}

/// A path MTU. The discriminants are InfiniBand's codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(u8)]
pub enum Mtu {
    #[default]
    B256 = 1,
    B512 = 2,
    B1024 = 3,
    B2048 = 4,
    B4096 = 5,
}

impl Mtu {
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        Some(match code {
            1 => Self::B256,
            2 => Self::B512,
            3 => Self::B1024,
            4 => Self::B2048,
            5 => Self::B4096,
            _ => return None,
        })
    }

    pub const fn code(self) -> u8 {
        self as u8
    }

    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// How many packets, and so PSNs, a message of `length` bytes takes.
    pub const fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_distance_is_a_signed_24_bit_number() {
        assert_eq!(Psn::new(0).since(Psn::new(0xff_ffff)), 1);
        assert_eq!(Psn::new(0x7f_ffff).since(Psn::new(0)), 8_388_607);
        assert_eq!(Psn::new(0x80_0000).since(Psn::new(0)), -8_388_608);
    }

    #[test]
    fn a_message_takes_at_least_one_psn() {
        assert_eq!([0, 1, 1024, 1025].map(|length| Mtu::B1024.packets(length)), [1, 1, 1, 2]);
        assert_eq!(Psn::new(0xff_fffe).plus(Mtu::B1024.packets(4096)), Psn::new(2));
    }
}
