//! The 24 bytes that every MAD starts with.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The length of an InfiniBand MAD, header included.
pub const MAD_SIZE: usize = 256;

/// A management class: which service a MAD is for.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Class(pub u8);

impl Class {
    pub const SUBNET: Self = Self(0x01);
    pub const SUBNET_ADMINISTRATION: Self = Self(0x03);
    pub const PERFORMANCE: Self = Self(0x04);
    pub const CONNECTION: Self = Self(0x07);
    pub const SUBNET_DIRECTED: Self = Self(0x81);

    /// Such MADs are SMPs, and travel between QP0s.
    pub const fn is_subnet(self) -> bool {
        matches!(self, Self::SUBNET | Self::SUBNET_DIRECTED)
    }

    /// Such a class means something only together with a vendor's OUI.
    pub const fn has_oui(self) -> bool {
        matches!(self.0, 0x30..=0x4f)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Method(pub u8);

impl Method {
    pub const GET: Self = Self(0x01);
    pub const SET: Self = Self(0x02);
    pub const SEND: Self = Self(0x03);
    pub const TRAP: Self = Self(0x05);
    pub const TRAP_REPRESS: Self = Self(0x07);
    /// Answers both [`Self::GET`] and [`Self::SET`].
    pub const GET_RESPONSE: Self = Self(0x81);

    /// The method of what goes the other way in the same transaction.
    #[must_use]
    pub const fn reversed(self) -> Self {
        Self(self.0 ^ 0x80)
    }

    pub const fn is_response(self) -> bool {
        self.0 & 0x80 != 0 || self.0 == Self::TRAP_REPRESS.0
    }
}

/// Why a request was not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Status {
    BadVersion = 0x04,
    BadMethod = 0x08,
    /// The method is known, but not for this attribute.
    BadAttribute = 0x0c,
    /// A value in the attribute or its modifier is wrong.
    BadField = 0x1c,
    /// From an Omni-Path PMA: the reply would not fit a MAD.
    TooLarge = 0x100,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct MadHeader {
    pub base_version: u8,
    pub class: Class,
    pub class_version: u8,
    pub method: Method,
    pub status: U16,
    /// In a directed SMP, the hop pointer and the hop count.
    pub class_specific: [u8; 2],
    pub transaction_id: U64,
    pub attribute_id: U16,
    pub reserved: U16,
    pub attribute_modifier: U32,
}

impl MadHeader {
    pub const SIZE: usize = size_of::<Self>();
    pub const INFINIBAND_VERSION: u8 = 1;
    /// Both the base version and the class version of Omni-Path's own MADs.
    pub const OPA_VERSION: u8 = 0x80;
    const RETURNING: u16 = 0x8000;

    /// An InfiniBand header with no status and no modifier.
    pub fn new(
        class: Class,
        class_version: u8,
        method: Method,
        transaction_id: u64,
        attribute_id: u16,
    ) -> Self {
        Self {
            base_version: Self::INFINIBAND_VERSION,
            class,
            class_version,
            method,
            transaction_id: transaction_id.into(),
            attribute_id: attribute_id.into(),
            ..Self::default()
        }
    }

    /// The header of `mad`, unless it is too short to have one.
    pub fn of(mad: &[u8]) -> Option<&Self> {
        Some(Self::ref_from_prefix(mad).ok()?.0)
    }

    pub fn of_mut(mad: &mut [u8]) -> Option<&mut Self> {
        Some(Self::mut_from_prefix(mad).ok()?.0)
    }

    /// Whether this is a directed SMP on its way back.
    pub fn is_returning(&self) -> bool {
        self.class == Class::SUBNET_DIRECTED && self.status.get() & Self::RETURNING != 0
    }

    /// Turns the header of a Get or Set into that of its response.
    pub fn answer(&mut self, outcome: Result<(), Status>) {
        let direction = if self.class == Class::SUBNET_DIRECTED { Self::RETURNING } else { 0 };
        self.method = Method::GET_RESPONSE;
        self.status.set(direction | outcome.err().map_or(0, |status| status as u16));
    }

    pub const fn is_opa(&self) -> bool {
        self.base_version == Self::OPA_VERSION
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_matches_its_bytes() {
        let bytes = *b"\x01\x07\x02\x03\0\0\0\0\x01\x02\x03\x04\x05\x06\x07\x08\0\x10\0\0\0\0\0\0";
        let header =
            MadHeader::new(Class::CONNECTION, 2, Method::SEND, 0x0102_0304_0506_0708, 0x10);
        assert_eq!(header.as_bytes(), bytes);
        assert_eq!(MadHeader::of(&bytes), Some(&header));
        assert_eq!(MadHeader::of(&bytes[..23]), None);
    }
}
