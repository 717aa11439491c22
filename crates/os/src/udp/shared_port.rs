//! UDP port 4791 on one interface, shared by all processes of a fabric.
//!
//! The sockets form one `SO_REUSEPORT` group, and a classic BPF program picks among them by the
//! destination QP number. Closing a socket would renumber the others, so they are lent, not given.

use super::socket::{self, BUFFER_BYTES, set_option, set_options};
use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use protocol::QpBlock;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Result;
use rustix::net::{RecvFlags, getsockname, recv, sockopt};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use wire::Gid;
use wire::roce::UDP_PORT;

const UDP_NO_CHECK6_RX: libc::c_int = 102;

pub struct SharedPort {
    interface: u32,
    /// The first gets whatever is not steered elsewhere.
    sockets: Vec<OwnedFd>,
    free: Vec<usize>,
}

impl SharedPort {
    /// `ADDRINUSE` if anything else has the port, another fabric included.
    pub fn open(interface: u32) -> Result<Self> {
        drop(bound_socket(interface, false)?);
        let port =
            Self { interface, sockets: vec![bound_socket(interface, true)?], free: Vec::new() };
        port.steer([], 0)?;
        Ok(port)
    }

    /// The socket that gets QP1's packets, and those that nobody owns.
    pub fn remainder(&self) -> BorrowedFd<'_> {
        self.sockets[0].as_fd()
    }

    /// An empty socket, and its slot.
    pub fn lend(&mut self) -> Result<(usize, OwnedFd)> {
        if self.free.is_empty() {
            self.sockets.push(bound_socket(self.interface, true)?);
            self.free.push(self.sockets.len() - 1);
        }
        let slot = self.free[self.free.len() - 1];
        while recv(&self.sockets[slot], &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
        let socket = rustix::io::fcntl_dupfd_cloexec(&self.sockets[slot], 0)?;
        self.free.pop();
        Ok((slot, socket))
    }

    pub fn take_back(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// How many datagrams have found one of the sockets full.
    pub fn overflows(&self) -> u64 {
        self.sockets.iter().map(|socket| u64::from(socket::drops(socket))).sum()
    }

    /// Sends each block's packets to the socket in its slot. Those for a shared XRC receiver go by
    /// their SRQ's number, and to the slot `stray` if that is in no block.
    pub fn steer(
        &self,
        slots: impl IntoIterator<Item = (QpBlock, usize)>,
        stray: usize,
    ) -> Result<()> {
        use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_IMM, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD};
        use libc::{BPF_LDX, BPF_MISC, BPF_RET, BPF_RSH, BPF_TXA, BPF_W};
        let step = |code: u32, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let load_block = |offset| {
            [
                step(BPF_LD | BPF_W | BPF_ABS, offset),
                step(BPF_ALU | BPF_AND, 0xff_ffff),
                step(BPF_ALU | BPF_RSH, QpBlock::SHIFT),
            ]
        };
        // The program sees the UDP payload, whose second word ends in the QP number, and whose fourth
        // ends in an XRC request's SRQ number. X holds the slot for a block that has none.
        let mut program = vec![step(BPF_LDX | BPF_IMM, 0)];
        program.extend(load_block(4));
        program.extend([
            libc::sock_filter { jf: 5, ..step(BPF_JMP | BPF_JGE, QpBlock::SHARED.start.into()) },
            libc::sock_filter { jt: 4, ..step(BPF_JMP | BPF_JGE, QpBlock::SHARED.end.into()) },
            step(BPF_LDX | BPF_IMM, stray as u32),
        ]);
        program.extend(load_block(12));
        for (block, slot) in slots {
            program.push(libc::sock_filter { jf: 1, ..step(BPF_JMP | BPF_JEQ, block.0.into()) });
            program.push(step(BPF_RET, slot as u32));
        }
        program.extend([step(BPF_MISC | BPF_TXA, 0), step(BPF_RET | BPF_A, 0)]);
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        set_option(self.remainder(), SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
    }
}

fn bound_socket(interface: u32, shared: bool) -> Result<OwnedFd> {
    let (socket, wildcard) = socket::create()?;
    let options = [
        (SOL_SOCKET, libc::SO_BINDTOIFINDEX, interface as libc::c_int),
        (SOL_SOCKET, libc::SO_REUSEPORT, shared.into()),
        (IPPROTO_IP, libc::IP_PKTINFO, wildcard.is_ipv4().into()),
        (IPPROTO_IP, libc::IP_RECVTOS, 1),
        (IPPROTO_IP, libc::IP_RECVTTL, 1),
        (IPPROTO_IP, libc::IP_MULTICAST_ALL, 1),
        (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1),
        (IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1),
        (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
        (IPPROTO_IPV6, libc::IPV6_FLOWINFO, 1),
        // Adapters send no UDP checksum, not even over IPv6.
        (IPPROTO_UDP, UDP_NO_CHECK6_RX, 1),
    ];
    set_options(&socket, wildcard, &options)?;
    // Without it, packets come one at a time.
    let _ = set_option(&socket, IPPROTO_UDP, libc::UDP_GRO, &1);
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
    socket::bind(&socket, wildcard, UDP_PORT)?;
    Ok(socket)
}

/// Lets go of a lent socket, so that the next fabric can have the port. The descriptor stays valid.
pub fn leave_port(lent: impl AsFd) {
    // The program may have closed it, and have the number for something of its own.
    let address = getsockname(&lent).ok().and_then(|address| SocketAddr::try_from(address).ok());
    if address.is_some_and(|address| address.port() == UDP_PORT) {
        let _ = socket::unbind(lent);
    }
}

/// While the result lives, every socket of the port hears the multicast group.
pub fn join_group(interface: u32, group: Gid) -> Result<OwnedFd> {
    let (socket, _) = socket::create()?;
    match group.to_ip() {
        IpAddr::V4(group) => {
            let any = Ipv4Addr::UNSPECIFIED;
            sockopt::set_ip_add_membership_with_ifindex(&socket, &group, &any, interface)?;
        }
        IpAddr::V6(group) => sockopt::set_ipv6_add_membership(&socket, &group, interface)?,
    }
    Ok(socket)
}
