//! Stands in for the kernel's RDMA netlink, which would show the host's real devices.
//!
//! The program gets a user-to-user netlink socket. What `rdma dev`, `rdma link` and UCX ask is
//! answered by sending to that socket's own address. librdmacm is refused, and turns to sysfs.

use super::table::{self, Kind};
use super::{fail, line, next, shielded};
use libc::{c_int, c_void, socklen_t};
use protocol::device::{FIRMWARE_VERSION, NAME};
use protocol::{DeviceDescription, LinkKind, PortDescription, Reply, Request};
use rustix::fd::BorrowedFd;
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{SendFlags, getsockname};

const HEADER: usize = 16;
const GET_DEVICE: u16 = 5 << 10 | 1;
const GET_PORT: u16 = 5 << 10 | 5;
const CHANNEL_ADAPTER: u8 = 1;

#[derive(Clone, Copy)]
enum Attribute {
    DeviceIndex = 1,
    DeviceName = 2,
    PortIndex = 3,
    FirmwareVersion = 5,
    NodeGuid = 6,
    SystemImageGuid = 7,
    SubnetPrefix = 8,
    Lid = 9,
    SmLid = 10,
    LidMaskCount = 11,
    PortState = 12,
    PhysicalState = 13,
    NodeType = 14,
    InterfaceIndex = 50,
    InterfaceName = 51,
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let is_rdma = (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
    let protocol = if is_rdma { libc::NETLINK_USERSOCK } else { protocol };
    // SAFETY: the arguments are plain numbers.
    let descriptor = unsafe { next::socket()(family, kind, protocol) };
    if is_rdma && descriptor >= 0 {
        let _ = table::mark(descriptor, Kind::Netlink);
    }
    descriptor
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendto(
    descriptor: c_int,
    start: *const c_void,
    length: usize,
    flags: c_int,
    address: *const c_void,
    address_length: socklen_t,
) -> isize {
    // SAFETY: the arguments are the program's, under libc's contract.
    unsafe {
        if start.is_null() || !matches!(table::look_up(descriptor), Some((Kind::Netlink, _))) {
            return next::sendto()(descriptor, start, length, flags, address, address_length);
        }
        let request = std::slice::from_raw_parts(start.cast(), length);
        shielded(|| serve(BorrowedFd::borrow_raw(descriptor), request))
            .map_or_else(fail, |()| length as isize)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendmsg(
    descriptor: c_int,
    message: *const libc::msghdr,
    flags: c_int,
) -> isize {
    // SAFETY: the arguments are the program's, under libc's contract.
    unsafe {
        if message.is_null() || !matches!(table::look_up(descriptor), Some((Kind::Netlink, _))) {
            return next::sendmsg()(descriptor, message, flags);
        }
        shielded(|| {
            let pieces = (0..(*message).msg_iovlen).map(|index| *(*message).msg_iov.add(index));
            let request: Vec<u8> = (pieces.filter(|piece| piece.iov_len > 0))
                .flat_map(|piece| std::slice::from_raw_parts(piece.iov_base.cast(), piece.iov_len))
                .copied()
                .collect();
            serve(BorrowedFd::borrow_raw(descriptor), &request).map(|()| request.len() as isize)
        })
        .unwrap_or_else(fail)
    }
}

fn serve(socket: BorrowedFd, request: &[u8]) -> Result<()> {
    let (header, attributes) = request.split_first_chunk::<HEADER>().ok_or(Errno::INVAL)?;
    let kind = u16::from_ne_bytes([header[4], header[5]]);
    let flags = c_int::from(u16::from_ne_bytes([header[6], header[7]]));
    let is_dump = flags & libc::NLM_F_DUMP == libc::NLM_F_DUMP;

    let own = SocketAddrNetlink::try_from(getsockname(socket)?)?;
    let send = |kind: u16, flags: c_int, body: &[u8]| {
        let length = ((HEADER + body.len()) as u32).to_ne_bytes();
        let (kind, flags) = (kind.to_ne_bytes(), (flags as u16).to_ne_bytes());
        let message = [&length[..], &kind, &flags, &header[8..12], &own.pid().to_ne_bytes(), body];
        rustix::net::sendto(socket, &message.concat(), SendFlags::DONTWAIT, &own).map(drop)
    };
    let acknowledge = |errno: c_int| {
        send(libc::NLMSG_ERROR as u16, 0, &[&(-errno).to_ne_bytes()[..], header].concat())
    };

    let bodies = match answers(kind, attributes) {
        Ok(bodies) => bodies,
        Err(errno) => return acknowledge(errno.raw_os_error()),
    };
    for body in bodies {
        send(kind, if is_dump { libc::NLM_F_MULTI } else { 0 }, &body.0)?;
    }
    if is_dump {
        send(libc::NLMSG_DONE as u16, libc::NLM_F_MULTI, &[0; 4])
    } else if flags & libc::NLM_F_ACK != 0 {
        acknowledge(0)
    } else {
        Ok(())
    }
}

fn answers(kind: u16, attributes: &[u8]) -> Result<Vec<Body>> {
    let (Reply::Device(device), _) = line::call(&Request::Describe { node: os::control::node() })?
    else {
        return Err(Errno::IO);
    };
    let wanted = find_number(attributes, Attribute::PortIndex);
    match kind {
        GET_DEVICE => Ok(vec![describe_device(&device)]),
        GET_PORT => Ok((device.ports.iter().zip(1..))
            .filter(|&(_, number)| wanted.is_none_or(|wanted| wanted == number))
            .map(|(port, number)| describe_port(port, number))
            .collect()),
        _ => Err(Errno::OPNOTSUPP),
    }
}

fn find_number(mut attributes: &[u8], wanted: Attribute) -> Option<u32> {
    loop {
        let (&[a, b, c, d], value) = attributes.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == wanted as u16 {
            return value.first_chunk().copied().map(u32::from_ne_bytes);
        }
        attributes =
            attributes.get(usize::from(u16::from_ne_bytes([a, b])).max(4).next_multiple_of(4)..)?;
    }
}

fn describe_device(device: &DeviceDescription) -> Body {
    let mut body = Body::about_port(device.ports.len() as u32);
    body.put_text(Attribute::FirmwareVersion, FIRMWARE_VERSION);
    body.put(Attribute::NodeGuid, &device.node_guid.0.to_ne_bytes());
    body.put(Attribute::SystemImageGuid, &device.system_image_guid.0.to_ne_bytes());
    body.put(Attribute::NodeType, &[CHANNEL_ADAPTER]);
    body
}

fn describe_port(port: &PortDescription, number: u32) -> Body {
    let mut body = Body::about_port(number);
    let first = port.gids.first().copied().unwrap_or_default();
    body.put(Attribute::PortState, &[port.state as u8]);
    body.put(Attribute::PhysicalState, &[port.physical_state]);
    if port.link != LinkKind::Roce {
        body.put(Attribute::SubnetPrefix, &first.gid.subnet_prefix().to_ne_bytes());
        body.put(Attribute::Lid, &port.lid.0.to_ne_bytes());
        body.put(Attribute::SmLid, &port.sm_lid.0.to_ne_bytes());
        body.put(Attribute::LidMaskCount, &[port.lid_mask_count]);
    }
    if let Some(name) = os::interfaces::name_of(first.interface_index) {
        body.put(Attribute::InterfaceIndex, &first.interface_index.to_ne_bytes());
        body.put_text(Attribute::InterfaceName, &name);
    }
    body
}

/// The attributes of one message.
struct Body(Vec<u8>);

impl Body {
    fn about_port(number: u32) -> Self {
        let mut body = Self(Vec::new());
        body.put(Attribute::DeviceIndex, &0u32.to_ne_bytes());
        body.put_text(Attribute::DeviceName, NAME);
        body.put(Attribute::PortIndex, &number.to_ne_bytes());
        body
    }

    fn put(&mut self, attribute: Attribute, value: &[u8]) {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend((attribute as u16).to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }

    fn put_text(&mut self, attribute: Attribute, text: &str) {
        self.put(attribute, &[text.as_bytes(), &[0]].concat());
    }
}
