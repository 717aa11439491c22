//! Completions. The discriminants are those of `verbs.h`.

use crate::Srq;
use std::fmt;
use wire::packet::Extra;
use wire::{Lid, Qpn, Status};

/// `enum ibv_wc_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum CompletionKind {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    Invalidate = 6,
    Flush = 8,
    AtomicWrite = 9,
    Receive = 128,
    ReceiveWrite = 129,
}

impl fmt::Display for CompletionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "a send",
            Self::Write => "an RDMA write",
            Self::Read => "an RDMA read",
            Self::CompareSwap => "a compare-and-swap",
            Self::FetchAdd => "a fetch-and-add",
            Self::Bind => "a window bind",
            Self::Invalidate => "a local invalidate",
            Self::Flush => "a flush",
            Self::AtomicWrite => "an atomic write",
            Self::Receive | Self::ReceiveWrite => "a receive",
        })
    }
}

/// Who sent a received message, and how it came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub qp: Qpn,
    pub lid: Lid,
    pub pkey_index: u16,
    pub service_level: u8,
    pub path_bits: u8,
    pub has_grh: bool,
}

/// The queue space that polling a completion frees. As on hardware, nothing else frees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Slot {
    /// This many send requests: the completed one and the unsignalled ones before it.
    Sends(u32),
    Receive,
    SharedReceive(Srq),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub kind: CompletionKind,
    pub solicited: bool,
    pub qp: Qpn,
    pub length: u32,
    pub extra: Extra,
    pub origin: Origin,
    pub slot: Slot,
}

impl Default for Completion {
    fn default() -> Self {
        Self::new(0, Status::Success, CompletionKind::Receive, Qpn::default(), Slot::Receive)
    }
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(id: u64, status: Status, kind: CompletionKind, qp: Qpn, slot: Slot) -> Self {
        let (extra, origin) = (Extra::None, Origin::default());
        Self { id, status, kind, solicited: false, qp, length: 0, extra, origin, slot }
    }
}
