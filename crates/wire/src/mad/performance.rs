//! The attributes of an InfiniBand performance management agent (PMA).

use zerocopy::big_endian::{U16, U32, U64};

/// Where the attribute starts in the MAD.
pub const DATA_OFFSET: usize = 64;
/// As a port number, asks for the sum over all ports.
pub const ALL_PORTS: u8 = 0xff;

pub mod attribute {
    pub const CLASS_PORT_INFO: u16 = 0x01;
    pub const PORT_COUNTERS: u16 = 0x12;
    pub const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
}

/// Bits of [`ClassPortInfo::capability_mask`].
pub mod capability {
    pub const ALL_PORT_SELECT: u16 = 1 << 8;
    pub const EXTENDED_WIDTH: u16 = 1 << 9;
    pub const XMIT_WAIT: u16 = 1 << 12;
}

overlays! {
    pub struct ClassPortInfo {
        pub base_version: u8,
        pub class_version: u8,
        pub capability_mask: U16,
        pub capability_mask_2_and_response_time: U32,
        pub redirection_and_traps: [u8; 64],
    }

    /// How both kinds of counters begin.
    pub struct Selection {
        pub reserved: u8,
        pub port: u8,
        /// In a Set, a bit for each counter to clear, in the counters' order.
        pub counters: U16,
    }

    /// Each counter stops at its highest value. Data is counted in words of four bytes.
    pub struct PortCounters {
        pub selection: Selection,
        pub symbol_errors: U16,
        pub link_error_recoveries: u8,
        pub link_downed: u8,
        pub receive_errors: U16,
        pub remote_physical_errors: U16,
        pub switch_relay_errors: U16,
        pub transmit_discards: U16,
        pub transmit_constraint_errors: u8,
        pub receive_constraint_errors: u8,
        pub counter_select_2: u8,
        pub integrity_and_overrun_errors: u8,
        pub qp1_dropped: U16,
        pub vl15_dropped: U16,
        pub transmit_data: U32,
        pub receive_data: U32,
        pub transmit_packets: U32,
        pub receive_packets: U32,
        pub transmit_wait: U32,
    }

    pub struct PortCountersExtended {
        pub selection: Selection,
        pub reserved: U32,
        /// Transmitted and then received: data, packets, unicast packets and multicast packets.
        pub counters: [U64; 8],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;

    #[test]
    fn fields_lie_where_the_tools_read_them() {
        assert_eq!(size_of::<ClassPortInfo>(), 72);
        assert_eq!(offset_of!(PortCounters, transmit_data), 24);
        assert_eq!(offset_of!(PortCountersExtended, counters), 8);
    }
}
