//! An `rdma_cm_id`.

use super::ports::Port;
use super::{ChannelId, JoinHandle};
use crate::cm::ib::{Exchange, State};
use crate::cm::{Error, LocalPort, Path, SocketAddress};
use wire::cm::{CommId, ServiceId, TimeCode, Transport};
use wire::{Gid, NodeId, QKey, Qpn};

/// An identifier's number, unique in the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub u32);

impl Handle {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The discriminants are the bits that each space puts above the port in a service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PortSpace {
    IpOverIb = 0x002,
    Tcp = 0x106,
    Udp = 0x111,
    Ib = 0x13f,
}

impl PortSpace {
    pub(in crate::cm) fn from_code(code: u64) -> Option<Self> {
        [Self::IpOverIb, Self::Tcp, Self::Udp, Self::Ib]
            .into_iter()
            .find(|&space| space as u64 == code)
    }

    pub(super) fn service_id(self, port: u16) -> ServiceId {
        ServiceId::new(self as u16, port)
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::IpOverIb => "ipoib",
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Ib => "ib",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Connected(Transport),
    Datagram,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    /// `room` is how many more requests may wait for the program to fetch them.
    Listening {
        room: u32,
    },
    /// It waits for the next hop towards its destination to answer.
    Searching,
    AddressResolved,
    RouteResolved,
    /// It has, or had, an exchange with a peer.
    Engaged,
    /// Its device has been removed, so it can only be destroyed.
    Orphaned,
}

pub enum Setting {
    TypeOfService(u8),
    ReuseAddress(bool),
    OwnFamilyOnly(bool),
    AckTimeout(TimeCode),
}

pub struct Identifier {
    /// The program's own name for it. A passive one has none until it is accepted.
    pub user: u64,
    pub service: Service,
    pub source: Option<SocketAddress>,
    pub destination: Option<SocketAddress>,
    pub device: Option<LocalPort>,
    pub destination_gid: Gid,
    pub path: Option<Path>,
    pub ack_timeout: Option<TimeCode>,
    pub(super) channel: ChannelId,
    pub(super) node: NodeId,
    pub(super) space: PortSpace,
    pub(super) stage: Stage,
    /// False until the program has fetched the request that made it.
    pub(super) announced: bool,
    pub(super) held_port: Option<Port>,
    /// The port of the listener that made it.
    pub(super) parent_port: Option<Port>,
    pub(super) exchange: Option<CommId>,
    pub(super) is_disconnected: bool,
    pub(super) hop_limit: Option<u8>,
    pub(super) joins: Vec<JoinHandle>,
    pub(super) events_reported: u32,
    pub(super) type_of_service: u8,
    pub(super) reuse_address: bool,
    pub(super) own_family_only: Option<bool>,
}

/// An identifier as `softhca status` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub channel: ChannelId,
    pub space: PortSpace,
    pub state: &'static str,
    pub source: SocketAddress,
    pub destination: Option<SocketAddress>,
    pub qpn: Option<Qpn>,
}

impl Identifier {
    pub(super) fn new(
        channel: ChannelId,
        node: NodeId,
        user: u64,
        space: PortSpace,
        service: Service,
    ) -> Self {
        Self {
            user,
            service,
            source: None,
            destination: None,
            device: None,
            destination_gid: Gid::ZERO,
            path: None,
            ack_timeout: None,
            channel,
            node,
            space,
            stage: Stage::Idle,
            announced: true,
            held_port: None,
            parent_port: None,
            exchange: None,
            is_disconnected: false,
            hop_limit: None,
            joins: Vec::new(),
            events_reported: 0,
            type_of_service: 0,
            reuse_address: false,
            own_family_only: None,
        }
    }

    pub fn set(&mut self, setting: Setting) -> Result<(), Error> {
        match (setting, self.stage) {
            (Setting::TypeOfService(value), _) => self.type_of_service = value,
            (Setting::ReuseAddress(_), Stage::Listening { .. }) => {
                return Err(Error::Invalid("a listener cannot share its address"));
            }
            (Setting::ReuseAddress(reuse @ true), _)
            | (Setting::ReuseAddress(reuse), Stage::Idle) => self.reuse_address = reuse,
            (Setting::OwnFamilyOnly(only), Stage::Idle | Stage::Bound) => {
                self.own_family_only = Some(only);
            }
            (Setting::AckTimeout(timeout), _) => {
                if self.service != Service::Connected(Transport::RELIABLE) {
                    return Err(Error::Invalid("only a reliable connection has an ACK timeout"));
                }
                self.ack_timeout = Some(timeout);
            }
            _ => return Err(Error::Invalid("the option must be set before the address is used")),
        }
        Ok(())
    }

    pub fn is_orphan(&self) -> bool {
        self.stage == Stage::Orphaned
    }

    /// The key of its UD queue pair.
    pub fn qkey(&self) -> QKey {
        match self.space {
            PortSpace::IpOverIb => QKey(0x0b1b),
            _ => QKey(0x0123_4567),
        }
    }

    /// The service id that stands for `address` in this identifier's port space.
    pub fn service_id(&self, address: &SocketAddress) -> ServiceId {
        match address {
            SocketAddress::Ib(address) if address.service.0 >> 16 != 0 => address.service,
            _ => self.space.service_id(address.port()),
        }
    }

    /// Whether its wildcard leaves other families alone. As with sockets, IPv6's does not.
    pub(super) fn keeps_to_family(&self, address: &SocketAddress) -> bool {
        self.own_family_only.unwrap_or(address.same_family(&SocketAddress::ANY_IPV4))
    }

    pub(super) fn summary(&self, exchange: Option<&Exchange>) -> Option<Summary> {
        let state = match (self.stage, exchange.map(|exchange| exchange.state)) {
            (Stage::Idle | Stage::Bound | Stage::Searching, _) => "bound",
            (Stage::Listening { .. }, _) => "listening",
            (Stage::AddressResolved | Stage::RouteResolved, _) => "resolved",
            (_, Some(State::RequestSent | State::ReplyReceived | State::LookupSent)) => {
                "connecting"
            }
            (_, Some(State::RequestReceived | State::ReplySent | State::LookupReceived)) => {
                "accepting"
            }
            (_, Some(State::Established)) => "established",
            (_, Some(State::DisconnectSent | State::DisconnectReceived)) => "disconnecting",
            (_, Some(State::TimeWait | State::LookupAnswered) | None) => "closed",
        };
        Some(Summary {
            channel: self.channel,
            space: self.space,
            state,
            source: self.source?,
            destination: self.destination,
            qpn: exchange.map(|exchange| exchange.local.qpn).filter(|qpn| qpn.get() != 0),
        })
    }
}
