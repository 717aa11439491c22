//! The socket between a program and its fabric's daemon.
//!
//! A message is one datagram, so it arrives whole or not at all, whoever else is sending. Only
//! raw system calls are made: nothing here is a cancellation point or can be intercepted.

use crate::memory::empty_memfd;
use crate::process::peer_credentials;
use protocol::environment;
use protocol::{NodeId, Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::time::Duration;

/// A longer message travels in a memfd, as the datagram's last descriptor.
const LONGEST_INLINE: usize = 4096;
/// The daemon mostly answers, and a program in a run of requests asks again, within this time.
pub const PROMPT_ANSWER: Duration = Duration::from_micros(100);
const INLINE: u8 = 0;
const IN_MEMFD: u8 = 1;
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(8));

/// The node that `softhca run` put this program on.
pub fn node() -> NodeId {
    NodeId(std::env::var(environment::NODE).ok().and_then(|id| id.parse().ok()).unwrap_or(0))
}

#[derive(Debug)]
pub struct Connection(OwnedFd);

impl Connection {
    /// Connects to the fabric that `softhca run` named; `NODEV` if there is none.
    pub fn to_fabric() -> Result<Self> {
        let name = std::env::var(environment::SOCKET).map_err(|_| Errno::NODEV)?;
        Self::to(&name).map_err(|errno| match errno {
            Errno::CONNREFUSED => Errno::NODEV,
            errno => errno,
        })
    }

    /// Connects to the [`Listener`] called `name`; `ACCESS` if another user holds that name.
    pub fn to(name: &str) -> Result<Self> {
        let (socket, address) = socket_for(name, SocketFlags::CLOEXEC)?;
        retry_on_intr(|| net::connect(&socket, &address))?;
        Self::with_same_user(socket)
    }

    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    fn with_same_user(socket: OwnedFd) -> Result<Self> {
        let same = peer_credentials(socket.as_fd())?.uid == rustix::process::geteuid().as_raw();
        if same { Ok(Self(socket)) } else { Err(Errno::ACCESS) }
    }

    /// The process at the other end, or 0 if it is outside our PID namespace.
    pub fn peer_pid(&self) -> u32 {
        peer_credentials(self.as_fd()).map_or(0, |peer| peer.pid as u32)
    }

    pub fn send<T: Serialize>(&self, message: &T, descriptors: &[BorrowedFd]) -> Result<()> {
        self.transmit(message, descriptors, SendFlags::NOSIGNAL)
    }

    /// Like [`send`](Self::send), but gives `AGAIN` when the socket is full.
    pub fn try_send<T: Serialize>(&self, message: &T, descriptors: &[BorrowedFd]) -> Result<()> {
        self.transmit(message, descriptors, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
    }

    /// Waits for a message; `CONNRESET` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.collect(RecvFlags::CMSG_CLOEXEC)
    }

    /// Like [`receive`](Self::receive), but gives `AGAIN` when there is none.
    pub fn try_receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.collect(RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT)
    }

    /// Like [`try_receive`](Self::try_receive), but leaves the message in the socket.
    pub fn try_peek<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.collect(RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT | RecvFlags::PEEK)
    }

    /// Sends a request and waits for its reply. One thread at a time may call.
    pub fn call(
        &self,
        request: &Request,
        descriptors: &[BorrowedFd],
    ) -> Result<(Reply, Vec<OwnedFd>)> {
        self.send(request, descriptors)?;
        self.linger();
        self.receive()
    }

    /// Waits a moment, without sleeping, for a message or for the other end to close.
    pub fn linger(&self) {
        crate::wait::linger(PROMPT_ANSWER, || self.is_readable().then_some(()));
    }

    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    fn transmit<T: Serialize>(
        &self,
        message: &T,
        descriptors: &[BorrowedFd],
        flags: SendFlags,
    ) -> Result<()> {
        let mut bytes = Vec::with_capacity(512);
        bytes.push(INLINE);
        let bytes = postcard::to_extend(message, bytes).map_err(|_| Errno::INVAL)?;
        let memfd = (bytes.len() > LONGEST_INLINE).then(|| spill(&bytes[1..])).transpose()?;
        let datagram = [IoSlice::new(if memfd.is_some() { &[IN_MEMFD] } else { &bytes })];
        let descriptors: SmallVec<[BorrowedFd; 4]> =
            descriptors.iter().copied().chain(memfd.as_ref().map(AsFd::as_fd)).collect();

        let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(&descriptors))
        {
            return Err(Errno::TOOBIG);
        }
        match retry_on_intr(|| net::sendmsg(&self.0, &datagram, &mut ancillary, flags)) {
            Err(Errno::PIPE) => Err(Errno::CONNRESET),
            result => result.map(drop),
        }
    }

    fn collect<T: DeserializeOwned>(&self, flags: RecvFlags) -> Result<(T, Vec<OwnedFd>)> {
        let mut bytes = [0; LONGEST_INLINE];
        let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags)
        })?;
        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                descriptors.extend(passed);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE);
        }
        let message = match &bytes[..received.bytes] {
            [] => return Err(Errno::CONNRESET),
            [INLINE, body @ ..] => postcard::from_bytes(body),
            _ => postcard::from_bytes(&unspill(descriptors.pop().ok_or(Errno::PROTO)?)?),
        };
        Ok((message.map_err(|_| Errno::PROTO)?, descriptors))
    }
}

impl From<OwnedFd> for Connection {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Connection> for OwnedFd {
    fn from(connection: Connection) -> Self {
        connection.0
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The daemon's end. Its name is abstract, so it belongs to one network namespace, only one
/// process can take it, and it vanishes with that process.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Takes `name`; `ADDRINUSE` if it is taken.
    pub fn bind(name: &str) -> Result<Self> {
        let (socket, address) = socket_for(name, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// Gives `AGAIN` when nobody waits, and `ACCESS` after turning away another user.
    pub fn accept(&self) -> Result<Connection> {
        Connection::with_same_user(net::accept_with(&self.0, SocketFlags::CLOEXEC)?)
    }
}

impl From<OwnedFd> for Listener {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn socket_for(name: &str, flags: SocketFlags) -> Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

fn spill(mut bytes: &[u8]) -> Result<OwnedFd> {
    let memfd = empty_memfd("softhca-message")?;
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| rustix::io::write(&memfd, bytes))?..];
    }
    Ok(memfd)
}

fn unspill(memfd: OwnedFd) -> Result<Vec<u8>> {
    let mut bytes = vec![0; rustix::fs::fstat(&memfd)?.st_size as usize];
    let length = retry_on_intr(|| rustix::io::pread(&memfd, &mut bytes[..], 0))?;
    bytes.truncate(length);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_any_size_arrive_with_their_descriptors() {
        let (sender, receiver) = Connection::pair().unwrap();
        for length in [0, LONGEST_INLINE - 3, LONGEST_INLINE - 2, 300_000] {
            let message = "x".repeat(length);
            sender.send(&message, &[sender.as_fd()]).unwrap();
            let (received, descriptors) = receiver.receive::<String>().unwrap();
            assert_eq!((received, descriptors.len()), (message, 1));
        }
    }

    #[test]
    fn an_empty_socket_differs_from_a_closed_one() {
        let (one, other) = Connection::pair().unwrap();
        assert_eq!(one.try_receive::<u8>().unwrap_err(), Errno::AGAIN);
        drop(other);
        assert_eq!(one.try_receive::<u8>().unwrap_err(), Errno::CONNRESET);
        assert_eq!(one.send(&1, &[]), Err(Errno::CONNRESET));
    }
}
