//! How packets leave and enter a shard.
//!
//! A shard's turn at a port goes: [`Port::receive`]; [`Port::transmit`] for each queue pair that a
//! packet reached; [`Port::finish_batch`]; `transmit` for each that [`Port::next_in_line`] names;
//! [`Port::end_turn`]. Posting a request calls `transmit` by itself.

use crate::causes::Finding;
use crate::error::Result;
use protocol::faults::Fault;
use shm::Withdrawn;
use std::time::Duration;
use transport::{Arrival, Failure, Path, Patience, QueuePair, SourceTag, Span};
use wire::{Gid, Key, Lid, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// Nothing may be left waiting.
    Thorough,
    /// Another look follows soon.
    Passing,
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub own: Qpn,
    /// Its place in the device's table of queue pairs.
    pub own_index: u32,
    pub peer: Qpn,
    pub path: Path,
}

/// How a connection's peer appears in what it sends.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerAddress {
    pub source: SourceTag,
    pub lid: Lid,
}

/// How far a queue pair has got with sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It waits for nothing but its peer, or its place in the port's line.
    WhatItCould,
    /// The allowance is spent, and it can go on at once.
    Part,
    /// Its receiver has asked for a pause.
    Paused,
}

/// How many more bytes may be sent before the shard's lock is let go.
#[derive(Debug)]
pub struct Allowance(u32);

impl Allowance {
    /// One hold of a lock begins no copy after this many bytes, and no copy is longer.
    pub const BYTES: u32 = 8 << 20;
    pub(crate) const FULL: Self = Self(Self::BYTES);

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn spend(&mut self, bytes: u32) {
        self.0 = self.0.saturating_sub(bytes);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Taken,
    /// The packet is to come again, as the first of the next batch.
    Later,
}

/// Takes what a port has received.
pub trait Sink {
    fn deliver(&mut self, arrival: &Arrival<'_>) -> Delivery;
    fn deliver_to_group(&mut self, group: Gid, arrival: &Arrival<'_>) -> Delivery;
    /// The receive that this queue pair's peer lacked has been posted.
    fn receiver_is_ready(&mut self, qpn: Qpn);
    /// The port has moved data for a peer, in this part of a region.
    fn note_traffic(&mut self, key: Key, span: Span);
    /// Has the device suffer a fault, once this batch is answered.
    fn inject(&mut self, fault: Fault);
}

/// A copy by a peer that began before its right to copy was withdrawn.
pub trait Revocation: Send {
    /// Returns once the copy can change no more bytes.
    fn wait(self);
}

/// One lane's way to its peers. Every method is called under the shard's lock.
pub trait Port: Send {
    /// What the port keeps for each queue pair.
    type Connection: Default + Send;
    type Revocation: Revocation;

    /// Points a connection at its peer, or at nobody. If this fails, the connection is as it was.
    fn connect(
        &mut self,
        connection: &mut Self::Connection,
        ends: Option<Ends>,
    ) -> Result<PeerAddress>;

    /// Routes may have changed. If a connection's has, it is about to be connected again.
    fn forget_routes(&mut self) {}

    /// Sends what a queue pair has due. The flag says that it has come to the front of the line.
    fn transmit(
        &mut self,
        connection: &mut Self::Connection,
        qp: &mut QueuePair,
        resources: &mut impl transport::Device,
        turn: (&mut Allowance, bool),
    ) -> Sent;

    /// Delivers a bounded batch of packets. Returns whether it did any work.
    fn receive(&mut self, look: Look, sink: &mut impl Sink) -> bool;

    /// The batch has been answered.
    fn finish_batch(&mut self) {}

    /// A queue pair that found no room, and for which there is some now.
    fn next_in_line(&mut self) -> Option<Qpn> {
        None
    }

    fn end_turn(&mut self) {}

    /// Whether `transmit` may keep packets back until `end_turn` or `leave`. This never changes.
    fn gathers_packets(&self) -> bool {
        false
    }

    /// The shard's lock is about to be let go. Only a port that gathers packets is sure to be told.
    fn leave(&mut self) {}

    fn needs_tick(&self) -> bool {
        false
    }

    fn tick(&mut self, _now: Duration) {}

    /// How a queue pair is to take its peer's silence.
    fn patience(
        &mut self,
        connection: &mut Self::Connection,
        qp: &QueuePair,
        now: Duration,
    ) -> Patience;

    /// Tells the peer that the receive it lacked has been posted, if there is a way to.
    fn announce_receive(&mut self, _connection: &mut Self::Connection) {}

    /// One more queue pair wants its senders to pause, or one fewer.
    fn note_pause(&mut self, _begins: bool) {}

    /// Keeps peers from starting a copy under `withdrawn`, and lists those that are under way.
    fn revoke(&mut self, _withdrawn: Withdrawn, _running: &mut Vec<Self::Revocation>) {}

    /// A region that peers may have mapped has been deregistered.
    fn announce_region_gone(&mut self) {}

    /// What a look at the other end adds to the cause of a failure.
    fn explain(
        &mut self,
        _connection: &mut Self::Connection,
        _qp: &QueuePair,
        _failure: &Failure,
    ) -> Option<Finding> {
        None
    }

    /// How a connection's packets travel, for `softhca status`.
    fn describe(&mut self, connection: &Self::Connection) -> &'static str;
}
