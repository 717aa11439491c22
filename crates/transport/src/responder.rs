//! The responder: decides whether a request is the one that is due, and what a refusal brings.
//!
//! [`messages`] executes sends and writes; [`fetches`] executes what needs a response of its own.

mod fetches;
mod messages;

use crate::replies::Replies;
use crate::{
    Access, Arrival, Cq, Denial, Device, Pd, QpEvent, QpKind, QpState, QueuePair, Receives, Srq,
    Status, Xrcd,
};
use messages::{Claim, Message};
use std::collections::VecDeque;
use wire::packet::{Header, Operation, RnrDelay, Service, Syndrome};
use wire::{Counter, Mtu, Psn};

#[derive(Debug, Default)]
pub(crate) struct Responder {
    pub expected: Psn,
    /// How many messages have been finished.
    pub messages: u32,
    pub replies: Replies,
    /// The send or write whose first packet has come, but not its last.
    message: Option<Message>,
    /// The current message fills the oldest receive in the queue pair's own queue. One from a shared
    /// queue is moved there first.
    claim: Option<Claim>,
    /// A NAK has gone out, so later packets are dropped in silence until the expected one comes.
    silenced: bool,
    /// The latest atomics' results, for duplicates.
    results: VecDeque<(Psn, u64)>,
    /// The queue that had no receive for the expected packet.
    pub starved: Option<Option<Srq>>,
    established: bool,
}

/// Where a request is executed.
#[derive(Clone, Copy, Debug)]
struct Scope {
    /// The domain of the regions that the request names.
    pd: Pd,
    /// The shared queue that its receive comes from, and the domain of that queue's buffers.
    shared: Option<(Srq, Pd)>,
    cq: Cq,
}

/// What has become of a request that broke no rule.
enum Taken {
    /// It was executed, and took this many.
    Psns(u32),
    NoReceive,
    /// It was lent, and could not be fetched.
    NoData,
}

/// Why a request is not executed.
#[derive(Debug)]
pub(crate) struct Refusal {
    syndrome: Syndrome,
    /// The status of the receive that the request has claimed, if the error is told there.
    status: Option<Status>,
    event: QpEvent,
    cause: String,
}

type Outcome<T = ()> = Result<T, Box<Refusal>>;

impl Refusal {
    #[cold]
    fn new(syndrome: Syndrome, status: Option<Status>, event: QpEvent, cause: String) -> Box<Self> {
        Box::new(Self { syndrome, status, event, cause })
    }

    fn invalid(cause: String) -> Box<Self> {
        Self::new(
            Syndrome::InvalidRequest,
            Some(Status::RemoteInvalidRequest),
            QpEvent::RequestError,
            cause,
        )
    }

    /// A well-formed request that breaks the rules for touching memory.
    fn violation(cause: String) -> Box<Self> {
        Self::new(Syndrome::InvalidRequest, None, QpEvent::AccessError, cause)
    }

    #[cold]
    pub(crate) fn access(denial: Denial) -> Box<Self> {
        Self::new(
            Syndrome::AccessError,
            Some(Status::LocalAccess),
            QpEvent::AccessError,
            denial.to_string(),
        )
    }
}

impl Arrival<'_> {
    /// Whether its packets are as long as a receiver with this path MTU demands.
    #[inline(always)]
    pub(crate) fn suits(&self, mtu: Mtu) -> bool {
        let length = self.payload.length();
        match self.mtu {
            Some(theirs) if length > theirs.bytes() => theirs == mtu,
            _ if self.header.last => length <= mtu.bytes(),
            _ => length == mtu.bytes(),
        }
    }

    /// How many PSNs its payload takes.
    #[inline(always)]
    fn packets(&self) -> u32 {
        match self.mtu {
            Some(mtu) => mtu.packets(self.payload.length()),
            None => 1,
        }
    }
}

