//! The commands that librdmacm writes to `/dev/infiniband/rdma_cm`.
//!
//! They are Linux's, with two changes that the preloaded library makes because only it can see
//! the program: the value of an option follows its command, and a migration names the old
//! channel by its [`ChannelId`] instead of a descriptor.

pub(super) mod abi;
mod answers;
mod qp_attributes;
pub(super) mod sockaddr;

use super::ib::Offer;
use super::rdma::{Detail, Event, EventKind, Handle, Service, Setting};
use super::{ChannelId, Directory, Error, Manager, PortSpace, SocketAddress};
use wire::Qpn;
use wire::cm::{PathRecord, RejectReason, TimeCode, Transport};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The numbers of the commands. Those for IP alone are from before `AF_IB`.
pub(super) mod command {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP: u32 = 16;
    pub const LEAVE: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const QUERY: u32 = 19;
    pub const BIND: u32 = 20;
    pub const RESOLVE_ADDRESS: u32 = 21;
    pub const JOIN: u32 = 22;
    pub const RESOLVE_IB_SERVICE: u32 = 23;
    pub const WRITE_EVENT: u32 = 24;
}

/// `IBV_EVENT_COMM_EST`.
const COMMUNICATION_ESTABLISHED: u32 = 4;
/// A full member, or one that only sends.
const LAST_JOIN_FLAG: u16 = 1;

/// What a command that succeeds leaves for the program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Response {
    /// Where in the program's memory `bytes` belong.
    pub address: u64,
    pub bytes: Vec<u8>,
    /// For an event that reports a failure, the reason in words.
    pub cause: Option<String>,
    /// For an event, the answers to the queries that librdmacm follows it with. Each is named by
    /// its command, identifier and subject.
    pub foreseen: Vec<([u32; 3], Vec<u8>)>,
}

impl Manager {
    /// Carries out one `write` on `channel`, which must be open.
    pub fn execute(
        &mut self,
        channel: ChannelId,
        written: &[u8],
        directory: &impl Directory,
    ) -> Result<Response, Error> {
        let header: abi::Header = decode(written)?;
        let body = &written[size_of::<abi::Header>()..];
        if body.len() < usize::from(header.body_size) {
            return Err(Error::Invalid("the command is shorter than its header says"));
        }
        let room = header.response_size.into();
        let mut call = Call { manager: self, channel, body, room };
        match call.answer(header.command)? {
            Some(response) => Ok(response),
            None => call.act(header.command, directory).map(|()| Response::default()),
        }
    }
}

fn decode<T: FromBytes>(bytes: &[u8]) -> Result<T, Error> {
    let value = T::read_from_prefix(bytes).map(|(value, _)| value);
    value.map_err(|_| Error::Invalid("the command is cut short"))
}

struct Call<'a> {
    manager: &'a mut Manager,
    channel: ChannelId,
    body: &'a [u8],
    /// How many bytes the program can take in response.
    room: usize,
}

