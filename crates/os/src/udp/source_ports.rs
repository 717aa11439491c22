//! The sockets that a process sends from. A source port is a socket, so there is a limit to them.

use super::socket::{self, BUFFER_BYTES, set_options};
use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use std::sync::Arc;
use std::time::Duration;
use wire::roce::FIRST_SOURCE_PORT;

const MOST_SOCKETS: usize = 128;
/// A full interface holds a sender back for at most this long. Then its packets are lost.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

/// A source port, which stays open while anyone holds it.
#[derive(Clone, Debug)]
pub struct SourcePort {
    socket: Arc<OwnedFd>,
    number: u16,
}

impl SourcePort {
    pub fn number(&self) -> u16 {
        self.number
    }

    /// Takes `wanted` or, if another program has that, one of the next in the range.
    fn open(wanted: u16) -> Result<Self> {
        let (socket, wildcard) = socket::create()?;
        let options = [
            // With this, an unconnected socket gives the identifications that the ICRC assumes.
            (IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
            (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO),
            (IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL, 0),
            // A group's members on this host get their copies directly.
            (IPPROTO_IP, libc::IP_MULTICAST_LOOP, 0),
            (IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP, 0),
        ];
        set_options(&socket, wildcard, &options)?;
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(LONGEST_WAIT))?;
        for step in 0..=!FIRST_SOURCE_PORT {
            let number = FIRST_SOURCE_PORT | wanted.wrapping_add(step);
            match socket::bind(&socket, wildcard, number) {
                Err(Errno::ADDRINUSE) => {}
                result => return result.map(|()| Self { socket: Arc::new(socket), number }),
            }
        }
        Err(Errno::ADDRINUSE)
    }
}

impl AsFd for SourcePort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Open ports, each with the number that it was opened for.
#[derive(Default)]
pub struct SourcePorts(Vec<(u16, SourcePort)>);

impl SourcePorts {
    /// The port for flows that want this one. With no socket to spare, they share an open one.
    pub fn get(&mut self, wanted: u16) -> Result<SourcePort> {
        let ports = &mut self.0;
        if let Some((_, port)) =
            ports.iter().find(|(key, port)| wanted == *key || wanted == port.number)
        {
            return Ok(port.clone());
        }
        if ports.len() == MOST_SOCKETS
            && let Some(idle) =
                ports.iter().position(|(_, port)| Arc::strong_count(&port.socket) == 1)
        {
            ports.remove(idle);
        }
        let opened =
            if ports.len() < MOST_SOCKETS { SourcePort::open(wanted) } else { Err(Errno::MFILE) };
        match opened {
            Ok(port) => Ok(ports.push_mut((wanted, port)).1.clone()),
            Err(errno) if ports.is_empty() => Err(errno),
            Err(_) => Ok(ports[usize::from(wanted) % ports.len()].1.clone()),
        }
    }
}
