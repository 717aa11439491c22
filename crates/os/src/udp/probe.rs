//! A socket that shows what the kernel would do with packets for another host.

use super::socket::set_option;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

/// Whatever listens there throws a datagram away (RFC 863).
const DISCARD_PORT: u16 = 9;

pub struct Probe(UdpSocket);

impl Probe {
    /// Sends nothing. It fails if there is no route through the interface.
    pub fn new(interface: u32, to: IpAddr) -> io::Result<Self> {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, &interface)?;
        socket.set_nonblocking(true)?;
        socket.connect((to, DISCARD_PORT))?;
        Ok(Self(socket))
    }

    /// The address that the kernel would send from.
    pub fn source(&self) -> io::Result<IpAddr> {
        Ok(self.0.local_addr()?.ip())
    }

    /// The hop limit of a route that has none of its own.
    pub fn default_hop_limit(&self) -> io::Result<u8> {
        match self.source()? {
            IpAddr::V4(_) => Ok(self.0.ttl()? as u8),
            IpAddr::V6(_) => Ok(rustix::net::sockopt::ipv6_unicast_hops(&self.0)?),
        }
    }

    /// Has the kernel look for the next hop. Without privilege, that takes an empty datagram.
    pub fn solicit(&self) -> io::Result<()> {
        self.0.send(&[]).map(drop)
    }
}
