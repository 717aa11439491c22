//! A fabric as `softhca status` shows it. These names are the keys of its JSON.

use crate::numbers::MemberId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use wire::NodeId;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FabricStatus {
    pub daemon_pid: u32,
    /// As `--link` names it.
    pub link: String,
    pub netdev: Option<String>,
    pub nodes: Vec<NodeStatus>,
    pub processes: Vec<ProcessStatus>,
    pub listeners: Vec<Endpoint>,
    /// Every other `rdma_cm` identifier that has an address.
    pub connections: Vec<Endpoint>,
    /// The oldest comes first.
    pub errors: Vec<ErrorRecord>,
}

/// Payload moved since the fabric started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: NodeId,
    pub name: String,
    pub guid: String,
    pub ports: Vec<PortStatus>,
    /// Named as under `hw_counters` in sysfs.
    pub counters: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub number: u8,
    pub state: String,
    pub mtu: u32,
    pub lid: u32,
    /// By index.
    pub gids: BTreeMap<u8, String>,
    pub traffic: Traffic,
}

/// A program, as the kernel names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// 0 if the daemon cannot see into its PID namespace.
    pub pid: u32,
    pub command: String,
}

/// A process that has opened the device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub member: MemberId,
    pub program: Program,
    pub node: NodeId,
    /// What other local processes send to it counts only as their sending.
    pub traffic: Traffic,
    /// The process tells these itself, so one that is stopped has none.
    pub objects: Option<Objects>,
}

/// A process's verbs objects. Each list holds at most [`Self::LONGEST_LIST`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Objects {
    pub qp_count: u32,
    pub region_count: u32,
    pub qps: Vec<QpStatus>,
    pub regions: Vec<RegionStatus>,
    pub dma_handles: Vec<DmaHandleStatus>,
}

impl Objects {
    pub const LONGEST_LIST: usize = 4096;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub number: u32,
    /// `RC`, `UC` or `UD`.
    pub service: String,
    pub state: String,
    pub peer: Option<QpPeer>,
    pub send_queue: Depth,
    /// Of its shared receive queue, if it has one.
    pub receive_queue: Depth,
    /// Its peer is waiting for it to post a receive.
    pub starved: bool,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QpPeer {
    pub qp: u32,
    /// A GID or a LID.
    pub address: String,
    /// How its packets travel.
    pub path: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Depth {
    pub used: u32,
    pub capacity: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegionStatus {
    pub key: u32,
    pub address: u64,
    pub length: u64,
    pub access: Vec<String>,
    /// The CPU that its DMA handle names.
    pub cpu: Option<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DmaHandleStatus {
    pub cpu: Option<u16>,
    pub processing_hint: Option<u8>,
    pub persistent: Option<bool>,
}

/// An `rdma_cm` identifier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// The one that opened its event channel.
    pub program: Program,
    pub port_space: String,
    pub state: String,
    pub address: String,
    pub peer: Option<String>,
    pub qp: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorRecord {
    pub seconds_ago: u64,
    pub program: Program,
    pub cause: String,
}
