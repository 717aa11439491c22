//! Event channels, and the count of events that librdmacm relies on before it frees anything.

use super::identifier::Stage;
use super::{Handle, JoinHandle, Manager};
use crate::cm::Error;
use crate::cm::ib::Offer;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use wire::{Address, NodeId, QKey, Qpn};

/// The caller's name for one open `/dev/infiniband/rdma_cm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId(pub u32);

pub(super) struct Channel {
    pub node: NodeId,
    pub identifiers: FxHashSet<Handle>,
    events: VecDeque<Event>,
}

/// The discriminants are those of `enum rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    AddressChange = 14,
    TimeWaitExit = 15,
    User = 18,
    /// librdmacm writes these to itself.
    Internal = 19,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detail {
    None,
    /// The peer's offer, as it made it.
    Connection(Offer),
    Datagram {
        qpn: Qpn,
        qkey: QKey,
        address: Address,
    },
    Argument(u64),
}

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: EventKind,
    /// A negative errno, or the peer's reason.
    pub status: i32,
    pub detail: Detail,
    pub private_data: Vec<u8>,
    /// What went wrong, in words.
    pub cause: Option<String>,
    /// The identifier that it is about: the new one, for a request.
    pub subject: Handle,
    /// The identifier whose program must acknowledge it: the listener, for a request.
    pub(super) owner: Handle,
    pub(super) join: Option<JoinHandle>,
}

impl Event {
    pub fn new(handle: Handle, kind: EventKind) -> Self {
        Self {
            kind,
            status: 0,
            detail: Detail::None,
            private_data: Vec::new(),
            cause: None,
            subject: handle,
            owner: handle,
            join: None,
        }
    }

    pub(super) fn failure(handle: Handle, kind: EventKind, status: i32, cause: String) -> Self {
        Self { status, cause: Some(cause), ..Self::new(handle, kind) }
    }
}

impl Manager {
    /// A program on `node` has opened the device file.
    pub fn open(&mut self, channel: ChannelId, node: NodeId) {
        let (identifiers, events) = Default::default();
        self.channels.insert(channel, Channel { node, identifiers, events });
    }

    /// The file's last descriptor has closed: its ports are freed and its peers told.
    pub fn close(&mut self, channel: ChannelId) {
        // A listener takes its waiting requests with it, so those must not come first.
        let mut handles = Vec::from_iter(self.channel(channel).identifiers.iter().copied());
        handles.retain(|&handle| self.get(handle).announced);
        for handle in handles {
            self.destroy(handle);
        }
        self.channels.remove(&channel);
    }

    /// A channel whose readiness may have changed, and whether it has an event now.
    pub fn next_stirred_channel(&mut self) -> Option<(ChannelId, bool)> {
        loop {
            let id = self.stirred.pop()?;
            if let Some(channel) = self.channels.get(&id) {
                return Some((id, !channel.events.is_empty()));
            }
        }
    }

    pub(super) fn channel(&mut self, channel: ChannelId) -> &mut Channel {
        self.channels.get_mut(&channel).expect("the channel is open")
    }

    pub(in crate::cm) fn post(&mut self, event: Event) {
        let owner = self.get(event.owner);
        // librdmacm could not tell whose event it is.
        if owner.user == 0 && owner.parent_port.is_some() {
            return;
        }
        let channel = owner.channel;
        self.channel(channel).events.push_back(event);
        self.stirred.push(channel);
    }

    /// Hands over the oldest event, with the program's name for what it concerns.
    pub(in crate::cm) fn take_event(&mut self, channel: ChannelId) -> Result<(u64, Event), Error> {
        let event = self.channel(channel).events.pop_front().ok_or(Error::NoEvent)?;
        self.stirred.push(channel);
        self.get_mut(event.subject).announced = true;
        let owner = self.get_mut(event.owner);
        owner.events_reported = owner.events_reported.wrapping_add(1);
        if let (EventKind::ConnectRequest, Stage::Listening { room }) =
            (event.kind, &mut owner.stage)
        {
            *room += 1;
        }
        let mut user = owner.user;
        if let Some(join) = event.join {
            let join = &mut self.joins[join.index()];
            join.events_reported += 1;
            user = join.user;
        }
        Ok((user, event))
    }

    /// Whether the next event is a disconnection. If so, the channel is stirred.
    pub fn put_off_disconnection(&mut self, channel: ChannelId) -> bool {
        let next = self.channel(channel).events.front();
        let is_next = next.is_some_and(|event| event.kind == EventKind::Disconnected);
        self.stirred.extend(is_next.then_some(channel));
        is_next
    }

    /// Removes the waiting events of `owner` that are `chosen`.
    pub(super) fn withdraw(
        &mut self,
        owner: Handle,
        chosen: impl Fn(&Event) -> bool,
    ) -> Vec<Event> {
        let channel = self.get(owner).channel;
        let events = &mut self.channel(channel).events;
        let mut withdrawn = Vec::new();
        events.retain(|event| {
            let goes = event.owner == owner && chosen(event);
            withdrawn.extend(goes.then(|| event.clone()));
            !goes
        });
        self.stirred.push(channel);
        withdrawn
    }

    /// Moves an identifier and its waiting events. Returns how many it was given before.
    pub(in crate::cm) fn migrate(&mut self, handle: Handle, to: ChannelId) -> Result<u32, Error> {
        if self.channels[&to].node != self.get(handle).node {
            return Err(Error::Invalid("the identifier belongs to another node"));
        }
        let events = self.withdraw(handle, |_| true);
        for moved in events.iter().map(|event| event.subject).chain([handle]) {
            let from = std::mem::replace(&mut self.get_mut(moved).channel, to);
            self.channel(from).identifiers.remove(&moved);
            self.channel(to).identifiers.insert(moved);
        }
        self.channel(to).events.extend(events);
        self.stirred.push(to);
        Ok(self.get(handle).events_reported)
    }
}
