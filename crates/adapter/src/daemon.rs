//! The adapter's side of the conversation with the fabric's daemon.

use crate::home::Home;
use crate::{Error, ProgramMemory, Result};
use os::control::{self, Connection};
use os::doorbell::Doorbell;
use os::kept::keep;
use protocol::faults::Orders;
use protocol::{DeviceDescription, LinkOffer, MemberId, NodeId, QpBlock, Reply, Request, Route};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use shm::Segment;
use wire::Address;

/// Describes the device without opening it.
pub fn describe() -> Result<DeviceDescription> {
    Daemon::connect()?.describe(control::node())
}

pub struct Daemon(Connection);

/// Sends a request, and matches its reply and that reply's descriptors.
macro_rules! ask {
    ($daemon:expr, $request:expr, $descriptors:expr, $reply:pat => $answer:expr) => {
        match $daemon.call(&$request, $descriptors)? {
            $reply => Ok($answer),
            _ => Err(unexpected()),
        }
    };
}

fn unexpected() -> Error {
    Error::new(Errno::PROTO, "the fabric's daemon gave an unexpected reply")
}

impl Daemon {
    pub fn connect() -> Result<Self> {
        Connection::to_fabric()
            .map(keep)
            .map(Self)
            .map_err(Error::from_system("reach the fabric's daemon"))
    }

    /// Becomes a member. Also returns the socket for notices, and the faults that are in force.
    pub fn join(&self, memory: ProgramMemory) -> Result<(Home, Connection, Orders)> {
        let failed = Error::from_system("set up shared memory");
        let (board, board_memfd) = Segment::create("softhca-board").map_err(&failed)?;
        let (ledger, ledger_memfd) = Segment::create("softhca-ledger").map_err(&failed)?;
        let doorbell = Doorbell::new().map_err(&failed)?;
        let node = control::node();
        let ours = [board_memfd.as_fd(), ledger_memfd.as_fd(), doorbell.as_fd()];
        let (member, theirs) = ask!(self, Request::Join { node }, &ours, (Reply::Joined { member }, theirs) => (member, theirs))?;
        let [page, notices]: [OwnedFd; 2] = theirs.try_into().map_err(|_| unexpected())?;
        let fabric = Segment::map(page).map_err(&failed)?;
        let network = match self.call(&Request::OpenNetwork, &[])? {
            (Reply::Network { interface }, mut socket) => {
                Some((interface, socket.pop().ok_or_else(unexpected)?.into()))
            }
            _ => None,
        };
        let (orders, capture) = ask!(self, Request::TakeOrders, &[], (Reply::Orders(orders), mut file) => (orders, file.pop().map(Into::into)))?;
        Ok((
            Home { member, node, memory, fabric, board, ledger, doorbell, network, capture },
            notices.into(),
            orders,
        ))
    }

    pub fn describe(&self, node: NodeId) -> Result<DeviceDescription> {
        ask!(self, Request::Describe { node }, &[], (Reply::Device(description), _) => description)
    }

    pub fn take_qp_block(&self) -> Result<QpBlock> {
        ask!(self, Request::TakeQpBlock, &[], (Reply::QpBlock(block), _) => block)
    }

    pub fn link(&self, peer: MemberId) -> Result<(LinkOffer, Vec<OwnedFd>)> {
        ask!(self, Request::Link { peer }, &[], (Reply::Link(offer), descriptors) => (offer, descriptors))
    }

    pub fn route(&self, address: Address) -> Result<Route> {
        ask!(self, Request::Route { address }, &[], (Reply::Route(route), _) => route)
    }

    pub fn tell(&self, request: Request) -> Result {
        ask!(self, request, &[], (Reply::Done, _) => ())
    }

    fn call(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<(Reply, Vec<OwnedFd>)> {
        match self.0.call(request, descriptors) {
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
        self.0.as_fd()
    }
}
