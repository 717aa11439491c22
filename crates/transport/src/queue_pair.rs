//! A queue pair's life: its states, and what each does to the queued work.

use crate::error::require;
use crate::requester::Requester;
use crate::responder::Responder;
use crate::{
    Admission, Arrival, AttributeMask, Attributes, Bulkiest, Capacities, Carrier, Completion,
    CompletionKind, Cq, Device, Error, Failure, Feedback, Pd, QpEvent, QpKind, QpState,
    ReceiveQueue, Sge, Slot, SourceTag, Srq, Status, Xrcd, transitions,
};
use wire::packet::{Header, Operation};
use wire::{Lid, Mtu, PKey, Psn, Qpn};

/// Where a queue pair's receives come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    Own,
    /// A shared queue, and the domain of its buffers.
    Shared(Srq, Pd),
    /// Whichever shared queue of the domain each request names.
    Domain(Xrcd),
    /// An XRC sender receives nothing.
    None,
}

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpConfig {
    pub kind: QpKind,
    pub pd: Pd,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub receives: Receives,
    pub capacities: Capacities,
    pub bulkiest: Bulkiest,
    pub signal_all: bool,
}

impl QpConfig {
    /// It has no queues, and takes its protection domain from each request's SRQ.
    pub fn xrc_receiver(domain: Xrcd) -> Self {
        Self {
            kind: QpKind::XrcReceive,
            pd: Pd::default(),
            send_cq: Cq::default(),
            recv_cq: Cq::default(),
            receives: Receives::Domain(domain),
            capacities: Capacities::default(),
            bulkiest: Bulkiest::default(),
            signal_all: false,
        }
    }
}

/// What a queue pair's port, and the way from there to its peer, settle for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortFacts {
    pub pkey: PKey,
    /// The longest datagram.
    pub mtu: Mtu,
    pub source: SourceTag,
    pub peer_lid: Lid,
}

#[derive(Debug)]
pub struct QueuePair {
    pub(crate) number: Qpn,
    pub(crate) config: QpConfig,
    pub(crate) attributes: Attributes,
    pub(crate) facts: PortFacts,
    pub(crate) receive_queue: ReceiveQueue,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    pub(crate) failure: Option<Box<Failure>>,
}

impl QueuePair {
    pub fn new(number: Qpn, mut config: QpConfig) -> Result<Self, Box<Error>> {
        let capacities = &mut config.capacities;
        if config.receives != Receives::Own {
            (capacities.max_recv_wr, capacities.max_recv_sge) = (0, 0);
        }
        if config.kind == QpKind::XrcReceive {
            *capacities = Capacities::default();
        }
        *capacities = capacities.granted(config.kind, config.bulkiest)?;
        Ok(Self::in_reset(number, config))
    }

    fn in_reset(number: Qpn, config: QpConfig) -> Self {
        let Capacities { max_recv_wr, max_recv_sge, .. } = config.capacities;
        Self {
            number,
            config,
            attributes: Attributes::default(),
            facts: PortFacts::default(),
            receive_queue: ReceiveQueue::new(max_recv_wr, max_recv_sge),
            requester: Requester::default(),
            responder: Responder::default(),
            failure: None,
        }
    }

    #[inline(always)]
    pub fn number(&self) -> Qpn {
        self.number
    }

    #[inline(always)]
    pub fn config(&self) -> &QpConfig {
        &self.config
    }

    #[inline(always)]
    pub fn state(&self) -> QpState {
        self.attributes.state
    }

    /// The attributes as they were set.
    #[inline(always)]
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    #[inline(always)]
    pub fn pkey(&self) -> PKey {
        self.facts.pkey
    }

    #[inline(always)]
    pub fn admission(&self) -> Admission {
        let PortFacts { pkey, source, .. } = self.facts;
        Admission { state: self.state(), kind: self.config.kind, pkey, source }
    }

    #[inline(always)]
    pub fn receive_queue(&self) -> &ReceiveQueue {
        &self.receive_queue
    }

    /// The attributes as `ibv_query_qp` reports them.
    pub fn query(&self) -> Attributes {
        Attributes {
            cur_state: self.state(),
            rq_psn: self.responder.expected,
            sq_psn: self.requester.frontier,
            max_rd_atomic: self.attributes.initiator_depth(),
            max_dest_rd_atomic: self.attributes.responder_depth(),
            ..self.attributes
        }
    }

