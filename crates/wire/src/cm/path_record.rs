//! The subnet administrator's description of a path, which `rdma_cm` shows to programs.

use super::{ServiceId, TimeCode};
use crate::layout::layout;
use crate::{Gid, PKey};

layout! {
    pub struct PathRecord[64] {
        service: ServiceId = (0, 0, 64),
        dgid: Gid = (8, 0, 128),
        sgid: Gid = (24, 0, 128),
        dlid: u16 = (40, 0, 16),
        slid: u16 = (42, 0, 16),
        flow_label: u32 = (44, 4, 20),
        hop_limit: u8 = (47, 0, 8),
        traffic_class: u8 = (48, 0, 8),
        reversible: bool = (49, 0, 1),
        pkey: PKey = (50, 0, 16),
        service_level: u8 = (53, 4, 4),
        mtu_selector: u8 = (54, 0, 2),
        mtu_code: u8 = (54, 2, 6),
        rate_selector: u8 = (55, 0, 2),
        rate: u8 = (55, 2, 6),
        lifetime_selector: u8 = (56, 0, 2),
        lifetime: TimeCode = (56, 2, 6),
    }
}

impl PathRecord {
    /// The selector which says that the value beside it is not a bound.
    pub const EXACTLY: u8 = 2;
}