impl QueuePair {
    #[inline(always)]
    pub(crate) fn take_request(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) {
        let header = arrival.header;
        let outcome = match self.config.kind {
            QpKind::XrcSend => return device.count(Counter::WrongService),
            QpKind::Ud if header.qkey != self.attributes.qkey => {
                return device.count(Counter::WrongQKey);
            }
            QpKind::Ud => arrival.aside(|arrival| self.take_datagram(arrival, device)),
            _ if header.psn == self.responder.expected => self.execute(arrival, device),
            _ => arrival.aside(|arrival| self.take_unexpected(arrival, device)),
        };
        if let Err(refusal) = outcome {
            self.refuse(self.responder.expected, &refusal, device);
        }
    }

    #[inline(always)]
    fn execute(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) -> Outcome {
        let header = arrival.header;
        if !self.responder.established {
            self.responder.established = true;
            if self.state() == QpState::Rtr {
                device.raise(self.number, QpEvent::Established);
            }
        }
        let due = self.responder.message.as_ref().map(|message| message.operation);
        if due != (!header.first).then_some(header.operation)
            || !arrival.suits(self.attributes.path_mtu)
        {
            arrival.aside(|arrival| self.check_form(arrival, due))?;
        }
        let scope = self.scope(header, device)?;
        let taken = match header.operation {
            Operation::Send => self.take_send(arrival, scope, device)?,
            Operation::Write => self.take_write(arrival, scope, device)?,
            _ => Taken::Psns(arrival.aside(|arrival| self.take_fetch(arrival, scope.pd, device))?),
        };
        match taken {
            Taken::Psns(packets) => self.accept(header, packets),
            Taken::NoReceive => self.lack_receive(scope.shared.map(|(srq, _)| srq), device),
            Taken::NoData => self.ask_again(Syndrome::SequenceError),
        }
        Ok(())
    }

    /// Refuses a packet that is out of place in its message, or of the wrong length.
    #[cold]
    fn check_form(&mut self, arrival: &Arrival<'_>, due: Option<Operation>) -> Outcome {
        let (header, mtu) = (arrival.header, self.attributes.path_mtu);
        if !arrival.suits(mtu) {
            let length = arrival.payload.length().min(arrival.mtu.map_or(u32::MAX, Mtu::bytes));
            let cause = format!(
                "the peer sent a packet of {length} bytes, but this QP's path MTU is {}; both ends must set the same",
                mtu.bytes()
            );
            return Err(Refusal::invalid(cause));
        }
        // An unreliable peer may have lost the end of the last message.
        if header.first && header.service == Service::Uc {
            self.responder.message = None;
            return Ok(());
        }
        let due = due.map_or("a new message".to_owned(), |due| format!("the rest of a {due:?}"));
        Err(Refusal::invalid(format!(
            "the peer sent opcode {:#04x} when {due} was due",
            header.opcode()
        )))
    }

    #[inline(always)]
    fn accept(&mut self, header: &Header, packets: u32) {
        let responder = &mut self.responder;
        responder.expected = responder.expected.plus(packets);
        responder.silenced = false;
        responder.messages = responder.messages.wrapping_add(header.last.into());
        if !matches!(header.operation, Operation::Send | Operation::Write) {
            // Its own response acknowledges all before it.
            responder.replies.verdict = None;
        } else if header.service.is_reliable()
            && (header.ack_request || header.last || responder.replies.verdict.is_some())
        {
            responder.replies.verdict = Some((responder.expected.previous(), Syndrome::Ack));
        }
    }

