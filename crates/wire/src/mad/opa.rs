//! The attributes that only Omni-Path's MADs carry.

use crate::layout::layout;
use zerocopy::big_endian::{U16, U32, U64};

/// The length of the longest Omni-Path MAD, header included.
pub const MAD_SIZE: usize = 2048;
/// Omni-Path counts data in flits of this many bytes, and pads MADs to whole ones.
pub const FLIT: usize = 8;

/// Ids of SMP attributes that InfiniBand lacks, or uses for something else.
pub mod subnet_attribute {
    pub const SL_TO_SC_TABLE: u16 = 0x17;
    pub const AGGREGATE: u16 = 0x80;
    pub const SC_TO_SL_TABLE: u16 = 0x82;
    pub const PORT_STATE_INFO: u16 = 0x87;
}

pub mod performance_attribute {
    pub const PORT_STATUS: u16 = 0x40;
    pub const CLEAR_PORT_STATUS: u16 = 0x41;
    pub const DATA_PORT_COUNTERS: u16 = 0x42;
    pub const ERROR_PORT_COUNTERS: u16 = 0x43;
    pub const ERROR_INFO: u16 = 0x44;
}

layout! {
    #[derive(Default)]
    pub struct PortInfo[242] {
        lid: u32 = (0, 0, 32),
        vl_cap: u8 = (9, 3, 5),
        led_on: bool = (17, 1, 1),
        configuration_started: bool = (17, 2, 1),
        neighbor_normal: bool = (17, 3, 1),
        physical_state: u8 = (19, 0, 4),
        state: u8 = (19, 4, 4),
        port_type: u8 = (20, 4, 4),
        collective_and_multicast_widths: u8 = (21, 0, 8),
        lmc: u8 = (22, 4, 4),
        sm_service_level: u8 = (23, 3, 5),
        operational_vls: u8 = (25, 3, 5),
        m_key_violations: u16 = (30, 0, 16),
        pkey_violations: u16 = (32, 0, 16),
        sa_qp: u32 = (41, 0, 24),
        neighbor_port: u8 = (44, 0, 8),
        subnet_timeout: u8 = (47, 3, 5),
        speeds_supported: u16 = (48, 0, 16),
        speeds_enabled: u16 = (50, 0, 16),
        speed_active: u16 = (52, 0, 16),
        widths_supported: u16 = (54, 0, 16),
        widths_enabled: u16 = (56, 0, 16),
        width_active: u16 = (58, 0, 16),
        downgrades_supported: u16 = (60, 0, 16),
        downgrades_enabled: u16 = (62, 0, 16),
        transmit_width: u16 = (64, 0, 16),
        receive_width: u16 = (66, 0, 16),
        /// Supported, enabled and active, in five bits each.
        link_modes: u16 = (68, 0, 16),
        /// Supported, enabled and active, in four bits each.
        crc_modes: u16 = (70, 0, 16),
        formats_supported: u16 = (74, 0, 16),
        formats_enabled: u16 = (76, 0, 16),
        sm_lid: u32 = (108, 0, 32),
        subnet_prefix: u64 = (120, 0, 64),
        /// Two lanes to a byte.
        neighbor_mtus: [u8; 16] = (128, 0, 128),
        neighbor_guid: u64 = (208, 0, 64),
        capability_mask: u32 = (216, 0, 32),
        management_allowed: bool = (236, 4, 1),
        neighbor_is_switch: bool = (236, 7, 1),
        mtu_cap: u8 = (237, 4, 4),
        response_time: u8 = (238, 3, 5),
        local_port: u8 = (239, 0, 8),
    }

    pub struct PortStateInfo[8] {
        physical_state: u8 = (3, 0, 4),
        state: u8 = (3, 4, 4),
        transmit_width: u16 = (4, 0, 16),
        receive_width: u16 = (6, 0, 16),
    }

    pub struct SwitchInfo[84] {
        linear_cap: u32 = (0, 0, 32),
        linear_top: u32 = (12, 0, 32),
        lifetime: u8 = (67, 0, 5),
        port_state_change: bool = (67, 5, 1),
        routing_modes_supported: u8 = (74, 0, 8),
        routing_mode_enabled: u8 = (75, 0, 8),
        enhanced_port_0: bool = (76, 4, 1),
        collective_and_multicast_widths: u8 = (77, 0, 8),
    }
}

