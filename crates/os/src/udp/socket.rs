//! A UDP socket for both IP versions, or for IPv4 where the host has no other.
#![allow(unsafe_code)]

use libc::{c_int, c_long};
use rustix::fd::{AsFd, AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The kernel grants what `net.core.rmem_max` and `wmem_max` allow of this.
pub const BUFFER_BYTES: usize = 8 << 20;

/// Makes a socket, and gives its wildcard address.
pub fn create() -> Result<(OwnedFd, IpAddr)> {
    let socket = |family| {
        net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
            .map(crate::kept::keep)
    };
    match socket(AddressFamily::INET6) {
        Err(Errno::AFNOSUPPORT) => Ok((socket(AddressFamily::INET)?, Ipv4Addr::UNSPECIFIED.into())),
        socket => {
            let socket = socket?;
            sockopt::set_ipv6_v6only(&socket, false)?;
            Ok((socket, Ipv6Addr::UNSPECIFIED.into()))
        }
    }
}

pub fn bind(socket: impl AsFd, wildcard: IpAddr, port: u16) -> Result<()> {
    net::bind(socket, &SocketAddr::new(wildcard, port))
}

/// Makes the descriptor stand for a fresh socket.
pub fn unbind(socket: impl AsFd) -> Result<()> {
    let (fresh, _) = create()?;
    let (from, to) = (fresh.as_raw_fd(), socket.as_fd().as_raw_fd());
    // SAFETY: both descriptors are open, and `to` stays so.
    checked(unsafe { libc::syscall(libc::SYS_dup3, from, to, libc::O_CLOEXEC) }).map(drop)
}

pub fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> Result<()> {
    let (socket, value) = (socket.as_fd().as_raw_fd(), std::ptr::from_ref(value));
    // SAFETY: the kernel only reads, and refuses a value that is too short or points astray.
    checked(unsafe {
        libc::syscall(libc::SYS_setsockopt, socket, level, name, value, size_of::<T>())
    })
    .map(drop)
}

/// Sets integer options. Those for IPv6 are left out on a socket without it.
pub fn set_options(
    socket: impl AsFd,
    wildcard: IpAddr,
    options: &[(c_int, c_int, c_int)],
) -> Result<()> {
    (options.iter())
        .filter(|(level, ..)| *level != libc::IPPROTO_IPV6 || wildcard.is_ipv6())
        .try_for_each(|(level, name, value)| set_option(&socket, *level, *name, value))
}

/// How many datagrams the kernel has dropped at this socket.
pub fn drops(socket: impl AsFd) -> u32 {
    let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (socket, mut length) = (socket.as_fd().as_raw_fd(), size_of_val(&figures) as u32);
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe {
        libc::syscall(
            libc::SYS_getsockopt,
            socket,
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            figures.as_mut_ptr(),
            &raw mut length,
        )
    };
    figures[libc::SK_MEMINFO_DROPS as usize]
}

/// The result of `libc::syscall`.
pub fn checked(result: c_long) -> Result<usize> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
