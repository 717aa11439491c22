//! The kernel's side of `/dev/infiniband/umadN`, through which programs send and receive MADs.
//!
//! After any call that may have sent something, call [`Umad::deliver`].

mod abi;
mod agents;
mod dispatch;
mod rmpp;
#[cfg(test)]
mod tests;

use crate::subnet::{Mad, Subnet};
use crate::topology::PortId;
use agents::{Agent, AgentId};
use dispatch::{Delivery, Dispatcher, Patience};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::time::Instant;
use wire::mad::MadHeader;
use wire::mad::rmpp::RmppHeader;
use wire::mad::umad::{Header, MAX_AGENTS, Registration, Registration2, ioctl};
use wire::{Lid, LinkKind};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// How many MADs may wait to be read from a file, as in Linux. More are dropped.
pub const MOST_QUEUED: usize = 200_000;

const EINVAL: u32 = 22;
const ETIMEDOUT: u32 = 110;

/// The caller's name for an open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey(pub u32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UmadError {
    Invalid,
    /// A registration has unknown flags. Holds its struct, with those that are known.
    UnknownFlags(Vec<u8>),
    TooManyAgents,
    Unregistered,
    UnknownIoctl,
    NothingQueued,
    /// The next message stays queued. Holds its beginning, whose header tells its length.
    BufferTooShort(Vec<u8>),
}

struct File {
    port: PortId,
    agents: [Option<AgentId>; MAX_AGENTS],
    header_size: usize,
    /// Once an agent has been registered, the header's size is settled.
    has_registered: bool,
    /// Each with its header, as it will be read.
    queue: VecDeque<Vec<u8>>,
}

impl File {
    fn enqueue(&mut self, mut header: Header, slot: u32, mad: &[u8]) {
        header.agent.set(slot);
        header.length.set((self.header_size + mad.len()) as u32);
        if self.queue.len() < MOST_QUEUED {
            self.queue.push_back([&header.as_bytes()[..self.header_size], mad].concat());
        }
    }

    /// The header and the MAD in what a program has written.
    fn split<'a>(&self, written: &'a [u8]) -> Result<(Header, &'a [u8]), UmadError> {
        if written.len() < self.header_size + RmppHeader::END {
            return Err(UmadError::Invalid);
        }
        let (start, mad) = written.split_at(self.header_size);
        let mut header = Header::new_zeroed();
        header.as_mut_bytes()[..start.len()].copy_from_slice(start);
        Ok((header, mad))
    }
}

pub struct Umad {
    files: FxHashMap<FileKey, File>,
    dispatcher: Dispatcher,
    narrow: fn(Lid, LinkKind) -> u16,
}

impl Umad {
    /// `narrow` fits a LID into the header's 16 bits.
    pub fn new(narrow: fn(Lid, LinkKind) -> u16) -> Self {
        Self { files: FxHashMap::default(), dispatcher: Dispatcher::default(), narrow }
    }

    pub fn open(&mut self, key: FileKey, port: PortId) {
        let file = File {
            port,
            agents: [None; _],
            header_size: Header::SHORT_SIZE,
            has_registered: false,
            queue: VecDeque::new(),
        };
        self.files.insert(key, file);
    }

    pub fn close(&mut self, key: FileKey) {
        for agent in self.files.remove(&key).into_iter().flat_map(|file| file.agents).flatten() {
            self.dispatcher.unregister(agent);
        }
    }

    /// Gives the bytes to write back over the start of the argument.
    pub fn ioctl(
        &mut self,
        key: FileKey,
        request: u32,
        argument: &[u8],
    ) -> Result<Vec<u8>, UmadError> {
        fn read<T: FromBytes>(argument: &[u8]) -> Result<T, UmadError> {
            Ok(T::read_from_prefix(argument).map_err(|_| UmadError::Invalid)?.0)
        }
        let file = self.files.get_mut(&key).ok_or(UmadError::Invalid)?;
        match request {
            ioctl::REGISTER_AGENT => {
                self.register(key, abi::upgrade(read::<Registration>(argument)?), None)
            }
            ioctl::REGISTER_AGENT_2 => self.register(key, read(argument)?, Some(Header::SIZE)),
            ioctl::UNREGISTER_AGENT => {
                let slot = file.agents.get_mut(read::<u32>(argument)? as usize);
                self.dispatcher.unregister(slot.and_then(Option::take).ok_or(UmadError::Invalid)?);
                Ok(Vec::new())
            }
            ioctl::ENABLE_PKEY if file.has_registered => Err(UmadError::Invalid),
            ioctl::ENABLE_PKEY => {
                file.header_size = Header::SIZE;
                Ok(Vec::new())
            }
            _ => Err(UmadError::UnknownIoctl),
        }
    }

