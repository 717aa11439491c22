//! What a program and its fabric's daemon say to each other.
//!
//! A member sends a [`Request`] and waits for its [`Reply`]. When the daemon has [`Notice`]s for
//! it, it rings the member's doorbell and the member comes for them. So one socket does for both,
//! and the daemon never waits for a program.

use crate::faults::{Orders, Spec};
use crate::files::{DeviceFile, FileId, Operation, Outcome};
use crate::numbers::{Lane, MemberId, Station};
use crate::{status, xrc};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use wire::{Address, Gid, Guid, Lid, LinkKind, Mtu, NodeId, PKey, PortChange, PortState, QpBlock};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Device`]. Needs no membership.
    Describe { node: NodeId },
    /// Makes this connection a member until it closes. Answered by [`Reply::Joined`].
    Join { node: NodeId },
    /// Answered by [`Reply::Network`], or by [`Reply::Done`] if the fabric has no network.
    OpenNetwork,
    /// Answered by [`Reply::Orders`]. Later ones come as notices.
    TakeOrders,
    /// Answered by [`Reply::QpBlock`], once the block shows in the fabric's page.
    TakeQpBlock,
    /// Answered by [`Reply::Notice`], or by [`Reply::Done`] if there is none. It also says that the
    /// member has dealt with the one before.
    TakeNotice,
    /// Comes before an address is first used. Answered by [`Reply::Resolved`], or by
    /// [`Reply::Done`] while the next hop is being looked for.
    Resolve { address: Address },
    /// Answered by [`Reply::Routes`], which hold until the fabric's epoch changes.
    Routes { addresses: Vec<Address> },
    /// Answered by [`Reply::Xrc`].
    Xrc(xrc::Request),
    /// A lane's first QP has attached to a multicast group. Answered by [`Reply::Done`].
    Subscribe(Subscription),
    /// Its last one has detached. Answered by [`Reply::Done`].
    Unsubscribe(Subscription),
    /// Answered by [`Reply::Done`], which carries the socket that stands for the open file. It
    /// holds one datagram while the file is readable, and closing it closes the file.
    Open { node: NodeId, device: DeviceFile },
    /// Answered by [`Reply::Operated`].
    Operate { file: FileId, operation: Operation },
    /// Brings the counters in the node's sysfs tree up to date. Answered by [`Reply::Done`].
    RefreshCounters { node: NodeId },
    /// The command line's first word to a fabric. Answered by [`Reply::Attached`], or by
    /// closing if the fabric has just ended.
    ///
    /// May carry a pidfd: the fabric then lives at least as long as that process.
    Attach { options: FabricOptions, node: Option<String> },
    /// Answered by [`Reply::Status`], which lacks the processes' objects. Hosts that no program
    /// has run on are left out unless `idle_nodes` is set.
    Status { idle_nodes: bool },
    /// Carries a socket, which the member gets with [`Notice::Inspect`]. Answered by
    /// [`Reply::Done`].
    Inspect { member: MemberId },
    /// Keeps the cause of a failure for `softhca status`. A member gets no answer, since it may
    /// hold a lock; anyone else gets [`Reply::Done`].
    Report { cause: String },
    /// The member's device has failed. It gets no answer.
    DeviceFailed,
    /// Injects a fault, perhaps only on one host or in one process. Answered by [`Reply::Done`].
    Fault { spec: Spec, node: Option<String>, pid: Option<u32> },
    /// Keeps the fabric alive until [`Request::Down`]. Answered by [`Reply::Done`].
    Up,
    /// Ends the fabric. The connection closes once nothing of it is left.
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Refused {
        errno: i32,
        cause: String,
    },
    Device(DeviceDescription),
    /// Carries the fabric's shared memory.
    Joined {
        member: MemberId,
    },
    /// Carries the socket on which the packets for the member's QPs arrive.
    Network {
        interface: u32,
    },
    /// Carries the capture file, if there is one.
    Orders(Orders),
    QpBlock(QpBlock),
    Notice(Notice),
    Resolved {
        route: Route,
        /// What a connection is to use in place of its own.
        hop_limit: Option<u8>,
    },
    Routes(Vec<Route>),
    Xrc(xrc::Reply),
    Status(Box<status::FabricStatus>),
    Operated {
        outcome: Outcome,
        /// The caller must take one token from the file's socket.
        recall: bool,
    },
    Attached {
        node: NodeId,
        /// The directory that holds the node's `sys` and `dev` trees.
        root: PathBuf,
    },
}

/// What the command line says about a fabric. `None` means no opinion.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FabricOptions {
    pub link: Option<LinkKind>,
    pub netdev: Option<String>,
    pub topology: Option<PathBuf>,
    pub lid: Option<Lid>,
    pub capture: Option<PathBuf>,
    pub faults: Option<Vec<Spec>>,
    pub seed: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// A member that this one has a link to has gone. Its memory stays until this is dealt with.
    Departed(MemberId),
    Orders(Orders),
    /// Carries a socket, on which the member is to send its [`status::Objects`] without waiting.
    Inspect,
    /// Sent to every member on the port's node, after the epoch has changed.
    Port {
        port: u8,
        change: PortChange,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subscription {
    pub port: u8,
    pub group: Gid,
    pub lane: Lane,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceDescription {
    pub node_guid: Guid,
    pub system_image_guid: Guid,
    /// Port 1 comes first.
    pub ports: Vec<PortDescription>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortDescription {
    pub link: LinkKind,
    pub state: PortState,
    /// InfiniBand's code: 5 is link up.
    pub physical_state: u8,
    pub mtu: Mtu,
    pub lid: Lid,
    pub lid_mask_count: u8,
    pub sm_lid: Lid,
    pub sm_service_level: u8,
    pub subnet_timeout: u8,
    pub capability_mask: u32,
    /// As `ibv_port_attr` codes it.
    pub width: u8,
    /// As `ibv_port_attr` codes it.
    pub speed: u8,
    pub pkeys: Vec<PKey>,
    /// The whole table. An unused entry holds [`Gid::ZERO`].
    pub gids: Vec<GidEntry>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidEntry {
    pub gid: Gid,
    /// The network interface that has this address; 0 except on RoCE.
    pub interface_index: u32,
}

/// Where packets sent to an address end up, and how their receiver sees them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub reach: Reach,
    pub slid: Lid,
    pub dlid: Lid,
    /// The source and destination GIDs, if the receiver is to see a GRH.
    pub gids: Option<(Gid, Gid)>,
    /// The meter in the member's ledger that counts traffic on this route.
    pub meter: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// A port of this fabric.
    Port { node: NodeId, port: u8 },
    /// A multicast group: its members here, and whether the network gets a copy.
    Group { members: Vec<Station>, network: bool },
    /// Another host, by RoCEv2.
    Network,
    /// Packets are lost on the way.
    Nowhere { cause: String },
}