    /// Checks a modification and returns its result, for the caller to check against the port.
    pub fn plan(&self, new: &Attributes, mask: AttributeMask) -> Result<Attributes, Box<Error>> {
        let from = self.state();
        let to = if mask.contains(AttributeMask::STATE) { new.state } else { from };
        let mask = transitions::check(self.config.kind, from, to, mask)?;
        let assumed = new.cur_state;
        require!(
            !mask.contains(AttributeMask::CUR_STATE) || assumed == from,
            Invalid,
            "cur_qp_state is {assumed}, but the QP is in {from}"
        );
        require!(
            !self.attributes.sq_draining || matches!(to, QpState::Reset | QpState::Error),
            Invalid,
            "the send queue is still draining"
        );
        let notify = mask.contains(AttributeMask::EN_SQD_ASYNC_NOTIFY) && new.en_sqd_async_notify;
        Ok(Attributes {
            state: to,
            en_sqd_async_notify: notify,
            ..self.attributes.merged(new, mask)?
        })
    }

    /// Carries out a [`plan`](Self::plan).
    pub fn modify(&mut self, planned: &Attributes, device: &mut impl Device) {
        let from = self.state();
        match planned.state {
            QpState::Reset => {
                self.abandon_receive(device);
                *self = Self::in_reset(self.number, self.config);
                return;
            }
            QpState::Error => {
                self.responder.replies.forget_reads();
                return self.enter_error(device);
            }
            QpState::Rtr => self.responder.expected = planned.rq_psn,
            QpState::Rts if from == QpState::Rtr => self.requester.start_at(planned.sq_psn),
            _ => {}
        }
        self.attributes = *planned;
        self.attributes.sq_draining = (from, planned.state) == (QpState::Rts, QpState::Sqd);
        self.notice_drained(device);
    }

    pub fn follow_port(&mut self, facts: PortFacts) {
        self.facts = facts;
        if self.config.kind == QpKind::Ud {
            self.attributes.path_mtu = facts.mtu;
        }
    }

    #[inline(always)]
    pub fn post_receive(
        &mut self,
        id: u64,
        sges: &[Sge],
        device: &mut impl Device,
    ) -> Result<(), Box<Error>> {
        require!(
            self.config.receives == Receives::Own,
            Invalid,
            "the QP has no receive queue of its own"
        );
        require!(
            self.state() != QpState::Reset,
            Invalid,
            "the QP is in RESET; receives need INIT or later"
        );
        self.receive_queue.post(id, sges)?;
        if self.state() == QpState::Error {
            self.flush_receives(device);
        }
        Ok(())
    }

    /// The program has polled a completion of this queue pair.
    #[inline(always)]
    pub fn release(&mut self, slot: Slot) {
        match slot {
            Slot::Sends(count) => self.requester.occupied -= count,
            Slot::Receive => self.receive_queue.release(),
            Slot::SharedReceive(_) => {}
        }
    }

    /// Takes a packet that is addressed to this queue pair.
    #[inline(always)]
    pub fn receive(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) {
        let header = arrival.header;
        if let Err(rejection) = self.admission().check(header.service, header.pkey, arrival.source)
        {
            device.count(rejection.counter());
        } else if header.operation.is_response() {
            self.take_response(arrival, device);
        } else {
            self.take_request(arrival, device);
        }
    }

    /// Sends what is due, and returns false if the carrier could not take it all.
    #[inline(always)]
    pub fn transmit(&mut self, device: &mut impl Device, carrier: &mut impl Carrier) -> bool {
        let replied = self.responder.replies.is_empty() || self.send_replies(device, carrier);
        let requested = !self.requester.has_unsent() || self.send_requests(device, carrier);
        replied && requested
    }

    /// Whether [`transmit`](Self::transmit) may have anything to do.
    #[inline(always)]
    pub fn wants_to_transmit(&self) -> bool {
        !self.responder.replies.is_empty() || self.requester.has_unsent()
    }

