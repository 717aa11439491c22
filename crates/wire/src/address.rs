//! How ports are addressed: LIDs, GIDs, GUIDs and partitions.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A local identifier. Always 32 bits, as on Omni-Path; only the user ABI narrows it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Lid(pub u32);

impl Lid {
    pub const NONE: Self = Self(0);
    pub const FIRST_MULTICAST: Self = Self(0xf000_0000);
    pub const PERMISSIVE: Self = Self(u32::MAX);

    /// Widens a 16-bit LID, moving the multicast and permissive ones to their 32-bit places.
    pub const fn from_short(lid: u16) -> Self {
        match lid {
            0xffff => Self::PERMISSIVE,
            0xc000.. => Self(Self::FIRST_MULTICAST.0 + (lid - 0xc000) as u32),
            _ => Self(lid as u32),
        }
    }

    /// Undoes [`Self::from_short`]. An extended LID keeps only its low 16 bits.
    pub const fn to_short(self) -> u16 {
        if self.is_multicast() { self.0 as u16 | 0xc000 } else { self.0 as u16 }
    }

    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::FIRST_MULTICAST.0 && self.0 != Self::PERMISSIVE.0
    }

    /// A unicast LID that InfiniBand's 16 bits cannot express.
    pub const fn is_extended(self) -> bool {
        self.0 >= 0xc000 && self.0 < Self::FIRST_MULTICAST.0
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A globally unique identifier of a node or port.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Guid(pub u64);

/// A global identifier. On RoCE it is an IP address, with IPv4 in its mapped form.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub const ZERO: Self = Self([0; 16]);
    /// The subnet prefix that a port has until a subnet manager gives it another.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
    const OPA_OUI: u64 = 0x00_066a;

    pub const fn new(subnet_prefix: u64, interface_id: u64) -> Self {
        Self(((subnet_prefix as u128) << 64 | interface_id as u128).to_be_bytes())
    }

    /// The GID that carries an Omni-Path LID whole through interfaces with 16 bits for it.
    pub const fn opa(subnet_prefix: u64, lid: Lid) -> Self {
        Self::new(subnet_prefix, Self::OPA_OUI << 40 | lid.0 as u64)
    }

    /// The LID in an OPA GID. Only on an Omni-Path port does it mean one.
    pub const fn opa_lid(self) -> Option<Lid> {
        let id = self.interface_id();
        if id >> 40 == Self::OPA_OUI { Some(Lid(id as u32)) } else { None }
    }

    pub const fn subnet_prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    pub const fn interface_id(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    pub const fn to_ip(self) -> IpAddr {
        Ipv6Addr::from_octets(self.0).to_canonical()
    }

    pub const fn is_multicast(self) -> bool {
        self.to_ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from_octets(self.0).fmt(f)
    }
}

/// A partition key: 15 bits name the partition, and the top bit grants full membership.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PKey(pub u16);

impl PKey {
    pub const DEFAULT: Self = Self(0xffff);
    /// Limited membership of the default partition, which Omni-Path keeps for management.
    pub const LIMITED_DEFAULT: Self = Self(0x7fff);

    pub const fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Two ends may talk if they share a valid partition and one is a full member.
    pub const fn admits(self, other: Self) -> bool {
        self.partition() != 0
            && self.partition() == other.partition()
            && (self.0 | other.0) >> 15 != 0
    }
}

/// An address vector: where a queue pair or an address handle sends, and from which port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    /// Counted from 1.
    pub port: u8,
    pub dlid: Lid,
    pub service_level: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    pub global: Option<GlobalRoute>,
}

/// The part of an address vector that fills the GRH or IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub sgid_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_lids_keep_their_kind() {
        assert_eq!(Lid::from_short(0xbfff), Lid(0xbfff));
        assert_eq!(Lid::from_short(0xc001), Lid(0xf000_0001));
        assert_eq!(Lid::from_short(0xffff), Lid::PERMISSIVE);
    }

    #[test]
    fn an_opa_gid_holds_the_whole_lid() {
        let gid = Gid::opa(Gid::DEFAULT_PREFIX, Lid(0x1_0001));
        assert_eq!(gid.interface_id(), 0x0006_6a00_0001_0001);
        assert_eq!(gid.opa_lid(), Some(Lid(0x1_0001)));
        assert_eq!(Gid::new(Gid::DEFAULT_PREFIX, 0x1_0001).opa_lid(), None);
    }

    #[test]
    fn two_limited_members_cannot_talk() {
        assert!(PKey(0x8001).admits(PKey(0x0001)));
        assert!(!PKey(0x0001).admits(PKey(0x0001)));
        assert!(!PKey(0x8001).admits(PKey(0x8002)));
        assert!(!PKey(0x8000).admits(PKey(0x8000)));
    }
}
