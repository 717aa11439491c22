//! What the local program can ask of the protocol.

use super::{ACK_DELAY, Exchange, MAX_RETRIES, Offer, Opening, Protocol, RESPONSE_TIME, State};
use crate::cm::Error;
use crate::cm::error::padded;
use crate::cm::rdma::Handle;
use wire::cm::{
    CommId, DisconnectReply, DisconnectRequest, LookupReply, LookupRequest, LookupStatus,
    ReadyToUse, Reject, RejectReason, Reply, Request, Subject, TimeCode, Transport,
};
use wire::{Guid, Psn, QKey, Qpn};

/// The widest retry count that a message holds. Larger ones are clamped, as in Linux.
const MAX_RETRY_COUNT: u8 = 7;

impl Protocol {
    pub fn connect(
        &mut self,
        opening: &Opening,
        transport: Transport,
        offer: Offer,
        private_data: [u8; 92],
    ) -> CommId {
        let id = self.open(opening);
        let exchange = self.exchange(id);
        exchange.local = Offer { retry_count: offer.retry_count.min(MAX_RETRY_COUNT), ..offer };
        let path = opening.path;
        let subnet_local = path.hop_limit <= 1;
        let (local_lid, remote_lid) = if subnet_local { path.short_lids() } else { (!0, !0) };
        let (local_gid, remote_gid) = path.visible_gids();
        let request = Request {
            local_id: id,
            service: opening.service,
            node_guid: opening.node_guid,
            qpn: offer.qpn,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            remote_response_time: RESPONSE_TIME,
            transport,
            flow_control: offer.flow_control,
            psn: exchange.receive_psn,
            local_response_time: RESPONSE_TIME,
            retry_count: exchange.local.retry_count,
            pkey: path.pkey,
            mtu_code: path.mtu.code(),
            rnr_retry_count: offer.rnr_retry_count.min(MAX_RETRY_COUNT),
            max_retries: MAX_RETRIES,
            srq: offer.srq,
            local_lid,
            remote_lid,
            local_gid,
            remote_gid,
            flow_label: path.flow_label,
            rate: 0,
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            service_level: path.service_level,
            subnet_local,
            ack_timeout: TimeCode(path.lifetime.0 + 1).min(TimeCode::MAX),
            private_data,
        };
        self.ask(id, State::RequestSent, request);
        id
    }

    pub fn look_up(&mut self, opening: &Opening, private_data: [u8; 216]) -> CommId {
        let request_id = self.open(opening);
        let (pkey, service) = (opening.path.pkey, opening.service);
        let request = LookupRequest { request_id, pkey, service, private_data };
        self.ask(request_id, State::LookupSent, request);
        request_id
    }

    fn open(&mut self, opening: &Opening) -> CommId {
        let id = self.unused_id();
        let (transaction, psn) = (self.random.u64(..), Psn::new(self.random.u32(..)));
        let exchange =
            Exchange::new(State::RequestSent, opening.path, opening.service, transaction, psn);
        self.exchanges.insert(id, exchange);
        self.adopt(id, opening.owner, opening.node_guid);
        id
    }

    pub fn adopt(&mut self, id: CommId, owner: Handle, node_guid: Guid) {
        let exchange = self.exchange(id);
        (exchange.owner, exchange.node_guid) = (Some(owner), node_guid);
    }

    /// Turns a new exchange down and keeps nothing of it.
    pub fn refuse(&mut self, id: CommId, reason: RejectReason) {
        if self.exchange(id).state == State::LookupReceived {
            self.send_lookup_reply(id, LookupStatus::NO_LISTENER, None, [0; _]);
        } else {
            self.send_reject(id, reason, [0; _]);
        }
        self.forget(id);
    }

    /// Answers a request, or a lookup with `offer.qpn` and `qkey`.
    pub fn accept(
        &mut self,
        id: CommId,
        offer: Offer,
        qkey: QKey,
        private_data: &[u8],
    ) -> Result<(), Error> {
        match self.state(id) {
            Some(State::RequestReceived) => self.send_reply(id, offer, padded(&[], private_data)?),
            Some(State::LookupReceived) => {
                let (provider, private_data) = ((offer.qpn, qkey), padded(&[], private_data)?);
                self.send_lookup_reply(id, LookupStatus::FOUND, Some(provider), private_data);
            }
            _ => return Err(Error::Invalid("no request is waiting: the peer may have given up")),
        }
        Ok(())
    }

    /// Tells the passive side that the active side's QP is ready.
    pub fn confirm(&mut self, id: CommId) -> Result<(), Error> {
        if self.state(id) != Some(State::ReplyReceived) {
            return Err(Error::Invalid("no reply is waiting: the peer may have given up"));
        }
        self.enter(id, State::Established);
        let remote_id = self.exchange(id).remote_id;
        self.send(id, ReadyToUse { local_id: id, remote_id });
        Ok(())
    }

