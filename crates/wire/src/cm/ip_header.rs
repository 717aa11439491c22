//! The IP addresses that `rdma_cm` puts before a request's private data (IBTA annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The destination's port travels in the service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const SIZE: usize = 36;

    /// The header that `private_data` starts with, if it starts with one.
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let (&[version, ip_version, high, low], addresses) = private_data.split_first_chunk()?;
        let address = |offset: usize| -> Option<IpAddr> {
            let bits = u128::from_be_bytes(*addresses.get(offset..)?.first_chunk()?);
            match (version, ip_version >> 4) {
                (0, 4) => Some(Ipv4Addr::from_bits(bits as u32).into()),
                (0, 6) => Some(Ipv6Addr::from_bits(bits).into()),
                _ => None,
            }
        };
        let source = SocketAddr::new(address(0)?, u16::from_be_bytes([high, low]));
        Some(Self { source, destination: address(16)? })
    }

    pub fn emit(&self) -> [u8; Self::SIZE] {
        let octets = |address: IpAddr| match address {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut bytes = [0; Self::SIZE];
        bytes[1] = if self.source.is_ipv4() { 0x40 } else { 0x60 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&octets(self.source.ip()));
        bytes[20..].copy_from_slice(&octets(self.destination));
        bytes
    }
}