    /// Whether to transmit before this packet, so that earlier reads see memory as it was.
    #[inline(always)]
    pub fn should_reply_before(&self, header: &Header) -> bool {
        self.responder.replies.has_reads() && header.operation != Operation::Read
    }

    /// Whether a response or an acknowledgement has yet to leave.
    #[inline(always)]
    pub fn owes_replies(&self) -> bool {
        !self.responder.replies.is_empty()
    }

    /// One of the writes to storage that [`Device::persist`] asked for has finished.
    pub fn note_persisted(&mut self) {
        let unpersisted = &mut self.responder.replies.unpersisted;
        *unpersisted = unpersisted.saturating_sub(1);
    }

    /// The PSN of the peer's next request.
    #[inline(always)]
    pub fn expected_psn(&self) -> Psn {
        self.responder.expected
    }

    /// The peer has executed the requests before `psn` by itself.
    #[inline(always)]
    pub fn skip_to(&mut self, psn: Psn) {
        self.responder.expected = psn;
    }

    /// The PSN of the oldest request packet that has not been acknowledged.
    pub fn unacknowledged_psn(&self) -> Psn {
        self.requester.unacknowledged
    }

    /// How many request PSNs are on their way.
    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        self.requester.in_flight()
    }

    /// How many send requests are posted and not yet complete.
    #[inline(always)]
    pub fn outstanding_sends(&self) -> usize {
        self.requester.queue.len()
    }

    /// What the network has done with this queue pair's packets since the last call.
    pub fn take_feedback(&mut self) -> Feedback {
        std::mem::take(&mut self.requester.feedback)
    }

    /// Whether there is a failure or a starvation to take.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.failure.is_some() || self.responder.starved.is_some()
    }

    /// What has gone wrong since the last call. The state may have changed with it.
    #[inline(always)]
    pub fn take_failure(&mut self) -> Option<Box<Failure>> {
        self.failure.take()
    }

    /// Breaks the queue pair from outside. Its oldest send request, if any, gets `status`.
    pub fn fail(&mut self, status: Option<Status>, cause: String, device: &mut impl Device) {
        if matches!(self.state(), QpState::Reset | QpState::Error) {
            return;
        }
        match status {
            Some(status) if !self.requester.queue.is_empty() => {
                self.fail_oldest(status, cause, device)
            }
            _ => {
                self.note_failure(None, cause);
                device.raise(self.number, QpEvent::Fatal);
            }
        }
        self.enter_error(device);
    }

    #[cold]
    pub(crate) fn note_failure(&mut self, status: Option<Status>, cause: String) {
        self.failure = Some(Box::new(Failure { status, request: None, cause }));
    }

    #[cold]
    pub(crate) fn enter_error(&mut self, device: &mut impl Device) {
        if self.state() == QpState::Error {
            return;
        }
        self.attributes.state = QpState::Error;
        self.attributes.sq_draining = false;
        self.flush_sends(device);
        self.abandon_receive(device);
        self.flush_receives(device);
        if matches!(self.config.receives, Receives::Shared(..)) {
            device.raise(self.number, QpEvent::LastWqeReached);
        }
    }

    #[cold]
    fn flush_receives(&mut self, device: &mut impl Device) {
        while let Some(receive) = self.receive_queue.posted.front() {
            let kind = CompletionKind::Receive;
            let completion =
                Completion::new(receive.id, Status::Flushed, kind, self.number, Slot::Receive);
            device.complete(self.config.recv_cq, completion);
            self.receive_queue.posted.pop();
        }
    }

    #[inline(always)]
    pub(crate) fn notice_drained(&mut self, device: &mut impl Device) {
        if self.attributes.sq_draining && self.requester.started == 0 && self.requester.copied == 0
        {
            self.attributes.sq_draining = false;
            if self.attributes.en_sqd_async_notify {
                device.raise(self.number, QpEvent::Drained);
            }
        }
    }

    /// The headers that all of this queue pair's packets share.
    #[inline(always)]
    pub(crate) fn header(&self, operation: Operation, psn: Psn) -> Header {
        Header {
            service: self.config.kind.service(),
            operation,
            first: true,
            last: true,
            pkey: self.facts.pkey,
            destination: self.attributes.dest_qp,
            psn,
            ..Header::default()
        }
    }
}
