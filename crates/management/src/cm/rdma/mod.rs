//! `rdma_cm`: sockets-like identifiers on top of InfiniBand's connection protocol.

mod connect;
mod events;
mod identifier;
mod listen;
mod multicast;
mod ports;
mod removal;
mod resolve;

pub use events::ChannelId;
pub(super) use events::{Detail, Event, EventKind};
pub(super) use identifier::{Handle, Identifier, Service, Setting};
pub use identifier::{PortSpace, Summary};
pub(super) use multicast::JoinHandle;

use super::ib::{Exchange, Protocol, Report};
use super::{Datagram, Directory, Error};
use events::Channel;
use multicast::Join;
use ports::PortTable;
use resolve::Search;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::time::Instant;
use wire::NodeId;
use wire::cm::ParseError;

pub struct Manager {
    channels: FxHashMap<ChannelId, Channel>,
    identifiers: Slab<Identifier>,
    joins: Slab<Join>,
    ports: PortTable,
    protocol: Protocol,
    /// Requests that wait for their listener, each until its deadline. The oldest comes first.
    early: VecDeque<(Instant, Report)>,
    waits_for_listeners: Vec<NodeId>,
    searches: Vec<Search>,
    /// Channels whose queue of events has become empty, or stopped being so.
    stirred: Vec<ChannelId>,
}

impl Manager {
    /// `seed` decides ids, PSNs and ephemeral ports.
    pub fn new(now: Instant, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            channels: FxHashMap::default(),
            identifiers: Slab::new(),
            joins: Slab::new(),
            ports: PortTable::new(random.fork()),
            protocol: Protocol::new(now, random),
            early: VecDeque::new(),
            waits_for_listeners: Vec::new(),
            searches: Vec::new(),
            stirred: Vec::new(),
        }
    }

    /// Sets the time and runs the timers that are due.
    pub fn advance(&mut self, now: Instant) {
        while let Some(report) = self.protocol.advance(now) {
            self.relay(report);
        }
        self.refuse_early_requests(now);
    }

    /// When [`Self::advance`] or [`Self::pursue_searches`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let early = self.early.front().map(|&(deadline, _)| deadline);
        let searches = self.searches.iter().map(|search| search.next_look);
        searches.chain(early).chain(self.protocol.deadline()).min()
    }

    /// Takes a MAD that has arrived at one of the fabric's ports.
    pub fn receive(
        &mut self,
        datagram: &Datagram,
        directory: &impl Directory,
    ) -> Result<(), ParseError> {
        match self.protocol.receive(datagram)? {
            Some(report) if report.owner.is_some() => self.relay(report),
            Some(report) => self.offer_to_listener(report, None, directory),
            None => {}
        }
        Ok(())
    }

    pub fn next_datagram(&mut self) -> Option<Datagram> {
        self.protocol.next_datagram()
    }

    /// Every identifier that has an address.
    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        self.identifiers.iter().filter_map(|(_, id)| id.summary(self.exchange_of(id)))
    }

    pub(super) fn create(
        &mut self,
        channel: ChannelId,
        user: u64,
        space: PortSpace,
        service: Service,
    ) -> Handle {
        let handle = Handle(self.identifiers.vacant_key() as u32);
        let owner = self.channel(channel);
        owner.identifiers.insert(handle);
        let identifier = Identifier::new(channel, owner.node, user, space, service);
        self.identifiers.insert(identifier);
        handle
    }

    /// Returns how many events the program was given, all of which it must acknowledge.
    pub(super) fn destroy(&mut self, handle: Handle) -> u32 {
        self.let_go(handle);
        self.withdraw(handle, |_| true);
        let id = self.identifiers.remove(handle.index());
        self.channel(id.channel).identifiers.remove(&handle);
        if let Some(port) = id.parent_port {
            self.ports.remove_offspring(port);
        }
        for join in id.joins {
            self.joins.remove(join.index());
        }
        id.events_reported
    }

    /// Gives up an identifier's port, its peer and the requests that its program has not seen.
    fn let_go(&mut self, handle: Handle) {
        for request in self.withdraw(handle, |event| event.subject != handle) {
            self.destroy(request.subject);
        }
        self.searches.retain(|search| search.handle != handle);
        if let Some(port) = self.get_mut(handle).held_port.take() {
            self.ports.release(port, handle);
        }
        if let Some(exchange) = self.get_mut(handle).exchange.take() {
            self.protocol.abandon(exchange);
        }
    }

    /// Checks a handle that a program has passed.
    pub(super) fn find(&self, channel: ChannelId, handle: u32) -> Result<Handle, Error> {
        let id = self.identifiers.get(handle as usize).ok_or(Error::UnknownHandle(handle))?;
        if channel != id.channel || !id.announced {
            return Err(Error::Invalid("the identifier belongs to another event channel"));
        }
        Ok(Handle(handle))
    }

    pub(super) fn get(&self, handle: Handle) -> &Identifier {
        &self.identifiers[handle.index()]
    }

    pub(super) fn get_mut(&mut self, handle: Handle) -> &mut Identifier {
        &mut self.identifiers[handle.index()]
    }

    pub(super) fn exchange_of(&self, id: &Identifier) -> Option<&Exchange> {
        self.protocol.get(id.exchange?)
    }
}
