//! A queue pair's kind, state and attributes. The discriminants are those of `verbs.h`.

use crate::error::require;
use crate::memory::write_flags;
use crate::{Access, Error, limits};
use bitflags::bitflags;
use serde::{Deserialize, Serialize};
use std::fmt;
use wire::packet::Service;
use wire::{Address, Mtu, Psn, QKey, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    Rc = 2,
    Uc = 3,
    Ud = 4,
    XrcSend = 9,
    XrcReceive = 10,
}

impl QpKind {
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud, Self::XrcSend, Self::XrcReceive]
            .into_iter()
            .find(|&kind| kind as u8 == code)
    }

    #[inline]
    pub const fn service(self) -> Service {
        match self {
            Self::Rc => Service::Rc,
            Self::Uc => Service::Uc,
            Self::Ud => Service::Ud,
            Self::XrcSend | Self::XrcReceive => Service::Xrc,
        }
    }
}

impl fmt::Display for QpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::XrcSend => "XRC_SEND",
            Self::XrcReceive => "XRC_RECV",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpState {
    #[default]
    Reset = 0,
    Init = 1,
    Rtr = 2,
    Rts = 3,
    Sqd = 4,
    Sqe = 5,
    Error = 6,
}

impl QpState {
    pub fn from_code(code: u32) -> Option<Self> {
        use QpState::*;
        [Reset, Init, Rtr, Rts, Sqd, Sqe, Error].get(code as usize).copied()
    }

    #[inline]
    pub const fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

bitflags! {
    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AttributeMask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
        const RATE_LIMIT = 1 << 25;
    }
}

impl fmt::Display for AttributeMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_flags(f, "IBV_QP_", self)
    }
}

/// `struct ibv_qp_attr`, with its field names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub state: QpState,
    pub cur_state: QpState,
    pub en_sqd_async_notify: bool,
    /// Only reported.
    pub sq_draining: bool,
    pub access: Access,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: QKey,
    pub address: Address,
    pub path_mtu: Mtu,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub dest_qp: Qpn,
}

impl Attributes {
    /// Takes over what `mask` names, except the state, after checking the values.
    pub(crate) fn merged(mut self, new: &Self, mask: AttributeMask) -> Result<Self, Box<Error>> {
        macro_rules! take {
            ($($flag:ident => $field:ident,)*) => {
                $(if mask.contains(AttributeMask::$flag) { self.$field = new.$field; })*
            };
        }
        take! {
            ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index,
            PORT => port,
            QKEY => qkey,
            AV => address,
            PATH_MTU => path_mtu,
            TIMEOUT => timeout,
            RETRY_CNT => retry_cnt,
            RNR_RETRY => rnr_retry,
            MIN_RNR_TIMER => min_rnr_timer,
            RQ_PSN => rq_psn,
            SQ_PSN => sq_psn,
            MAX_QP_RD_ATOMIC => max_rd_atomic,
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic,
            DEST_QPN => dest_qp,
        }
        for (name, value, limit) in [
            ("timeout", self.timeout, 31),
            ("min_rnr_timer", self.min_rnr_timer, 31),
            ("max_rd_atomic", self.max_rd_atomic, limits::READ_DEPTH),
            ("max_dest_rd_atomic", self.max_dest_rd_atomic, limits::READ_DEPTH),
        ] {
            require!(value <= limit, Invalid, "{name} is {value}, above the limit of {limit}");
        }
        // Programs pass larger counts and hardware takes them.
        self.retry_cnt = self.retry_cnt.min(7);
        self.rnr_retry = self.rnr_retry.min(7);
        Ok(self)
    }

    /// How many reads and atomics may be in flight. As on mlx5, 0 gives 1.
    #[inline]
    pub fn initiator_depth(&self) -> u8 {
        self.max_rd_atomic.next_power_of_two()
    }

    /// How many reads and atomics can be served at once.
    #[inline]
    pub fn responder_depth(&self) -> u8 {
        self.max_dest_rd_atomic.next_power_of_two()
    }

    /// What peers may do. As on mlx5, a responder depth of 0 turns reads and atomics off.
    #[inline]
    pub fn granted(&self) -> Access {
        match self.max_dest_rd_atomic {
            0 => self.access.difference(Access::REMOTE_READ | Access::REMOTE_ATOMIC),
            _ => self.access,
        }
    }
}
