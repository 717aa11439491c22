//! What the protocol does with each message from a peer.

use super::{Exchange, Indication, Offer, Protocol, Report, SERVICE_TIME, State};
use crate::cm::{Datagram, Path};
use wire::cm::{
    CommId, DisconnectReply, DisconnectRequest, LookupRequest, Message, ParseError, Receipt,
    Reject, RejectReason, Reply, Request, ServiceId, Subject, TimeCode,
};
use wire::{Guid, Mtu, Psn};

/// How a message came, and so how an answer goes back.
#[derive(Clone, Copy)]
struct Origin {
    way_back: Path,
    transaction: u64,
}

type Outcome = Option<(CommId, Indication)>;

impl Protocol {
    pub fn receive(&mut self, datagram: &Datagram) -> Result<Option<Report>, ParseError> {
        let (transaction, message) = Message::parse(&datagram.mad)?;
        let origin = Origin { way_back: datagram.path.reversed(), transaction };
        let Some((id, indication)) = self.dispatch(origin, message) else { return Ok(None) };
        let exchange = self.exchange(id);
        let (owner, state) = (exchange.owner, exchange.state);
        if matches!(state, State::RequestSent | State::LookupSent) {
            // It was refused, or it was a lookup: either way nothing is left to wait for.
            self.forget(id);
        }
        Ok(Some(Report { id, owner, indication }))
    }

    fn dispatch(&mut self, origin: Origin, message: Message) -> Outcome {
        match message {
            Message::Request(request) => self.on_request(origin, request),
            Message::Receipt(receipt) => self.on_receipt(origin, &receipt),
            Message::Reject(reject) => self.on_reject(origin, reject),
            Message::Reply(reply) => self.on_reply(origin, reply),
            Message::ReadyToUse(ready) => {
                let id = ready.remote_id;
                self.addressed(origin, id, ready.local_id)?;
                self.establish(id).ok().map(|()| (id, Indication::Established))
            }
            Message::DisconnectRequest(request) => self.on_disconnect(origin, &request),
            Message::DisconnectReply(reply) => {
                let id = reply.remote_id;
                self.addressed(origin, id, reply.local_id)
                    .filter(|&state| state == State::DisconnectSent)?;
                self.enter_time_wait(id);
                Some((id, Indication::Disconnected))
            }
            Message::LookupRequest(request) => self.on_lookup(origin, request),
            Message::LookupReply(reply) => {
                let id = reply.request_id;
                let state = self.addressed(origin, id, CommId::default())?;
                (state == State::LookupSent).then_some((id, Indication::LookupReplied(reply)))
            }
        }
    }

    /// The state of exchange `id`, if the message comes from that exchange's peer.
    fn addressed(&self, origin: Origin, id: CommId, sender: CommId) -> Option<State> {
        let exchange = self.get(id)?;
        let from_peer = exchange.path.dgid == origin.way_back.dgid
            && (exchange.state == State::RequestSent || exchange.remote_id == sender);
        from_peer.then_some(exchange.state)
    }

    /// Starts a passive exchange, unless the message is a duplicate, which it answers.
    fn admit(
        &mut self,
        origin: Origin,
        sender: CommId,
        state: State,
        service: ServiceId,
    ) -> Option<CommId> {
        let key = (origin.way_back.dgid, sender);
        if let Some(&id) = self.by_peer_id.get(&key) {
            match self.exchange(id).state {
                State::RequestReceived => self.send_receipt(id, Subject::Request),
                State::ReplySent | State::TimeWait | State::LookupAnswered => self.repeat(id),
                _ => {}
            }
            return None;
        }
        let (id, psn) = (self.unused_id(), Psn::new(self.random.u32(..)));
        let mut exchange = Exchange::new(state, origin.way_back, service, origin.transaction, psn);
        exchange.remote_id = sender;
        self.exchanges.insert(id, exchange);
        self.by_peer_id.insert(key, id);
        Some(id)
    }

    fn on_request(&mut self, origin: Origin, request: Request) -> Outcome {
        let id = self.admit(origin, request.local_id, State::RequestReceived, request.service)?;
        let Some(mtu) = Mtu::from_code(request.mtu_code.into()) else {
            self.refuse(id, RejectReason::INVALID_MTU);
            return None;
        };
        let exchange = self.exchange(id);
        // The addresses stay those that the request came from, whatever it claims.
        exchange.path = Path {
            pkey: request.pkey,
            service_level: request.service_level,
            flow_label: request.flow_label,
            traffic_class: request.traffic_class,
            mtu,
            lifetime: TimeCode(request.ack_timeout.0.saturating_sub(1)),
            ..exchange.path
        };
        exchange.hear(request.local_id, Offer::from(&request), request.psn);
        exchange.local.retry_count = request.retry_count;
        exchange.response_time = request.local_response_time;
        exchange.max_retries = request.max_retries;
        if !self.claim_peer_qp(id) {
            self.refuse(id, RejectReason::STALE);
            return None;
        }
        Some((id, Indication::Requested(request)))
    }

