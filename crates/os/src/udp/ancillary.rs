//! Socket addresses and control messages, as the bytes that the kernel takes and gives.

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, c_int};
use std::net::{IpAddr, Ipv4Addr};
use wire::Gid;
use wire::roce::{Envelope, UDP_PORT};

/// The size of `struct cmsghdr`.
const HEADER: usize = 16;

/// Room for a `sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub struct Name(pub [u8; 28]);

impl Name {
    /// The envelope's destination. A socket for both versions takes an IPv4 address as it is.
    pub fn destination(envelope: &Envelope, interface: u32) -> Self {
        let mut name = [0; 28];
        let family = match envelope.destination.to_ip() {
            IpAddr::V4(ip) => {
                name[4..8].copy_from_slice(&ip.octets());
                libc::AF_INET
            }
            IpAddr::V6(ip) => {
                name[8..24].copy_from_slice(&ip.octets());
                name[24..].copy_from_slice(&interface.to_ne_bytes());
                libc::AF_INET6
            }
        };
        name[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        name[2..4].copy_from_slice(&UDP_PORT.to_be_bytes());
        Self(name)
    }

    fn address(&self) -> Gid {
        match c_int::from(u16::from_ne_bytes(array(&self.0))) {
            libc::AF_INET => ipv4(&self.0[4..]),
            _ => Gid(array(&self.0[8..])),
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Control {
    pub bytes: [u8; 208],
    pub length: usize,
}

impl Default for Control {
    fn default() -> Self {
        Self { bytes: [0; _], length: 0 }
    }
}

impl Control {
    /// Asks for the envelope's headers, and for cutting into packets of `segment` bytes.
    pub fn for_sending(envelope: &Envelope, interface: u32, segment: Option<u16>) -> Self {
        let mut control = Self::default();
        let interface = &interface.to_ne_bytes();
        let class = &c_int::from(envelope.traffic_class).to_ne_bytes();
        // Programs that leave the limit at 0 mean one hop.
        let hops = &c_int::from(envelope.hop_limit.max(1)).to_ne_bytes();
        if let IpAddr::V4(source) = envelope.source.to_ip() {
            control.put(IPPROTO_IP, libc::IP_PKTINFO, &[interface, &source.octets(), &[0; 4]]);
            if envelope.traffic_class != 0 {
                control.put(IPPROTO_IP, libc::IP_TOS, &[class]);
            }
            control.put(IPPROTO_IP, libc::IP_TTL, &[hops]);
        } else {
            control.put(IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&envelope.source.0, interface]);
            control.put(IPPROTO_IPV6, libc::IPV6_TCLASS, &[class]);
            control.put(IPPROTO_IPV6, libc::IPV6_HOPLIMIT, &[hops]);
            if envelope.flow_label != 0 {
                let label = (envelope.flow_label & 0xf_ffff).to_be_bytes();
                control.put(IPPROTO_IPV6, libc::IPV6_FLOWINFO, &[&label]);
            }
        }
        if let Some(segment) = segment {
            control.put(IPPROTO_UDP, libc::UDP_SEGMENT, &[&segment.to_ne_bytes()]);
        }
        control
    }

    #[inline(always)]
    fn put(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let length = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let header: [&[u8]; 3] = [&length.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()];
        for part in header.iter().chain(parts) {
            self.bytes[self.length..][..part.len()].copy_from_slice(part);
            self.length += part.len();
        }
        self.length = self.length.next_multiple_of(8);
    }

    /// The headers of what `sender` sent, and the length of each packet if there are several.
    pub fn received(&self, sender: &Name) -> (Envelope, Option<usize>) {
        let source_port = u16::from_be_bytes(array(&sender.0[2..]));
        let mut envelope =
            Envelope { source: sender.address(), source_port, ..Envelope::default() };
        let mut segment = None;
        let mut rest = &self.bytes[..self.length];
        while let Some(data) = rest.get(HEADER..usize::from_ne_bytes(array(rest))) {
            let number = || c_int::from_ne_bytes(array(data));
            match (
                c_int::from_ne_bytes(array(&rest[8..])),
                c_int::from_ne_bytes(array(&rest[12..])),
            ) {
                (IPPROTO_IP, libc::IP_PKTINFO) => envelope.destination = ipv4(&data[8..]),
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) => envelope.destination = Gid(array(data)),
                (IPPROTO_IP, libc::IP_TOS) => envelope.traffic_class = data[0],
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => envelope.traffic_class = number() as u8,
                (IPPROTO_IP, libc::IP_TTL) | (IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    envelope.hop_limit = number() as u8;
                }
                (IPPROTO_IPV6, libc::IPV6_FLOWINFO) => {
                    envelope.flow_label = u32::from_be_bytes(array(data)) & 0xf_ffff;
                }
                (IPPROTO_UDP, libc::UDP_GRO) => segment = Some(number() as usize),
                _ => {}
            }
            rest = rest.get((HEADER + data.len()).next_multiple_of(8)..).unwrap_or_default();
        }
        (envelope, segment)
    }
}

/// The first bytes, or zeros if there are too few.
fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or([0; N])
}

fn ipv4(bytes: &[u8]) -> Gid {
    IpAddr::from(Ipv4Addr::from_octets(array(bytes))).into()
}

/// The description of one datagram for `sendmmsg` or `recvmmsg`. It borrows all three arguments.
pub fn message(name: &mut Name, control: &mut Control, data: &mut libc::iovec) -> libc::mmsghdr {
    let msg_hdr = libc::msghdr {
        msg_name: name.0.as_mut_ptr().cast(),
        msg_namelen: size_of::<Name>() as u32,
        msg_iov: data,
        msg_iovlen: 1,
        msg_control: control.bytes.as_mut_ptr().cast(),
        msg_controllen: control.length,
        msg_flags: 0,
    };
    libc::mmsghdr { msg_hdr, msg_len: 0 }
}