    #[cold]
    fn take_unexpected(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) -> Outcome {
        let header = arrival.header;
        let behind = self.responder.expected.since(header.psn);
        if header.service == Service::Uc {
            // The message in progress is lost, and the next one sets the PSN anew.
            device.count(Counter::OutOfSequence);
            self.responder.message = None;
            if header.first {
                self.responder.expected = header.psn;
                return self.execute(arrival, device);
            }
        } else if header.psn.since(self.responder.expected) > 0 {
            device.count(Counter::OutOfSequence);
            if !self.responder.silenced {
                self.ask_again(Syndrome::SequenceError);
            }
        } else if let Some(mtu) = arrival.mtu
            && (behind as u32) < arrival.packets()
        {
            // Only the start of this long packet has been seen before.
            let header = &Header { first: false, psn: self.responder.expected, ..*header };
            let payload = arrival.payload.without_first(behind as u32 * mtu.bytes());
            return self.execute(&Arrival { header, payload, ..*arrival }, device);
        } else {
            device.count(Counter::Duplicate);
            if matches!(header.operation, Operation::Send | Operation::Write) {
                let latest = self.responder.expected.previous();
                self.responder.replies.verdict.get_or_insert((latest, Syndrome::Ack));
            } else {
                self.repeat_fetch(header, device);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn scope(&self, header: &Header, device: &impl Device) -> Outcome<Scope> {
        let (pd, cq) = (self.config.pd, self.config.recv_cq);
        match self.config.receives {
            Receives::Own | Receives::None => Ok(Scope { pd, shared: None, cq }),
            Receives::Shared(srq, buffers) => Ok(Scope { pd, shared: Some((srq, buffers)), cq }),
            Receives::Domain(domain) => xrc_scope(domain, header.shared_queue, device),
        }
    }

    #[inline(always)]
    fn check_enabled(&self, needed: Access) -> Outcome {
        if self.attributes.granted().contains(needed) {
            return Ok(());
        }
        Err(self.not_enabled(needed))
    }

    #[cold]
    fn not_enabled(&self, needed: Access) -> Box<Refusal> {
        Refusal::invalid(match self.attributes.access.contains(needed) {
            true => format!("the peer needs {needed}, which max_dest_rd_atomic 0 turns off"),
            false => format!("the peer needs {needed}, which qp_access_flags lacks"),
        })
    }

    /// Has the peer go back to the expected packet.
    #[cold]
    fn ask_again(&mut self, syndrome: Syndrome) {
        self.responder.replies.verdict = Some((self.responder.expected, syndrome));
        self.responder.silenced = true;
    }

    #[cold]
    fn lack_receive(&mut self, shared: Option<Srq>, device: &mut impl Device) {
        device.count(Counter::OutOfBuffer);
        if self.config.kind.service().is_reliable() {
            self.ask_again(Syndrome::NotReady(RnrDelay(self.attributes.min_rnr_timer)));
            self.responder.starved = Some(shared);
        } else {
            self.responder.message = None;
        }
    }

    /// Whether any request has come from the peer.
    #[inline]
    pub fn is_established(&self) -> bool {
        self.responder.established
    }

    /// If a request has found no receive since the last call: the shared queue that was empty, or
    /// `None` for the queue pair's own.
    #[inline]
    pub fn take_starvation(&mut self) -> Option<Option<Srq>> {
        self.responder.starved.take()
    }

    #[cold]
    pub(crate) fn refuse(&mut self, psn: Psn, refusal: &Refusal, device: &mut impl Device) {
        device.count(Counter::InvalidRequest);
        self.responder.message = None;
        let reliable = self.config.kind.service().is_reliable();
        let faulty_receive = matches!(
            refusal.status,
            Some(Status::LocalLength | Status::LocalProtection | Status::WindowBind)
        );
        if !reliable && !faulty_receive {
            // Such a message is only dropped. The rest of it finds the PSN out of step.
            return self.note_failure(None, format!("dropped a message: {}", refusal.cause));
        }
        if reliable {
            self.responder.replies.verdict = Some((psn, refusal.syndrome));
        }
        let status = refusal.status.filter(|_| self.responder.claim.is_some());
        if let Some(status) = status {
            self.fail_receive(status, device);
        }
        if status.is_none() || refusal.syndrome == Syndrome::AccessError {
            device.raise(self.number, refusal.event);
        }
        self.note_failure(status, refusal.cause.clone());
        self.enter_error(device);
    }
}

#[inline]
fn xrc_scope(domain: Xrcd, number: u32, device: &impl Device) -> Outcome<Scope> {
    match device.find_shared_queue(domain, number) {
        Some(found) => {
            Ok(Scope { pd: found.pd, shared: Some((found.srq, found.pd)), cq: found.cq })
        }
        None => Err(no_such_queue(number)),
    }
}

#[cold]
fn no_such_queue(number: u32) -> Box<Refusal> {
    Refusal::invalid(format!("the peer named SRQ {number:#x}, which is not in the QP's XRC domain"))
}