    fn on_lookup(&mut self, origin: Origin, request: LookupRequest) -> Outcome {
        let id = self.admit(origin, request.request_id, State::LookupReceived, request.service)?;
        self.exchange(id).path.pkey = request.pkey;
        Some((id, Indication::LookupRequested(request)))
    }

    fn on_reply(&mut self, origin: Origin, reply: Reply) -> Outcome {
        let id = reply.remote_id;
        match self.addressed(origin, id, reply.local_id) {
            Some(State::RequestSent) => {}
            Some(State::ReplyReceived) => {
                self.send_receipt(id, Subject::Reply);
                return None;
            }
            Some(State::Established) => {
                self.repeat(id);
                return None;
            }
            // Its confirmation was lost, and the disconnection now on its way will end it.
            Some(State::DisconnectSent | State::DisconnectReceived) => return None,
            _ => {
                let reject = rejection_of(&reply, RejectReason::INVALID_COMM_ID);
                self.send_once(origin.way_back, origin.transaction, reject);
                return None;
            }
        }
        self.enter(id, State::ReplyReceived);
        let exchange = self.exchange(id);
        exchange.hear(reply.local_id, Offer::from(&reply), reply.psn);
        exchange.peer_ack_delay = reply.ack_delay;
        if !self.claim_peer_qp(id) {
            let reject = rejection_of(&reply, RejectReason::STALE);
            self.send(id, reject.clone());
            self.enter_time_wait(id);
            return Some((id, Indication::Rejected(reject)));
        }
        Some((id, Indication::Replied(reply)))
    }

    /// Fails if the peer's QP belongs to another connection. The peer has evidently forgotten
    /// that one, so it is ended (section 12.9.8.3.1).
    fn claim_peer_qp(&mut self, id: CommId) -> bool {
        let exchange = self.exchange(id);
        let key = (exchange.path.dgid, exchange.remote.qpn);
        let holder = *self.by_peer_qp.entry(key).or_insert(id);
        if holder != id {
            self.disconnect(holder);
        }
        holder == id
    }

    fn send_receipt(&mut self, id: CommId, subject: Subject) {
        let &mut Exchange { path, transaction, remote_id, .. } = self.exchange(id);
        let receipt = Receipt { local_id: id, remote_id, subject, service_time: SERVICE_TIME };
        self.send_once(path, transaction, receipt);
    }

    fn on_receipt(&mut self, origin: Origin, receipt: &Receipt) -> Outcome {
        let id = receipt.remote_id;
        let state = self.addressed(origin, id, receipt.local_id)?;
        if let (State::RequestSent, Subject::Request) | (State::ReplySent, Subject::Reply) =
            (state, receipt.subject)
        {
            let exchange = self.exchange(id);
            let patience = receipt.service_time.duration() + exchange.ack_timeout().duration();
            exchange.patience = patience;
            self.set_timer(id, Some(patience));
        }
        None
    }

    fn on_reject(&mut self, origin: Origin, reject: Reject) -> Outcome {
        let id = match reject.remote_id {
            CommId(0) => *self.by_peer_id.get(&(origin.way_back.dgid, reject.local_id))?,
            id => id,
        };
        match self.addressed(origin, id, reject.local_id)? {
            State::RequestSent => {}
            State::RequestReceived
            | State::ReplySent
            | State::ReplyReceived
            | State::Established
            | State::DisconnectSent => self.enter_time_wait(id),
            _ => return None,
        }
        Some((id, Indication::Rejected(reject)))
    }

    fn on_disconnect(&mut self, origin: Origin, request: &DisconnectRequest) -> Outcome {
        let id = request.remote_id;
        let state = match self.addressed(origin, id, request.local_id) {
            Some(state @ (State::ReplySent | State::Established | State::DisconnectSent)) => state,
            None | Some(State::TimeWait) => {
                let reply = DisconnectReply { local_id: id, remote_id: request.local_id };
                self.send_once(origin.way_back, origin.transaction, reply);
                return None;
            }
            Some(_) => return None,
        };
        if self.exchange(id).local.qpn != request.remote_qpn {
            return None;
        }
        self.exchange(id).transaction = origin.transaction;
        self.release_peer_qp(id);
        self.enter(id, State::DisconnectReceived);
        // The reply says that the QP has stopped, so it waits for the program to disconnect.
        if state == State::DisconnectSent {
            self.disconnect(id);
        }
        Some((id, Indication::Disconnected))
    }
}

fn rejection_of(reply: &Reply, reason: RejectReason) -> Reject {
    Reject {
        local_id: reply.remote_id,
        remote_id: reply.local_id,
        subject: Subject::Reply,
        information_length: 0,
        reason,
        node_guid: Guid(0),
        private_data: [0; _],
    }
}
