//! The device's limits, as `ibv_query_device` reports them.

use wire::QpBlock;

pub const QPS: u32 = QpBlock::PER_MEMBER * QpBlock::SIZE;
pub const QUEUE_DEPTH: u32 = 1 << 15;
pub const SGES: u32 = 32;
pub const INLINE_BYTES: u32 = 1024;
/// Reads and atomics that one QP may have in flight, in each direction.
pub const READ_DEPTH: u8 = 128;
pub const MESSAGE_BYTES: u32 = 1 << 30;
pub const CQS: u32 = 1 << 20;
pub const CQ_ENTRIES: u32 = 1 << 22;
/// Memory regions and windows together.
pub const KEYS: u32 = 1 << 21;
pub const PDS: u32 = 1 << 20;
pub const SRQS: u32 = 1 << 16;
pub const SRQ_DEPTH: u32 = 1 << 20;
pub const ADDRESS_HANDLES: u32 = 1 << 24;
pub const MULTICAST_GROUPS: u32 = 1 << 13;
pub const QPS_IN_GROUP: u32 = 256;
pub const DEVICE_MEMORY_BYTES: u64 = 1 << 28;