    pub fn reject(&mut self, id: CommId, reason: RejectReason, data: &[u8]) -> Result<(), Error> {
        match self.state(id) {
            Some(
                State::RequestSent
                | State::RequestReceived
                | State::ReplySent
                | State::ReplyReceived,
            ) => self.send_reject(id, reason, padded(&[], data)?),
            Some(State::LookupReceived) => {
                self.send_lookup_reply(id, LookupStatus::REJECTED, None, padded(&[], data)?);
            }
            _ => return Err(Error::NotConnected),
        }
        Ok(())
    }

    /// Data has arrived, so the connection stands even if its confirmation was lost.
    pub fn establish(&mut self, id: CommId) -> Result<(), Error> {
        match self.state(id) {
            Some(State::ReplySent) => {
                self.enter(id, State::Established);
                Ok(())
            }
            Some(State::Established) => Err(Error::AlreadyEstablished),
            _ => Err(Error::NotConnected),
        }
    }

    /// Starts a disconnection or answers the peer's. In other states it does nothing.
    pub fn disconnect(&mut self, id: CommId) {
        match self.state(id) {
            Some(State::Established) => {
                self.release_peer_qp(id);
                self.exchange(id).transaction = self.random.u64(..);
                let exchange = self.exchange(id);
                let (remote_id, remote_qpn) = (exchange.remote_id, exchange.remote.qpn);
                let request = DisconnectRequest { local_id: id, remote_id, remote_qpn };
                self.ask(id, State::DisconnectSent, request);
            }
            Some(State::DisconnectReceived) => {
                let remote_id = self.exchange(id).remote_id;
                self.send(id, DisconnectReply { local_id: id, remote_id });
                self.enter_time_wait(id);
            }
            _ => {}
        }
    }

    /// The owner has gone. The exchange tells its peer, and ends by itself.
    pub fn abandon(&mut self, id: CommId) {
        let Some(exchange) = self.exchanges.get_mut(&id) else { return };
        exchange.owner = None;
        match exchange.state {
            State::RequestSent => self.send_reject(id, RejectReason::TIMEOUT, [0; _]),
            State::RequestReceived | State::ReplySent | State::ReplyReceived => {
                self.send_reject(id, RejectReason::CONSUMER, [0; _]);
            }
            State::Established | State::DisconnectReceived => self.disconnect(id),
            State::LookupSent => self.forget(id),
            State::LookupReceived => {
                self.send_lookup_reply(id, LookupStatus::REJECTED, None, [0; _]);
            }
            State::DisconnectSent | State::TimeWait | State::LookupAnswered => {}
        }
    }

    fn state(&self, id: CommId) -> Option<State> {
        self.get(id).map(|exchange| exchange.state)
    }

    fn send_reply(&mut self, id: CommId, offer: Offer, private_data: [u8; 196]) {
        let exchange = self.exchange(id);
        exchange.local = Offer { retry_count: exchange.local.retry_count, ..offer };
        let reply = Reply {
            local_id: id,
            remote_id: exchange.remote_id,
            qpn: offer.qpn,
            psn: exchange.receive_psn,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            ack_delay: ACK_DELAY,
            flow_control: offer.flow_control,
            rnr_retry_count: offer.rnr_retry_count.min(MAX_RETRY_COUNT),
            srq: offer.srq,
            node_guid: exchange.node_guid,
            private_data,
        };
        self.ask(id, State::ReplySent, reply);
    }

    pub(super) fn send_reject(&mut self, id: CommId, reason: RejectReason, data: [u8; 148]) {
        let exchange = self.exchange(id);
        let subject = match exchange.state {
            State::RequestReceived => Subject::Request,
            State::ReplyReceived => Subject::Reply,
            _ => Subject::Other,
        };
        // A requester that gives up may not know the peer's id, so Linux finds it by this GUID.
        let (information_length, node_guid) =
            if reason == RejectReason::TIMEOUT { (8, exchange.node_guid) } else { (0, Guid(0)) };
        let reject = Reject {
            local_id: id,
            remote_id: exchange.remote_id,
            subject,
            information_length,
            reason,
            node_guid,
            private_data: data,
        };
        // No packet has used the QP, so its program needs no word when the wait is over.
        if exchange.state != State::ReplySent {
            exchange.owner = None;
        }
        self.send(id, reject);
        self.enter_time_wait(id);
    }

    fn send_lookup_reply(
        &mut self,
        id: CommId,
        status: LookupStatus,
        provider: Option<(Qpn, QKey)>,
        private_data: [u8; 136],
    ) {
        let exchange = self.exchange(id);
        exchange.state = State::LookupAnswered;
        let (request_id, service) = (exchange.remote_id, exchange.service);
        let (qpn, qkey) = provider.unwrap_or_default();
        self.send(id, LookupReply { request_id, status, qpn, service, qkey, private_data });
        self.set_timer(id, Some(2 * RESPONSE_TIME.duration()));
    }
}
