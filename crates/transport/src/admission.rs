//! Which packets a queue pair hears: the checks of IBTA volume 1, section 9.6.1.
//!
//! The owner runs them on each packet. A peer runs them on what the owner has published, before it
//! takes a shortcut and when it explains a timeout.

use crate::{QpKind, QpState};
use wire::packet::Service;
use wire::{Counter, PKey};

/// Stands for the way by which a packet has come: both ends' addresses, or a datagram's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceTag(pub u32);

impl SourceTag {
    /// That of a queue pair whose own address leads nowhere. No packet has it.
    pub const NOWHERE: Self = Self(0);
    /// That of a packet from a host that no queue pair is connected to.
    pub const STRANGER: Self = Self(u32::MAX);
    const NETWORK: u32 = 1 << 31;

    #[inline]
    pub const fn of_port(port: u8) -> Self {
        Self(port as u32)
    }

    /// For a way within a fabric.
    pub const fn local(hash: u64) -> Self {
        Self(hash as u32 & !Self::NETWORK | 1 << 30)
    }

    pub const fn network(number: u32) -> Self {
        Self(number | Self::NETWORK)
    }

    #[inline]
    pub const fn is_network(self) -> bool {
        self.0 & Self::NETWORK != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub state: QpState,
    pub kind: QpKind,
    pub pkey: PKey,
    pub source: SourceTag,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    State,
    Service,
    Source,
    PKey,
}

impl Admission {
    #[inline(always)]
    pub fn check(&self, service: Service, pkey: PKey, source: SourceTag) -> Result<(), Rejection> {
        if !self.state.receives() {
            Err(Rejection::State)
        } else if service != self.kind.service() {
            Err(Rejection::Service)
        } else if source != self.source {
            Err(Rejection::Source)
        } else if !self.pkey.admits(pkey) {
            Err(Rejection::PKey)
        } else {
            Ok(())
        }
    }
}

impl Rejection {
    pub fn counter(self) -> Counter {
        match self {
            Self::State => Counter::QpNotReady,
            Self::Service => Counter::WrongService,
            Self::Source => Counter::WrongSource,
            Self::PKey => Counter::WrongPKey,
        }
    }
}
