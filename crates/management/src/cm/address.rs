//! The addresses that programs bind and connect to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use wire::cm::ServiceId;
use wire::{Gid, PKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketAddress {
    Ip(SocketAddr),
    Ib(IbAddress),
}

/// An `AF_IB` address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IbAddress {
    pub gid: Gid,
    pub pkey: PKey,
    pub service: ServiceId,
    /// The bits of `service` that the program has chosen.
    pub service_mask: u64,
}

impl IbAddress {
    /// One with the whole service id given.
    pub(super) fn exact(gid: Gid, pkey: PKey, service: ServiceId) -> Self {
        Self { gid, pkey, service, service_mask: u64::MAX }
    }

    /// The partition that it names. Leaving the key out names the default one.
    pub(super) fn partition(&self) -> PKey {
        if self.pkey.partition() == 0 { PKey::DEFAULT } else { self.pkey }
    }
}

impl SocketAddress {
    pub(super) const ANY_IPV4: Self =
        Self::Ip(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0));

    pub(super) fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => ServiceId(address.service.0 & address.service_mask).port(),
        }
    }

    /// Stands for every local address. Loopback does too (`cma_any_addr`).
    pub(super) fn is_wildcard(&self) -> bool {
        match self {
            Self::Ip(address) => address.ip().is_unspecified() || self.is_loopback(),
            Self::Ib(address) => u128::from_be_bytes(address.gid.0) <= 1,
        }
    }

    pub(super) fn is_loopback(&self) -> bool {
        matches!(self, Self::Ip(address) if address.ip().to_canonical().is_loopback())
    }

    /// The wildcard of the same family, with no port.
    pub(super) fn wildcard(&self) -> Self {
        match self {
            Self::Ip(SocketAddr::V4(_)) => Self::ANY_IPV4,
            Self::Ip(SocketAddr::V6(_)) => Self::Ip((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Ib(_) => Self::Ib(IbAddress::default()),
        }
    }

    pub(super) fn same_family(&self, other: &Self) -> bool {
        self.wildcard() == other.wildcard()
    }

    pub(super) fn same_host(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ip(one), Self::Ip(other)) => one.ip() == other.ip(),
            (Self::Ib(one), Self::Ib(other)) => one.gid == other.gid,
            _ => false,
        }
    }
}

impl fmt::Display for SocketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Ib(address) => write!(f, "ib[{}]:{}", address.gid, self.port()),
        }
    }
}
