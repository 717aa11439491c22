//! The host's network interfaces, for the daemon.
#![allow(unsafe_code)]

use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, netdevice};
use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    /// It is up and has a carrier.
    pub running: bool,
    pub loopback: bool,
    /// It finds its neighbours by ARP and its kin.
    pub has_neighbours: bool,
    pub hardware_address: Option<[u8; 6]>,
    pub addresses: Vec<IpAddr>,
}

impl Interface {
    /// The longest IP packet that it carries.
    pub fn mtu(&self) -> io::Result<u32> {
        let socket = query_socket()?;
        // SAFETY: zeros are a valid `ifreq`. The kernel reads its name, which is shorter than the
        // array, and writes the union's MTU.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            for (slot, byte) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
                *slot = byte as _;
            }
            match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &raw mut request) {
                0 => Ok(request.ifr_ifru.ifru_mtu as u32),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

pub fn list() -> io::Result<Vec<Interface>> {
    let mut interfaces = Vec::new();
    let mut first = std::ptr::null_mut();
    // SAFETY: on success `first` heads a list that is valid until it is freed.
    unsafe {
        if libc::getifaddrs(&raw mut first) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            record(&mut interfaces, entry);
        }
        libc::freeifaddrs(first);
    }
    Ok(interfaces)
}

/// # Safety
/// `entry` must come from `getifaddrs`.
unsafe fn record(interfaces: &mut Vec<Interface>, entry: &libc::ifaddrs) {
    // SAFETY: the name is a C string.
    let label = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy();
    // An alias such as `eth0:1` belongs to `eth0`.
    let name = label.split(':').next().unwrap_or_default();
    let position = interfaces.iter().position(|known| known.name == name).unwrap_or_else(|| {
        let has = |flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
        interfaces.push(Interface {
            name: name.into(),
            index: query_socket().and_then(|s| netdevice::name_to_index(s, name)).unwrap_or(0),
            running: has(libc::IFF_UP) && has(libc::IFF_RUNNING),
            loopback: has(libc::IFF_LOOPBACK),
            has_neighbours: !has(libc::IFF_NOARP | libc::IFF_LOOPBACK | libc::IFF_POINTOPOINT),
            ..Interface::default()
        });
        interfaces.len() - 1
    });
    let interface = &mut interfaces[position];
    let address = entry.ifa_addr;
    // SAFETY: an address is null, or has the type that its family names.
    unsafe {
        match address.as_ref().map(|address| i32::from(address.sa_family)) {
            Some(libc::AF_INET) => {
                let ip = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                interface.addresses.push(ip.to_ne_bytes().into());
            }
            Some(libc::AF_INET6) => {
                let ip = address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr;
                interface.addresses.push(ip.into());
            }
            Some(libc::AF_PACKET) => {
                let link = address.cast::<libc::sockaddr_ll>().read_unaligned();
                let bytes = link.sll_addr.first_chunk().copied();
                interface.hardware_address =
                    bytes.filter(|mac| link.sll_halen == 6 && *mac != [0; 6]);
            }
            _ => {}
        }
    }
}

pub fn name_of(index: u32) -> Option<String> {
    (index != 0).then(|| netdevice::index_to_name(query_socket().ok()?, index).ok())?
}

fn query_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

/// Becomes readable when an interface or an address has changed.
pub struct Watcher(OwnedFd);

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    pub fn drain(&self) {
        while net::recv(&self.0, &mut [0; 1], RecvFlags::empty()).is_ok() {}
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
