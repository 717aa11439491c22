//! The header of the reliable multi-packet protocol (RMPP), which follows the common one.

use super::{Class, MadHeader};
use zerocopy::FromBytes;
use zerocopy::big_endian::U32;

overlays! {
    pub struct RmppHeader {
        pub version: u8,
        pub kind: u8,
        /// The response time is in the top five bits.
        pub flags: u8,
        pub status: u8,
        /// Counted from 1.
        pub segment: U32,
        /// A payload's length in the first and last segments; the window's end in an ACK.
        pub length_or_window: U32,
    }
}

impl RmppHeader {
    /// Where the payload starts in the MAD. A class's own header counts as payload.
    pub const END: usize = MadHeader::SIZE + size_of::<Self>();
    pub const VERSION: u8 = 1;

    pub const DATA: u8 = 1;
    pub const ACK: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ABORT: u8 = 4;

    pub const ACTIVE: u8 = 1;
    pub const FIRST: u8 = 2;
    pub const LAST: u8 = 4;

    /// The RMPP header of `mad`, if its class has one and it is in use.
    pub fn active_in(mad: &[u8]) -> Option<Self> {
        data_offset(MadHeader::of(mad)?.class)?;
        let (header, _) = Self::read_from_prefix(&mad[MadHeader::SIZE..]).ok()?;
        (header.flags & Self::ACTIVE != 0).then_some(header)
    }
}

/// The length of the headers that every segment repeats, for a class that can use RMPP.
pub const fn data_offset(class: Class) -> Option<usize> {
    match class.0 {
        0x03 => Some(56),
        0x06 | 0x10 | 0x12 => Some(64),
        0x30..=0x4f => Some(40),
        _ => None,
    }
}

/// The vendor that a MAD of a class with an OUI belongs to.
pub fn oui(mad: &[u8]) -> Option<[u8; 3]> {
    mad.get(RmppHeader::END + 1..)?.first_chunk().copied()
}
