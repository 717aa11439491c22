//! Linux's `umad` ABI, by which programs send and receive MADs. Fields are in host order unless
//! their type says otherwise.

use zerocopy::big_endian;
use zerocopy::native_endian::{U16, U32, U64};

pub mod ioctl {
    pub const REGISTER_AGENT: u32 = 0xc01c_1b01;
    pub const UNREGISTER_AGENT: u32 = 0x4004_1b02;
    /// Selects the whole [`Header`].
    pub const ENABLE_PKEY: u32 = 0x1b03;
    pub const REGISTER_AGENT_2: u32 = 0xc028_1b04;
}

/// How many agents an open file can have.
pub const MAX_AGENTS: usize = 32;
/// The length of one InfiniBand MAD behind a whole header.
pub const ORDINARY_MESSAGE: usize = Header::SIZE + super::MAD_SIZE;

overlays! {
    /// Comes before each MAD that is read or written. The address is always the other end's.
    pub struct Header {
        pub agent: U32,
        /// An errno, if this is a request coming back unanswered.
        pub status: U32,
        pub timeout_ms: U32,
        pub retries: U32,
        /// Of this header and the MAD.
        pub length: U32,
        pub qpn: big_endian::U32,
        pub qkey: big_endian::U32,
        pub lid: big_endian::U16,
        pub service_level: u8,
        pub path_bits: u8,
        pub grh_present: u8,
        pub gid_index: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
        pub gid: [u8; 16],
        pub flow_label: big_endian::U32,
        pub pkey_index: U16,
        pub reserved: [u8; 6],
    }

    pub struct Registration {
        pub agent: U32,
        pub methods: [U64; 2],
        pub qpn: u8,
        pub class: u8,
        pub class_version: u8,
        pub oui: [u8; 3],
        pub rmpp_version: u8,
        pub padding: u8,
    }

    pub struct Registration2 {
        pub agent: U32,
        pub qpn: U32,
        pub class: u8,
        pub class_version: u8,
        pub reserved: U16,
        pub flags: U32,
        pub methods: [U64; 2],
        pub oui: U32,
        pub rmpp_version: u8,
        pub padding: [u8; 3],
    }
}

impl Header {
    pub const SIZE: usize = size_of::<Self>();
    /// The size for a program that has not asked for P_Key indexes.
    pub const SHORT_SIZE: usize = std::mem::offset_of!(Self, pkey_index);
}

impl Registration2 {
    /// The only flag: the program does RMPP itself.
    pub const USER_RMPP: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_match_the_ioctl_numbers() {
        assert_eq!([Header::SIZE, Header::SHORT_SIZE], [64, 56]);
        assert_eq!(size_of::<Registration>() as u32, ioctl::REGISTER_AGENT >> 16 & 0xff);
        assert_eq!(size_of::<Registration2>() as u32, ioctl::REGISTER_AGENT_2 >> 16 & 0xff);
    }
}
