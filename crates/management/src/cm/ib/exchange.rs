//! One side's record of a connection or a lookup.

use super::{ACK_DELAY, MAX_RETRIES, RESPONSE_TIME};
use crate::cm::Path;
use crate::cm::rdma::Handle;
use std::time::{Duration, Instant};
use wire::cm::{CommId, Message, Reply, Request, ServiceId, TimeCode};
use wire::{Guid, Psn, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    LookupSent,
    LookupReceived,
    /// Kept for a while, to answer the same lookup again.
    LookupAnswered,
}

/// What one side says about its queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub qpn: Qpn,
    /// How many reads and atomics it can serve at once.
    pub responder_resources: u8,
    /// How many it may have in flight.
    pub initiator_depth: u8,
    /// For both QPs, and only the active side's counts.
    pub retry_count: u8,
    /// For the other side's QP.
    pub rnr_retry_count: u8,
    pub flow_control: bool,
    pub srq: bool,
}

impl From<&Request> for Offer {
    fn from(request: &Request) -> Self {
        Self {
            qpn: request.qpn,
            responder_resources: request.responder_resources,
            initiator_depth: request.initiator_depth,
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            flow_control: request.flow_control,
            srq: request.srq,
        }
    }
}

impl From<&Reply> for Offer {
    fn from(reply: &Reply) -> Self {
        Self {
            qpn: reply.qpn,
            responder_resources: reply.responder_resources,
            initiator_depth: reply.initiator_depth,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            flow_control: reply.flow_control,
            srq: reply.srq,
        }
    }
}

/// What the active side needs to start a connection or a lookup.
pub struct Opening {
    pub owner: Handle,
    pub node_guid: Guid,
    pub path: Path,
    pub service: ServiceId,
}

pub struct Exchange {
    pub state: State,
    pub path: Path,
    pub service: ServiceId,
    /// The values that the local QP is to take, as far as they are known.
    pub local: Offer,
    pub remote: Offer,
    pub receive_psn: Psn,
    pub send_psn: Psn,
    /// None before it is adopted and after its identifier is destroyed.
    pub(super) owner: Option<Handle>,
    pub(super) node_guid: Guid,
    pub(super) remote_id: CommId,
    pub(super) peer_ack_delay: TimeCode,
    pub(super) transaction: u64,
    pub(super) last_sent: Option<Box<Message>>,
    pub(super) response_time: TimeCode,
    pub(super) max_retries: u8,
    pub(super) retries_left: u8,
    /// How long to wait for an answer to the last message.
    pub(super) patience: Duration,
    pub(super) deadline: Option<Instant>,
}

impl Exchange {
    pub(super) fn new(
        state: State,
        path: Path,
        service: ServiceId,
        transaction: u64,
        receive_psn: Psn,
    ) -> Self {
        Self {
            state,
            path,
            service,
            local: Offer::default(),
            remote: Offer::default(),
            receive_psn,
            send_psn: Psn::default(),
            owner: None,
            node_guid: Guid::default(),
            remote_id: CommId::default(),
            peer_ack_delay: ACK_DELAY,
            transaction,
            last_sent: None,
            response_time: RESPONSE_TIME,
            max_retries: MAX_RETRIES,
            retries_left: 0,
            patience: Duration::ZERO,
            deadline: None,
        }
    }

    /// Takes in the peer's request or reply. What it initiates we must serve, and the reverse.
    pub(super) fn hear(&mut self, remote_id: CommId, offer: Offer, psn: Psn) {
        (self.remote_id, self.remote, self.send_psn) = (remote_id, offer, psn);
        self.local.responder_resources = offer.initiator_depth;
        self.local.initiator_depth = offer.responder_resources;
    }

    /// The QP's timeout: a round trip plus the peer's delay, to the nearest power of two.
    pub fn ack_timeout(&self) -> TimeCode {
        let (round_trip, delay) = (self.path.lifetime.0 + 1, self.peer_ack_delay.0);
        let carry = u8::from(round_trip.abs_diff(delay) <= 1);
        TimeCode(round_trip.max(delay) + carry).min(TimeCode::MAX)
    }
}
