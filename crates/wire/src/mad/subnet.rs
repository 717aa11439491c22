//! The attributes that InfiniBand SMPs carry.

use zerocopy::big_endian::{U16, U32, U64};

/// Attribute ids. Omni-Path uses the same ones for its own layouts.
pub mod attribute {
    pub const NOTICE: u16 = 0x02;
    pub const NODE_DESCRIPTION: u16 = 0x10;
    pub const NODE_INFO: u16 = 0x11;
    pub const SWITCH_INFO: u16 = 0x12;
    pub const GUID_INFO: u16 = 0x14;
    pub const PORT_INFO: u16 = 0x15;
    pub const PKEY_TABLE: u16 = 0x16;
    pub const SL_TO_VL_TABLE: u16 = 0x17;
    pub const VL_ARBITRATION_TABLE: u16 = 0x18;
    pub const LINEAR_FORWARDING_TABLE: u16 = 0x19;
    pub const MULTICAST_FORWARDING_TABLE: u16 = 0x1b;
    pub const SM_INFO: u16 = 0x20;
    pub const LED_INFO: u16 = 0x31;
    /// Mellanox's, and the only place where FDR10 shows.
    pub const EXTENDED_PORT_INFO: u16 = 0xff90;
}

/// Bits of [`PortInfo::capability_mask`].
pub mod capability {
    pub const IS_SM: u32 = 1 << 1;
    pub const TRAPS: u32 = 1 << 3;
    pub const SL_MAPPING: u32 = 1 << 6;
    pub const LED_INFO: u32 = 1 << 9;
    pub const SYSTEM_IMAGE_GUID: u32 = 1 << 11;
    pub const EXTENDED_SPEEDS: u32 = 1 << 14;
    pub const MASK_2: u32 = 1 << 15;
    pub const CONNECTION_MANAGEMENT: u32 = 1 << 16;
    pub const VENDOR_CLASSES: u32 = 1 << 20;
    pub const MASK_NOTICE: u32 = 1 << 22;
    pub const CLIENT_REREGISTRATION: u32 = 1 << 25;
}

/// Bits of [`PortInfo::capability_mask_2`].
pub mod capability_2 {
    pub const WIDTH_2X: u16 = 1 << 4;
    pub const HDR: u16 = 1 << 5;
    pub const NDR: u16 = 1 << 10;
}

layouts! {
    /// Two 4-bit fields in one byte.
    pub struct Nibbles {
        byte: u8,
    }

    /// `GAP` is 0 on InfiniBand and 4 on Omni-Path.
    pub struct NodeInfo<const GAP: usize> {
        pub base_version: u8,
        pub class_version: u8,
        pub node_type: u8,
        pub port_count: u8,
        pub reserved: [u8; GAP],
        pub system_image_guid: U64,
        pub node_guid: U64,
        pub port_guid: U64,
        pub partition_cap: U16,
        pub device_id: U16,
        pub revision: U32,
        pub local_port: u8,
        pub vendor_id: [u8; 3],
    }

    pub struct PortInfo {
        pub m_key: U64,
        pub subnet_prefix: U64,
        pub lid: U16,
        pub sm_lid: U16,
        pub capability_mask: U32,
        pub diagnostic_code: U16,
        pub m_key_lease: U16,
        pub local_port: u8,
        pub widths_enabled: u8,
        pub widths_supported: u8,
        pub width_active: u8,
        pub speeds_supported_and_state: Nibbles,
        pub physical_state_and_default: Nibbles,
        /// The M_Key's protection level is in the top two bits.
        pub protection_and_lmc: Nibbles,
        pub speed_active_and_enabled: Nibbles,
        pub neighbor_mtu_and_sm_sl: Nibbles,
        pub vl_cap_and_init_type: Nibbles,
        pub vl_high_limit: u8,
        pub vl_arbitration_caps: [u8; 2],
        pub init_reply_and_mtu_cap: Nibbles,
        pub stall_count_and_queue_life: u8,
        pub operational_vls_and_enforcement: Nibbles,
        pub m_key_violations: U16,
        pub pkey_violations: U16,
        pub qkey_violations: U16,
        pub guid_cap: u8,
        /// The top bit asks clients to register again; the low five are the subnet timeout.
        pub reregister_and_timeout: u8,
        pub response_time: u8,
        pub error_thresholds: Nibbles,
        pub max_credit_hint: U16,
        pub round_trip_latency: U32,
        pub capability_mask_2: U16,
        pub extended_speed_active_and_supported: Nibbles,
        pub extended_speeds_enabled: u8,
    }

    pub struct ExtendedPortInfo {
        pub state_change_enable: U32,
        pub fdr10_supported: U32,
        pub fdr10_enabled: U32,
        pub fdr10_active: U32,
    }

    pub struct SwitchInfo {
        pub linear_cap: U16,
        pub random_cap: U16,
        pub multicast_cap: U16,
        pub linear_top: U16,
        pub default_ports: [u8; 3],
        /// The lifetime is in the top five bits, above [`Self::PORT_STATE_CHANGE`].
        pub lifetime_and_change: u8,
        pub lids_per_port: U16,
        pub partition_enforcement_cap: U16,
        pub flags: u8,
        pub reserved: u8,
        pub multicast_top: U16,
    }

    /// What a trap carries.
    pub struct Notice {
        /// The top bit marks a trap that the specification defines.
        pub generic_and_type: u8,
        pub producer: [u8; 3],
        pub trap_number: U16,
        pub issuer_lid: U16,
        pub toggle_and_count: U16,
        pub details: [u8; 54],
    }
}

impl Nibbles {
    pub const fn new(high: u8, low: u8) -> Self {
        Self { byte: high << 4 | low & 0xf }
    }

    pub const fn high(self) -> u8 {
        self.byte >> 4
    }

    pub const fn low(self) -> u8 {
        self.byte & 0xf
    }
}

impl SwitchInfo {
    pub const PORT_STATE_CHANGE: u8 = 0x04;
    /// In [`Self::flags`].
    pub const ENHANCED_PORT_0: u8 = 0x08;
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::offset_of;

    #[test]
    fn fields_lie_where_the_tools_read_them() {
        assert_eq!([size_of::<NodeInfo<0>>(), size_of::<NodeInfo<4>>()], [40, 44]);
        assert_eq!([size_of::<PortInfo>(), size_of::<Notice>()], [64, 64]);
        assert_eq!(offset_of!(PortInfo, protection_and_lmc), 34);
        assert_eq!(offset_of!(PortInfo, guid_cap), 50);
        assert_eq!(offset_of!(SwitchInfo, multicast_top), 18);
    }
}