overlays! {
    /// Comes before each attribute in an aggregate SMP.
    pub struct AggregateMember {
        pub attribute_id: U16,
        /// [`Self::FAILED`], and the length of the attribute in flits.
        pub failure_and_length: U16,
        pub attribute_modifier: U32,
    }

    /// How the PMA's attributes for several ports begin.
    pub struct Selection {
        /// Port 0 is the lowest bit of the last byte.
        pub ports: [u8; 32],
        /// Lanes, counters or records, as the attribute has it.
        pub items: U32,
        pub resolution: U32,
    }

    pub struct PortStatusRequest {
        pub port: u8,
        pub reserved: [u8; 3],
        pub lanes: U32,
    }

    /// 14 counters for each selected lane follow it.
    pub struct PortStatus {
        pub request: PortStatusRequest,
        pub traffic: [U64; 15],
        pub errors: ErrorCounters,
        pub link_quality: u8,
        pub reserved: [u8; 6],
    }

    /// 13 counters for each selected lane follow it.
    pub struct DataPortCounters {
        pub port: u8,
        pub reserved: [u8; 6],
        pub link_quality: u8,
        pub traffic: [U64; 15],
        pub error_summary: U64,
    }

    /// One counter for each selected lane follows it.
    pub struct ErrorPortCounters {
        pub port: u8,
        pub reserved: [u8; 7],
        pub errors: ErrorCounters,
        pub reserved_2: [u8; 7],
    }

    pub struct ErrorCounters {
        pub receive_constraint: U64,
        pub switch_relay: U64,
        pub transmit_discards: U64,
        pub transmit_constraint: U64,
        pub physical_and_configuration: [U64; 5],
        pub link_recoveries: U32,
        pub link_downed: U32,
        pub uncorrectable: u8,
    }

    /// The first error of each kind that a port has seen since it was cleared.
    pub struct ErrorInfo {
        pub port: u8,
        pub reserved: [u8; 7],
        pub receive_error_and_overrun: [u8; 32],
        pub transmit_constraint: ConstraintError,
        pub receive_constraint: ConstraintError,
        pub other_errors: [u8; 16],
    }

    pub struct ConstraintError {
        /// [`Self::RECORDED`] or 0.
        pub status: u8,
        pub reserved: u8,
        pub pkey: U16,
        pub slid: U32,
    }
}

impl AggregateMember {
    pub const FAILED: u16 = 0x8000;
    pub const LENGTH: u16 = 0x7f;
}

impl Selection {
    /// In [`Self::items`] of an ErrorInfo.
    pub const RECEIVE_CONSTRAINT: u32 = 1 << 28;

    pub fn ports(&self) -> impl Iterator<Item = u8> + use<> {
        let mask = self.ports;
        (0..=u8::MAX).filter(move |port| mask[31 - usize::from(port / 8)] >> (port % 8) & 1 != 0)
    }
}

impl ConstraintError {
    pub const RECORDED: u8 = 0x80;
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;
    use zerocopy::FromZeros;

    #[test]
    fn fields_lie_where_the_tools_read_them() {
        assert_eq!([offset_of!(PortStatus, errors), size_of::<PortStatus>()], [128, 216]);
        assert_eq!(size_of::<Selection>() + offset_of!(ErrorInfo, receive_constraint), 88);
        assert_eq!(size_of::<Selection>() + size_of::<ErrorInfo>(), 112);
    }

    #[test]
    fn port_masks_count_from_the_last_byte() {
        let mut selection = Selection::new_zeroed();
        selection.ports[30..].copy_from_slice(&[0x01, 0x02]);
        assert_eq!(selection.ports().collect::<Vec<_>>(), [1, 8]);
    }
}
