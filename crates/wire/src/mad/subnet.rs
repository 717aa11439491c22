//! The attributes that InfiniBand SMPs carry.

use crate::layout::layout;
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

overlays! {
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
}

layout! {
    #[derive(Default)]
    pub struct PortInfo[64] {
        m_key: u64 = (0, 0, 64),
        subnet_prefix: u64 = (8, 0, 64),
        lid: u16 = (16, 0, 16),
        sm_lid: u16 = (18, 0, 16),
        capability_mask: u32 = (20, 0, 32),
        m_key_lease: u16 = (26, 0, 16),
        local_port: u8 = (28, 0, 8),
        widths_enabled: u8 = (29, 0, 8),
        widths_supported: u8 = (30, 0, 8),
        width_active: u8 = (31, 0, 8),
        speeds_supported: u8 = (32, 0, 4),
        state: u8 = (32, 4, 4),
        physical_state: u8 = (33, 0, 4),
        default_physical_state: u8 = (33, 4, 4),
        m_key_protection: u8 = (34, 0, 2),
        lmc: u8 = (34, 5, 3),
        speed_active: u8 = (35, 0, 4),
        speeds_enabled: u8 = (35, 4, 4),
        neighbor_mtu: u8 = (36, 0, 4),
        sm_service_level: u8 = (36, 4, 4),
        vl_cap: u8 = (37, 0, 4),
        vl_high_limit: u8 = (38, 0, 8),
        vl_arbitration_high_cap: u8 = (39, 0, 8),
        vl_arbitration_low_cap: u8 = (40, 0, 8),
        mtu_cap: u8 = (41, 4, 4),
        vl_stall_count: u8 = (42, 0, 3),
        queue_lifetime: u8 = (42, 3, 5),
        operational_vls: u8 = (43, 0, 4),
        m_key_violations: u16 = (44, 0, 16),
        pkey_violations: u16 = (46, 0, 16),
        guid_cap: u8 = (50, 0, 8),
        client_reregister: bool = (51, 0, 1),
        subnet_timeout: u8 = (51, 3, 5),
        response_time: u8 = (52, 3, 5),
        error_thresholds: u8 = (53, 0, 8),
        capability_mask_2: u16 = (60, 0, 16),
        extended_speed_active: u8 = (62, 0, 4),
        extended_speeds_supported: u8 = (62, 4, 4),
        extended_speeds_enabled: u8 = (63, 3, 5),
    }

    pub struct ExtendedPortInfo[64] {
        fdr10_supported: bool = (7, 7, 1),
        fdr10_enabled: bool = (11, 7, 1),
        fdr10_active: bool = (15, 7, 1),
    }

    #[derive(Default)]
    pub struct SwitchInfo[64] {
        linear_cap: u16 = (0, 0, 16),
        multicast_cap: u16 = (4, 0, 16),
        linear_top: u16 = (6, 0, 16),
        default_ports: [u8; 3] = (8, 0, 24),
        lifetime: u8 = (11, 0, 5),
        /// A Set clears it by writing 1.
        port_state_change: bool = (11, 5, 1),
        enhanced_port_0: bool = (16, 4, 1),
        multicast_top: u16 = (18, 0, 16),
    }

    /// What a trap carries.
    pub struct Notice[64] {
        generic: bool = (0, 0, 1),
        severity: u8 = (0, 1, 7),
        node_type: u32 = (1, 0, 24),
        trap_number: u16 = (4, 0, 16),
        issuer_lid: u16 = (6, 0, 16),
        details: [u8; 54] = (10, 0, 432),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_lie_where_the_tools_read_them() {
        assert_eq!([size_of::<NodeInfo<0>>(), size_of::<NodeInfo<4>>()], [40, 44]);
        let info = PortInfo { state: 4, physical_state: 5, lmc: 2, ..PortInfo::default() };
        assert_eq!(info.emit()[32..35], [0x04, 0x50, 0x02]);
        assert_eq!(PortInfo::parse(&info.emit()), info);
    }
}
