//! A member's side of the conversation with its fabric's daemon.

use device::{Error, Result};
use os::control::{self, Connection};
use os::kept::keep;
use protocol::faults::Orders;
use protocol::{DeviceDescription, MemberId, NodeId, Notice, QpBlock, Reply, Request, Route, xrc};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use shm::Arena;
use std::sync::Mutex;
use wire::Address;

/// Describes the device without opening it.
pub fn describe() -> Result<DeviceDescription> {
    Daemon::connect()?.describe(control::node())
}

pub struct Daemon {
    connection: Connection,
    /// Held from a request until its reply.
    calling: Mutex<()>,
}

/// Sends a request, and matches its reply and that reply's descriptors.
macro_rules! ask {
    ($daemon:expr, $request:expr, $($reply:pat => $answer:expr),+) => {
        match $daemon.call(&$request)? {
            $($reply => Ok($answer),)+
            _ => Err(unexpected()),
        }
    };
}

fn unexpected() -> Error {
    Error::new(Errno::PROTO, "the fabric's daemon gave an unexpected reply")
}

fn only(mut descriptors: Vec<OwnedFd>) -> Result<OwnedFd> {
    descriptors.pop().ok_or_else(unexpected)
}

impl Daemon {
    pub fn connect() -> Result<Self> {
        let connection =
            Connection::to_fabric().map_err(Error::from_system("reach the fabric's daemon"))?;
        Ok(Self { connection: keep(connection), calling: Mutex::new(()) })
    }

    /// Makes the process a member for as long as this connection lasts.
    pub fn join(&self, node: NodeId) -> Result<(MemberId, Arena)> {
        ask!(self, Request::Join { node }, (Reply::Joined { member }, file) => (member, only(file)?.into()))
    }

    /// Ends the membership, though the descriptor stays open.
    pub fn leave(&self) {
        let _ = rustix::net::shutdown(self, rustix::net::Shutdown::Both);
    }

    /// The fabric's interface, if it has one, and the socket for this member's packets.
    pub fn open_network(&self) -> Result<Option<(u32, OwnedFd)>> {
        ask!(self, Request::OpenNetwork, (Reply::Network { interface }, socket) => Some((interface, only(socket)?)), (Reply::Done, _) => None)
    }

    /// The faults that are in force, and the capture file if there is one.
    pub fn take_orders(&self) -> Result<(Orders, Option<OwnedFd>)> {
        ask!(self, Request::TakeOrders, (Reply::Orders(orders), mut file) => (orders, file.pop()))
    }

    pub fn take_notice(&self) -> Result<Option<(Notice, Vec<OwnedFd>)>> {
        ask!(self, Request::TakeNotice, (Reply::Notice(notice), enclosed) => Some((notice, enclosed)), (Reply::Done, _) => None)
    }

    pub fn describe(&self, node: NodeId) -> Result<DeviceDescription> {
        ask!(self, Request::Describe { node }, (Reply::Device(description), _) => description)
    }

    pub fn take_qp_block(&self) -> Result<QpBlock> {
        ask!(self, Request::TakeQpBlock, (Reply::QpBlock(block), _) => block)
    }

    pub fn routes(&self, addresses: Vec<Address>) -> Result<Vec<Route>> {
        ask!(self, Request::Routes { addresses }, (Reply::Routes(routes), _) => routes)
    }

    pub fn route(&self, address: Address) -> Result<Route> {
        self.routes(vec![address])?.pop().ok_or_else(unexpected)
    }

    /// The route and its hop limit, unless the next hop has yet to answer.
    pub fn resolve(&self, address: Address) -> Result<Option<(Route, Option<u8>)>> {
        ask!(self, Request::Resolve { address }, (Reply::Resolved { route, hop_limit }, _) => Some((route, hop_limit)), (Reply::Done, _) => None)
    }

    pub fn ask_about_xrc(&self, request: xrc::Request) -> Result<xrc::Reply> {
        ask!(self, Request::Xrc(request), (Reply::Xrc(reply), _) => reply)
    }

    pub fn tell(&self, request: Request) -> Result {
        ask!(self, request, (Reply::Done, _) => ())
    }

    /// For a member, which gets no reply. If the daemon is far behind, it does not hear this one.
    pub fn post(&self, request: &Request) {
        let _ = self.connection.try_send(request, &[]);
    }

    fn call(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
        let _alone = self.calling.lock();
        match self.connection.call(request, &[]) {
            Ok((Reply::Refused { errno, cause }, _)) => {
                Err(Error::new(Errno::from_raw_os_error(errno), cause))
            }
            Ok((reply, theirs)) => Ok((reply, theirs.into_iter().map(keep).collect())),
            Err(Errno::CONNRESET) => Err(Error::new(Errno::IO, "the fabric's daemon has gone")),
            Err(errno) => Err(Error::from_system("talk to the fabric's daemon")(errno)),
        }
    }
}

impl AsFd for Daemon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}
