//! Addresses as `struct sockaddr` holds them.

use super::abi::{SockaddrIb, SockaddrIn, SockaddrIn6};
use super::decode;
use crate::cm::{Error, IbAddress, SocketAddress};
use std::net::{SocketAddr, SocketAddrV6};
use wire::cm::ServiceId;
use wire::{Gid, PKey};
use zerocopy::IntoBytes;

const INET: u16 = libc::AF_INET as u16;
const INET6: u16 = libc::AF_INET6 as u16;
const IB: u16 = 27;

/// The address at the start of `bytes`. The unspecified family gives none.
pub fn parse(bytes: &[u8]) -> Result<Option<SocketAddress>, Error> {
    Ok(Some(match decode::<u16>(bytes)? {
        0 => return Ok(None),
        INET => {
            let SockaddrIn { port, address, .. } = decode(bytes)?;
            SocketAddress::Ip((address, port.get()).into())
        }
        INET6 => {
            let SockaddrIn6 { port, flow_information, address, scope, .. } = decode(bytes)?;
            let whole =
                SocketAddrV6::new(address.into(), port.get(), flow_information.get(), scope);
            SocketAddress::Ip(whole.into())
        }
        IB => {
            let SockaddrIb { pkey, gid, service, service_mask, .. } = decode(bytes)?;
            SocketAddress::Ib(IbAddress {
                gid: Gid(gid),
                pkey: PKey(pkey.get()),
                service: ServiceId(service.get()),
                service_mask: service_mask.get(),
            })
        }
        _ => return Err(Error::Invalid("the family is none of AF_INET, AF_INET6 and AF_IB")),
    }))
}

/// An address that must be there.
pub fn require(bytes: &[u8]) -> Result<SocketAddress, Error> {
    parse(bytes)?.ok_or(Error::Invalid("the address has no family"))
}

/// An address whose size the command states.
pub fn sized(bytes: &[u8], size: u16) -> Result<SocketAddress, Error> {
    let address = require(bytes)?;
    if emit::<0>(Some(address)).1 != size {
        return Err(Error::Invalid("the address's size does not suit its family"));
    }
    Ok(address)
}

/// As much of the address as fits `N` bytes, and its whole size.
pub fn emit<const N: usize>(address: Option<SocketAddress>) -> ([u8; N], u16) {
    let fit = |whole: &[u8]| {
        (std::array::from_fn(|index| whole.get(index).copied().unwrap_or(0)), whole.len() as u16)
    };
    match address {
        None => fit(&[]),
        Some(SocketAddress::Ip(SocketAddr::V4(address))) => {
            let (port, address) = (address.port().into(), address.ip().octets());
            fit(SockaddrIn { family: INET, port, address, padding: 0 }.as_bytes())
        }
        Some(SocketAddress::Ip(SocketAddr::V6(address))) => fit(SockaddrIn6 {
            family: INET6,
            port: address.port().into(),
            flow_information: address.flowinfo().into(),
            address: address.ip().octets(),
            scope: address.scope_id(),
        }
        .as_bytes()),
        Some(SocketAddress::Ib(address)) => fit(SockaddrIb {
            family: IB,
            pkey: address.pkey.0.into(),
            flow_information: 0.into(),
            gid: address.gid.0,
            service: address.service.0.into(),
            service_mask: address.service_mask.into(),
            scope: 0,
        }
        .as_bytes()),
    }
}