    pub fn write(
        &mut self,
        subnet: &mut Subnet,
        now: Instant,
        key: FileKey,
        written: &[u8],
    ) -> Result<(), UmadError> {
        let file = self.files.get(&key).ok_or(UmadError::Invalid)?;
        let (header, mad) = file.split(written)?;
        // `ib_umad_write` tells a number that no agent can have from one that none has.
        let agent = file.agents.get(header.agent.get() as usize).ok_or(UmadError::Invalid)?;
        let agent = agent.ok_or(UmadError::Unregistered)?;
        let peer = abi::peer(&header, file.port.number);
        let mad = Mad { port: file.port, peer, bytes: mad.into() };
        let sent = self.dispatcher.send(subnet, now, agent, mad, abi::patience(&header));
        sent.map_err(|_| UmadError::Invalid)
    }

    /// Tells a program that did not wait for [`Self::write`] that it failed, as of a timeout.
    pub fn return_unsent(&mut self, key: FileKey, written: &[u8]) {
        if let Some(file) = self.files.get_mut(&key)
            && let Ok((header, mad)) = file.split(written)
        {
            let failed = Header { status: EINVAL.into(), ..header };
            file.enqueue(failed, header.agent.get(), &mad[..MadHeader::SIZE]);
        }
    }

    pub fn is_readable(&self, key: FileKey) -> bool {
        self.files.get(&key).is_some_and(|file| !file.queue.is_empty())
    }

    pub fn read(&mut self, key: FileKey, capacity: usize) -> Result<Vec<u8>, UmadError> {
        let file = self.files.get_mut(&key).ok_or(UmadError::Invalid)?;
        if let Some(message) = file.queue.pop_front_if(|message| message.len() <= capacity) {
            return Ok(message);
        }
        let message = file.queue.front().ok_or(UmadError::NothingQueued)?;
        let header = MadHeader::of(&message[file.header_size..]).ok_or(UmadError::Invalid)?;
        match file.header_size + rmpp::segment_size(header) {
            first if first <= capacity => Err(UmadError::BufferTooShort(message[..first].into())),
            _ => Err(UmadError::Invalid),
        }
    }

    /// When [`Self::deliver`] is next due to retry something or to give up on it.
    pub fn deadline(&self) -> Option<Instant> {
        self.dispatcher.deadline()
    }

    /// Queues what has arrived or timed out, and gives the files that have something new.
    pub fn deliver(&mut self, subnet: &mut Subnet, now: Instant) -> Vec<FileKey> {
        self.dispatcher.receive(subnet, now);
        self.dispatcher.expire(subnet, now);
        self.dispatcher.receive(subnet, now);
        let mut filled = Vec::new();
        while let Some((id, delivery)) = self.dispatcher.next_delivery() {
            let Some(agent) = self.dispatcher.agents.get(id) else { continue };
            let Some(file) = self.files.get_mut(&agent.file) else { continue };
            let (mad, status, patience, length) = match &delivery {
                Delivery::Received(mad) => (mad, 0, Patience::default(), mad.bytes.len()),
                Delivery::TimedOut(mad, patience) => (mad, ETIMEDOUT, *patience, MadHeader::SIZE),
            };
            let lid = (self.narrow)(mad.peer.address.dlid, subnet.link());
            let header = Header { status: status.into(), ..abi::header(&mad.peer, lid, patience) };
            file.enqueue(header, agent.slot, &mad.bytes[..length]);
            filled.push(agent.file);
        }
        filled.dedup();
        filled
    }

    fn register(
        &mut self,
        key: FileKey,
        mut request: Registration2,
        header_size: Option<usize>,
    ) -> Result<Vec<u8>, UmadError> {
        let file = self.files.get_mut(&key).ok_or(UmadError::Invalid)?;
        if request.flags.get() & !Registration2::USER_RMPP != 0 {
            request.flags.set(Registration2::USER_RMPP);
            return Err(UmadError::UnknownFlags(request.as_bytes().into()));
        }
        let service = abi::service(&request);
        let rmpp_is_sound = match request.rmpp_version {
            0 => true,
            RmppHeader::VERSION => service.is_none_or(|service| service.can_use_rmpp()),
            _ => false,
        };
        if !rmpp_is_sound || request.oui.get() >> 24 != 0 {
            return Err(UmadError::Invalid);
        }
        let slot = file.agents.iter().position(Option::is_none).ok_or(UmadError::TooManyAgents)?;
        let [low, high] = request.methods.map(|half| u128::from(half.get()));
        let agent = Agent {
            file: key,
            slot: slot as u32,
            port: file.port,
            qp: request.qpn.get(),
            service,
            methods: high << 64 | low,
            kernel_rmpp: request.rmpp_version != 0 && request.flags == 0,
        };
        file.agents[slot] = Some(self.dispatcher.agents.add(agent).ok_or(UmadError::Invalid)?);
        if !std::mem::replace(&mut file.has_registered, true) {
            file.header_size = header_size.unwrap_or(file.header_size);
        }
        Ok(agent.slot.to_ne_bytes().into())
    }
}