impl Call<'_> {
    /// For any command but the one that destroys an identifier.
    fn find(&self, id: u32) -> Result<Handle, Error> {
        let handle = self.manager.find(self.channel, id)?;
        if self.manager.get(handle).is_orphan() { Err(Error::Removed) } else { Ok(handle) }
    }

    /// Runs `produce` if the program has room for the `least` bytes that every version knows.
    fn respond<T: IntoBytes + Immutable>(
        &mut self,
        address: u64,
        least: usize,
        produce: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Response, Error> {
        if self.room < least {
            return Err(Error::ResponseTooShort(least));
        }
        let mut bytes = produce(self)?.as_bytes().to_vec();
        bytes.truncate(self.room);
        Ok(Response { address, bytes, ..Response::default() })
    }

    fn respond_with_number(
        &mut self,
        address: u64,
        produce: impl FnOnce(&mut Self) -> Result<u32, Error>,
    ) -> Result<Response, Error> {
        self.respond(address, size_of::<u32>(), produce)
    }

    /// Carries out `number` if it is one of the commands that have a response.
    fn answer(&mut self, number: u32) -> Result<Option<Response>, Error> {
        let response = match number {
            command::CREATE_ID => self.create(decode(self.body)?),
            command::DESTROY_ID => {
                let abi::DestroyId { response, id } = decode(self.body)?;
                self.respond_with_number(response, |call| {
                    let handle = call.manager.find(call.channel, id)?;
                    Ok(call.manager.destroy(handle))
                })
            }
            command::MIGRATE_ID => {
                let abi::Query { response, id, subject: from } = decode(self.body)?;
                let handle = self.manager.find(ChannelId(from), id)?;
                self.respond_with_number(response, |call| {
                    call.manager.migrate(handle, call.channel)
                })
            }
            command::GET_EVENT => self.get_event(decode(self.body)?),
            command::QUERY => self.query(decode(self.body)?),
            command::QUERY_ROUTE => self.query_route(decode(self.body)?),
            command::INIT_QP_ATTR => self.qp_attributes(decode(self.body)?),
            command::JOIN_IP => {
                let abi::JoinIp { response, user, address, id } = decode(self.body)?;
                self.join(response, id, user, sockaddr::require(&address)?)
            }
            command::JOIN => {
                let abi::Join { response, user, id, size, flags, address } = decode(self.body)?;
                if flags > LAST_JOIN_FLAG {
                    return Err(Error::Invalid("the join flags are unknown"));
                }
                self.join(response, id, user, sockaddr::sized(&address, size)?)
            }
            command::LEAVE => {
                let abi::DestroyId { response, id } = decode(self.body)?;
                self.respond_with_number(response, |call| call.manager.leave(call.channel, id))
            }
            _ => return Ok(None),
        };
        response.map(Some)
    }

    /// Carries out one of the other commands.
    fn act(&mut self, number: u32, directory: &impl Directory) -> Result<(), Error> {
        match number {
            command::BIND_IP => {
                let abi::BindIp { address, id, .. } = decode(self.body)?;
                self.manager.bind(self.find(id)?, sockaddr::require(&address)?, directory)
            }
            command::BIND => {
                let abi::Bind { id, size, address, .. } = decode(self.body)?;
                self.manager.bind(self.find(id)?, sockaddr::sized(&address, size)?, directory)
            }
            command::RESOLVE_IP => {
                let abi::ResolveIp { source, destination, id, timeout } = decode(self.body)?;
                let (from, to) = (sockaddr::parse(&source)?, sockaddr::require(&destination)?);
                self.manager.resolve_address(self.find(id)?, (from, to), timeout, directory)
            }
            command::RESOLVE_ADDRESS => {
                let command: abi::ResolveAddress = decode(self.body)?;
                let from = (command.source_size != 0)
                    .then(|| sockaddr::sized(&command.source, command.source_size))
                    .transpose()?;
                let to = sockaddr::sized(&command.destination, command.destination_size)?;
                self.manager.resolve_address(
                    self.find(command.id)?,
                    (from, to),
                    command.timeout,
                    directory,
                )
            }
            command::RESOLVE_ROUTE => {
                let abi::Plain { id } = decode(self.body)?;
                self.manager.resolve_route(self.find(id)?, directory)
            }
            command::LISTEN => {
                let abi::WithValue { id, value } = decode(self.body)?;
                self.manager.listen(self.find(id)?, value, directory)
            }
            command::CONNECT => {
                let abi::Connect { parameters, id } = decode(self.body)?;
                let (offer, data) =
                    offer_of(&parameters).ok_or(Error::Invalid("it has no parameters"))?;
                self.manager.connect(self.find(id)?, offer, data, directory)
            }
            command::ACCEPT => {
                let abi::Accept { user, parameters, id } = decode(self.body)?;
                match offer_of(&parameters) {
                    Some((offer, data)) => self.manager.accept(self.find(id)?, user, offer, data),
                    None => self.manager.confirm(self.find(id)?),
                }
            }
            command::REJECT => self.reject(&decode(self.body)?),
            command::DISCONNECT => {
                let abi::Plain { id } = decode(self.body)?;
                self.manager.disconnect(self.find(id)?)
            }
            command::NOTIFY => match decode(self.body)? {
                abi::WithValue { id, value: COMMUNICATION_ESTABLISHED } => {
                    self.manager.establish(self.find(id)?)
                }
                _ => Err(Error::Invalid("only IBV_EVENT_COMM_EST can be passed on")),
            },
            command::SET_OPTION => self.set_option(decode(self.body)?),
            command::WRITE_EVENT => self.write_event(decode(self.body)?),
            command::GET_OPTION => Err(Error::Unimplemented("reading an option")),
            command::RESOLVE_IB_SERVICE => Err(Error::Unimplemented("looking up a service record")),
            _ => Err(Error::Invalid("no command has this number")),
        }
    }

    fn create(&mut self, command: abi::CreateId) -> Result<Response, Error> {
        let space = PortSpace::from_code(command.port_space.into())
            .ok_or(Error::Invalid("the port space is unknown"))?;
        // The numbers are those of `enum ibv_qp_type`.
        let service = match (space, command.qp_type) {
            (PortSpace::Tcp, _) | (PortSpace::Ib, 2) => Service::Connected(Transport::RELIABLE),
            (PortSpace::Ib, 3) => Service::Connected(Transport::UNRELIABLE),
            (PortSpace::Udp | PortSpace::IpOverIb, _) | (PortSpace::Ib, 4) => Service::Datagram,
            (PortSpace::Ib, _) => return Err(Error::Invalid("the QP type is not RC, UC or UD")),
        };
        self.respond_with_number(command.response, |call| {
            Ok(call.manager.create(call.channel, command.user, space, service).0)
        })
    }

    fn join(
        &mut self,
        response: u64,
        id: u32,
        user: u64,
        group: SocketAddress,
    ) -> Result<Response, Error> {
        self.respond_with_number(response, |call| {
            Ok(call.manager.join(call.find(id)?, user, group)?.0)
        })
    }

    fn reject(&mut self, command: &abi::Reject) -> Result<(), Error> {
        let reason = match RejectReason(command.reason.into()) {
            RejectReason(0) => RejectReason::CONSUMER,
            reason @ (RejectReason::CONSUMER | RejectReason::VENDOR_OPTION) => reason,
            _ => return Err(Error::Invalid("a program may not give this reason")),
        };
        self.manager.reject(self.find(command.id)?, reason, &command.data[..command.length.into()])
    }

    fn set_option(&mut self, command: abi::SetOption) -> Result<(), Error> {
        const WRONG_SIZE: Error = Error::Invalid("the option's value has the wrong size");
        let handle = self.find(command.id)?;
        let value = self.body[size_of_val(&command)..].get(..command.length as usize);
        let value = value.ok_or(WRONG_SIZE)?;
        let byte = || u8::read_from_bytes(value).map_err(|_| WRONG_SIZE);
        let flag = || i32::read_from_bytes(value).map(|flag| flag != 0).map_err(|_| WRONG_SIZE);
        // Level 0 is `RDMA_OPTION_ID`, and 1 is `RDMA_OPTION_IB`.
        let setting = match (command.level, command.name) {
            (0, 0) => Setting::TypeOfService(byte()?),
            (0, 1) => Setting::ReuseAddress(flag()?),
            (0, 2) => Setting::OwnFamilyOnly(flag()?),
            (0, 3) => Setting::AckTimeout(TimeCode(byte()?)),
            (1, 1) => {
                let paths = <[abi::PathData]>::ref_from_bytes(value).map_err(|_| WRONG_SIZE)?;
                let primary = paths.iter().find(|path| path.flags == answers::PRIMARY_PATH);
                let primary = primary.ok_or(Error::Invalid("no path is primary and two-way"))?;
                return self.manager.set_route(handle, &PathRecord::parse(&primary.record));
            }
            _ => return Err(Error::Unimplemented("this option")),
        };
        self.manager.get_mut(handle).set(setting)
    }

    fn write_event(&mut self, command: abi::WriteEvent) -> Result<(), Error> {
        let kind = [EventKind::User, EventKind::Internal]
            .into_iter()
            .find(|&kind| kind as u32 == command.event)
            .ok_or(Error::Invalid("a program may write only user events"))?;
        let mut event = Event::new(self.find(command.id)?, kind);
        (event.status, event.detail) = (command.status, Detail::Argument(command.argument));
        self.manager.post(event);
        Ok(())
    }
}

fn offer_of(parameters: &abi::Parameters) -> Option<(Offer, &[u8])> {
    let offer = Offer {
        qpn: Qpn::new(parameters.qpn),
        responder_resources: parameters.responder_resources,
        initiator_depth: parameters.initiator_depth,
        retry_count: parameters.retry_count,
        rnr_retry_count: parameters.rnr_retry_count,
        flow_control: parameters.flow_control != 0,
        srq: parameters.srq != 0,
    };
    let private_data = &parameters.private_data[..parameters.private_data_length.into()];
    (parameters.valid != 0).then_some((offer, private_data))
}
