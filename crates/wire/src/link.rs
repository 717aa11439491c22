//! The first header of a packet on an InfiniBand or Omni-Path link.

use crate::{Lid, PKey};

/// Which header a packet has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFormat {
    /// InfiniBand's local route header, with 16-bit LIDs. Omni-Path calls it 9B.
    Short,
    /// Omni-Path's 16B header, with 24-bit LIDs.
    Long,
}

impl LinkFormat {
    /// The shortest header that holds both LIDs.
    pub const fn between(slid: Lid, dlid: Lid) -> Self {
        if slid.is_extended() || dlid.is_extended() { Self::Long } else { Self::Short }
    }

    pub const fn size(self) -> usize {
        match self {
            Self::Short => 8,
            Self::Long => 16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkHeader {
    pub slid: Lid,
    pub dlid: Lid,
    /// 15 for SMPs.
    pub lane: u8,
    pub service_level: u8,
    pub pkey: PKey,
    /// Whether a GRH comes before the BTH.
    pub global: bool,
    /// The bytes after this header, up to and including the ICRC.
    pub following: usize,
}

impl LinkHeader {
    pub const fn format(&self) -> LinkFormat {
        LinkFormat::between(self.slid, self.dlid)
    }

    pub fn emit(&self, packet: &mut Vec<u8>) {
        match self.format() {
            LinkFormat::Short => packet.extend(self.short().iter().flat_map(|x| x.to_be_bytes())),
            LinkFormat::Long => packet.extend(self.long().iter().flat_map(|x| x.to_le_bytes())),
        }
    }

    fn short(&self) -> [u16; 4] {
        let next_header = if self.global { 3 } else { 2 };
        let words = (LinkFormat::Short.size() + self.following).div_ceil(4) as u16;
        [
            u16::from(self.lane) << 12 | u16::from(self.service_level & 0xf) << 4 | next_header,
            self.dlid.to_short(),
            words & 0x7ff,
            self.slid.to_short(),
        ]
    }

    fn long(&self) -> [u32; 4] {
        const TYPE_16B: u32 = 2;
        const TAIL: usize = 1;
        let [slid, dlid] = [self.slid, self.dlid].map(|lid| {
            if lid.is_multicast() { lid.0 & 0xf_ffff | 0xf0_0000 } else { lid.0 & 0xff_ffff }
        });
        let next_header = if self.global { 0x0a } else { 0x09 };
        let flits = (LinkFormat::Long.size() + self.following + TAIL).div_ceil(8) as u32;
        [
            slid & 0xf_ffff | (flits & 0x7ff) << 20,
            dlid & 0xf_ffff | u32::from(self.lane & 0x1f) << 20 | TYPE_16B << 29,
            next_header | slid >> 20 << 8 | dlid >> 20 << 12 | u32::from(self.pkey.0) << 16,
            0,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn emitted(slid: u32, dlid: u32) -> Vec<u8> {
        let header = LinkHeader {
            slid: Lid(slid),
            dlid: Lid(dlid),
            lane: 0,
            service_level: 1,
            pkey: PKey(0x8001),
            global: false,
            following: 20,
        };
        let mut bytes = Vec::new();
        header.emit(&mut bytes);
        bytes
    }

    #[test]
    fn small_and_multicast_lids_fit_the_short_header() {
        assert_eq!(emitted(0xbfff, 2), b"\x00\x12\x00\x02\x00\x07\xbf\xff");
        assert_eq!(emitted(1, 0xf000_0001), b"\x00\x12\xc0\x01\x00\x07\x00\x01");
    }

    #[test]
    fn an_extended_lid_takes_the_long_header() {
        let expected = b"\x56\x34\x52\x00\x01\x00\x01\x40\x09\x01\x01\x80\0\0\0\0";
        assert_eq!(emitted(0x12_3456, 0x1_0001), expected);
        assert_eq!(emitted(0xc000, 0xf000_0001)[4..10], *b"\x01\x00\x00\x40\x09\xf0");
        assert_eq!(emitted(0xc000, u32::MAX)[4..10], *b"\xff\xff\x0f\x40\x09\xf0");
    }
}
