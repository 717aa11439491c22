//! The attributes that only Omni-Path's MADs carry.

use super::subnet::Nibbles;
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

layouts! {
    pub struct PortStates {
        pub reserved: u8,
        /// See the constants of this type.
        pub flags: u8,
        pub reserved_2: u8,
        pub physical_and_logical: Nibbles,
    }

    pub struct Negotiated {
        pub supported: U16,
        pub enabled: U16,
        pub active: U16,
    }

    pub struct PortInfo {
        pub lid: U32,
        pub flow_control_mask: U32,
        pub preemption_cap: u8,
        pub vl_cap: u8,
        pub vl_arbitration: [u8; 6],
        pub states: PortStates,
        pub port_type: u8,
        pub collective_and_multicast_widths: u8,
        pub protection_and_lmc: Nibbles,
        pub sm_sl: u8,
        pub init_reason_and_enforcement: u8,
        pub operational_vls: u8,
        pub implicit_pkeys: [U16; 2],
        pub m_key_violations: U16,
        pub pkey_violations: U16,
        pub qkey_violations: U16,
        pub trap_qp: U32,
        pub sa_qp: U32,
        pub neighbor_port: u8,
        pub link_down_reasons: [u8; 2],
        pub reregister_and_timeout: u8,
        pub speed: Negotiated,
        pub width: Negotiated,
        /// Supported, enabled, and active in each direction.
        pub width_downgrade: [U16; 4],
        pub link_mode: U16,
        pub crc_mode: U16,
        pub port_mode: U16,
        /// Supported and enabled.
        pub packet_formats: [U16; 2],
        pub flit_control: [u8; 10],
        pub max_lid: U32,
        pub error_actions_and_buffers: [u8; 16],
        pub sm_lid: U32,
        pub m_key: U64,
        pub subnet_prefix: U64,
        /// Two lanes to a byte.
        pub neighbor_mtus: [Nibbles; 16],
        pub queues_and_addresses: [u8; 64],
        pub neighbor_guid: U64,
        pub capability_mask: U32,
        pub more_capabilities_and_depths: [u8; 16],
        /// [`Self::MANAGEMENT_ALLOWED`], and 1 if the neighbour is a switch.
        pub neighbor_mode: u8,
        pub mtu_cap: u8,
        pub response_time: u8,
        pub local_port: u8,
        pub reserved: [u8; 2],
    }

    pub struct PortStateInfo {
        pub states: PortStates,
        /// Transmit and receive.
        pub active_widths: [U16; 2],
    }

    pub struct SwitchInfo {
        pub linear_cap: U32,
        pub port_group_cap: U32,
        pub multicast_cap: U32,
        pub linear_top: U32,
        pub multicast_top: U32,
        pub collectives_and_addresses: [u8; 47],
        pub lifetime_and_change: u8,
        pub enforcement_and_groups: [u8; 6],
        /// Supported and enabled.
        pub routing_modes: [u8; 2],
        pub flags: u8,
        pub collective_and_multicast_widths: u8,
        pub adaptive_routing_and_capabilities: [u8; 6],
    }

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

impl PortStates {
    pub const LED_ON: u8 = 0x40;
    pub const CONFIGURATION_STARTED: u8 = 0x20;
    pub const NEIGHBOR_NORMAL: u8 = 0x10;
}

impl PortInfo {
    pub const MANAGEMENT_ALLOWED: u8 = 0x08;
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
        assert_eq!(size_of::<PortInfo>(), 242);
        assert_eq!(offset_of!(PortInfo, speed), 48);
        assert_eq!(offset_of!(PortInfo, sm_lid), 108);
        assert_eq!(offset_of!(PortInfo, neighbor_guid), 208);
        assert_eq!(offset_of!(PortInfo, neighbor_mode), 236);
        assert_eq!(size_of::<SwitchInfo>(), 84);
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
