//! Send requests, as programs post them.

use crate::{Access, CompletionKind};
use bitflags::bitflags;
use wire::packet::{Extra, FlushScope, Operation, RemoteAddress, Service};
use wire::{Key, QKey, Qpn};

bitflags! {
    /// `enum ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        const FENCE = 1;
        const SIGNALED = 1 << 1;
        const SOLICITED = 1 << 2;
        const INLINE = 1 << 3;
        /// Not in C: its SGE is not the program's, but stands for data that `ibv_wr_*` has copied.
        const COPIED = 1 << 7;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendRequest {
    pub id: u64,
    pub flags: SendFlags,
    pub action: Action,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Action {
    Send(Extra),
    /// The extra is immediate data or nothing.
    Write(RemoteAddress, Extra),
    Read(RemoteAddress),
    CompareSwap {
        remote: RemoteAddress,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        remote: RemoteAddress,
        add: u64,
    },
    /// Its eight bytes come as the request's data.
    AtomicWrite(RemoteAddress),
    Flush {
        remote: RemoteAddress,
        length: u32,
        scope: FlushScope,
    },
    Bind(Bind),
    Invalidate(Key),
}

/// Opens a window on part of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's key from now on. It differs from the last only in its low eight bits.
    pub key: Key,
    pub region: Key,
    pub address: u64,
    pub length: u64,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Target {
    /// The QP that this one is connected to.
    Peer,
    /// One of the XRC peer's shared receive queues, by number.
    SharedQueue(u32),
    Datagram(Datagram),
}

impl Target {
    /// An XRC SRQ's number is drawn from the QP numbers.
    pub(crate) fn shared_queue(&self) -> Option<Qpn> {
        if let Self::SharedQueue(number) = *self { Some(Qpn::new(number)) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub path: Path,
    pub qp: Qpn,
    pub qkey: QKey,
}

/// An address in the form that a carrier uses. The transport only passes it on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub route: u32,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Action {
    /// The operation of its packets, if it sends any.
    #[inline(always)]
    pub(crate) fn operation(&self) -> Option<Operation> {
        Some(match self {
            Self::Send(_) => Operation::Send,
            Self::Write(..) => Operation::Write,
            Self::Read(_) => Operation::Read,
            Self::CompareSwap { .. } => Operation::CompareSwap,
            Self::FetchAdd { .. } => Operation::FetchAdd,
            Self::AtomicWrite(_) => Operation::AtomicWrite,
            Self::Flush { .. } => Operation::Flush,
            Self::Bind(_) | Self::Invalidate(_) => return None,
        })
    }

    /// The peer's memory that it touches, and the right that it needs there.
    #[inline(always)]
    pub fn remote(&self) -> Option<(RemoteAddress, Access)> {
        match *self {
            Self::Write(remote, _) | Self::AtomicWrite(remote) => {
                Some((remote, Access::REMOTE_WRITE))
            }
            Self::Read(remote) => Some((remote, Access::REMOTE_READ)),
            Self::CompareSwap { remote, .. } | Self::FetchAdd { remote, .. } => {
                Some((remote, Access::REMOTE_ATOMIC))
            }
            Self::Flush { remote, scope, .. } => Some((remote, flush_rights(scope))),
            Self::Send(_) | Self::Bind(_) | Self::Invalidate(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn is_offered_by(&self, service: Service) -> bool {
        match self {
            Self::Send(Extra::Invalidate(_)) => service != Service::Ud,
            Self::Send(_) => true,
            Self::Write(_, Extra::Invalidate(_)) => false,
            Self::Write(..) | Self::Bind(_) | Self::Invalidate(_) => service != Service::Ud,
            _ => service.is_reliable(),
        }
    }

    #[inline(always)]
    pub(crate) fn extra(&self) -> Extra {
        match *self {
            Self::Send(extra) | Self::Write(_, extra) => extra,
            _ => Extra::None,
        }
    }

    #[inline(always)]
    pub fn completion_kind(&self) -> CompletionKind {
        match self {
            Self::Send(_) => CompletionKind::Send,
            Self::Write(..) => CompletionKind::Write,
            Self::Read(_) => CompletionKind::Read,
            Self::CompareSwap { .. } => CompletionKind::CompareSwap,
            Self::FetchAdd { .. } => CompletionKind::FetchAdd,
            Self::AtomicWrite(_) => CompletionKind::AtomicWrite,
            Self::Flush { .. } => CompletionKind::Flush,
            Self::Bind(_) => CompletionKind::Bind,
            Self::Invalidate(_) => CompletionKind::Invalidate,
        }
    }
}

pub(crate) fn flush_rights(scope: FlushScope) -> Access {
    Access::from_bits_retain(u32::from(scope.placement & 3) * Access::FLUSH_GLOBAL.bits())
}
