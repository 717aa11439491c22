//! The requester: queues send requests and turns them into packets.

use crate::error::require;
use crate::memory::{copy_sges, resolve_local, total_length};
use crate::timer::Timer;
use crate::{
    Access, Action, AtomicOperation, Carrier, Denial, Device, Error, Feedback, Packet, Pd, QpKind,
    QpState, QueuePair, SendFlags, SendRequest, Sge, Shortcut, Span, Spans, Status, Target, limits,
};
use smallvec::SmallVec;
use std::collections::VecDeque;
use wire::packet::{Extra, Header, Operation};
use wire::{Counter, Psn};

/// With no more than this in flight before a message starts, PSNs stay comparable.
const MOST_IN_FLIGHT: u32 = 1 << 22;
/// Inline data up to this long needs no allocation.
const SHORT: usize = 32;

#[derive(Debug)]
enum Data {
    Registered(SmallVec<[Sge; 2]>),
    Short([u8; SHORT]),
    Long(Box<[u8]>),
}

/// A posted request that has not completed.
#[derive(Debug)]
pub(crate) struct Entry {
    pub request: SendRequest,
    data: Data,
    pub length: u32,
    pub packets: u32,
    /// Set when the request starts, as is the next.
    pub first_psn: Psn,
    /// A read is asked for in parts of this many packets. Retries keep to the same parts.
    pub read_burst: u32,
}

impl Entry {
    #[inline]
    pub fn end_psn(&self) -> Psn {
        self.first_psn.plus(self.packets)
    }

    /// The packet at which the part of a read that holds packet `index` ends.
    pub fn end_of_part(&self, index: u32) -> u32 {
        (index - index % self.read_burst).saturating_add(self.read_burst).min(self.packets)
    }

    /// Finds a range, given as offset and length, of the request's local bytes.
    #[inline(always)]
    pub fn resolve(
        &self,
        range: (u32, u32),
        pd: Pd,
        device: &mut impl Device,
        spans: &mut Spans,
    ) -> Result<(), Denial> {
        let bytes: &[u8] = match &self.data {
            Data::Registered(sges) => {
                let needed = if self.request.action.fetches() {
                    Access::LOCAL_WRITE
                } else {
                    Access::empty()
                };
                return resolve_local(device, sges, range, pd, needed, spans);
            }
            Data::Short(bytes) => bytes,
            Data::Long(bytes) => bytes,
        };
        let address = bytes[range.0 as usize..].as_ptr().expose_provenance() as u64;
        spans.push(Span { address, length: range.1 });
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Requester {
    pub queue: VecDeque<Entry>,
    /// Requests that no polled completion has released, the queued ones among them.
    pub occupied: u32,
    /// Requests that finished since the last completion, without one of their own.
    pub unreported: u32,
    /// How many requests at the front of the queue have their PSNs.
    pub started: usize,
    /// The request that `next` belongs to.
    pub cursor: usize,
    pub unacknowledged: Psn,
    pub next: Psn,
    /// The first PSN that has never been sent.
    pub frontier: Psn,
    /// Requests in flight that hold one of the responder's read slots.
    pub reads: u8,
    pub timer: Timer,
    pub feedback: Feedback,
}

impl Requester {
    pub fn start_at(&mut self, psn: Psn) {
        (self.unacknowledged, self.next, self.frontier) = (psn, psn, psn);
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.cursor < self.queue.len()
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.next.get().wrapping_sub(self.unacknowledged.get()) & 0xff_ffff
    }

    /// Goes back to the oldest packet that has not been acknowledged.
    pub fn rewind(&mut self) {
        (self.next, self.cursor, self.reads) = (self.unacknowledged, 0, 0);
    }
}

enum Step {
    Done,
    /// The request must wait for earlier ones.
    Wait,
    NoRoom,
    Fail(Status, String),
}

impl QueuePair {
    #[inline(always)]
    pub fn post_send(
        &mut self,
        request: SendRequest,
        sges: &[Sge],
        device: &mut impl Device,
    ) -> Result<(), Box<Error>> {
        let length = self.check_send(&request, sges, 0)?;
        let data = if !is_inline(&request) {
            Data::Registered(copy_sges(sges))
        } else if length as usize <= SHORT {
            let mut bytes = [0; SHORT];
            gather(sges, &mut bytes, device);
            Data::Short(bytes)
        } else {
            let mut bytes = vec![0; length as usize].into_boxed_slice();
            gather(sges, &mut bytes, device);
            Data::Long(bytes)
        };
        let (length, packets) = match request.action {
            Action::Send(_) | Action::Write(..) | Action::Read(_) => {
                (length, self.attributes.path_mtu.packets(length))
            }
            Action::Bind(_) | Action::Invalidate(_) => (0, 0),
            Action::Flush { .. } => (0, 1),
            _ => (8, 1),
        };
        let entry =
            Entry { request, data, length, packets, first_psn: Psn::default(), read_burst: 1 };
        self.requester.queue.push_back(entry);
        self.requester.occupied += 1;
        if matches!(self.state(), QpState::Error | QpState::Sqe) {
            self.flush_sends(device);
        }
        Ok(())
    }

    /// Checks a request as `post_send` would after `earlier` others, and returns its length, capped
    /// just past the limit.
    #[inline(always)]
    pub fn check_send(
        &self,
        request: &SendRequest,
        sges: &[Sge],
        earlier: u32,
    ) -> Result<u32, Box<Error>> {
        let (kind, state, capacities) = (self.config.kind, self.state(), &self.config.capacities);
        require!(
            !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr),
            Invalid,
            "the QP is in {state}; sending needs RTS"
        );
        require!(
            self.requester.occupied + earlier < capacities.max_send_wr,
            Full,
            "the send queue is full: max_send_wr is {}, and only polling a signalled request's completion frees entries",
            capacities.max_send_wr
        );
        require!(
            request.action.is_offered_by(kind.service()),
            Invalid,
            "a {kind} QP cannot do {} of this kind",
            request.action.completion_kind()
        );
        let addressed = match request.target {
            Target::Peer => {
                matches!(kind, QpKind::Rc | QpKind::Uc) || request.action.operation().is_none()
            }
            Target::SharedQueue(_) => kind == QpKind::XrcSend,
            Target::Datagram(_) => kind == QpKind::Ud,
        };
        require!(addressed, Invalid, "the request's destination does not suit a {kind} QP");
        let length = total_length(sges);
        if is_inline(request) {
            let limit = capacities.max_inline_data;
            require!(
                length <= limit.into() || matches!(request.action, Action::AtomicWrite(_)),
                Full,
                "{length} bytes are too many to send inline: max_inline_data is {limit}"
            );
        } else {
            let (count, limit) = (sges.len(), capacities.max_send_sge);
            require!(
                count <= limit as usize,
                Invalid,
                "the request has {count} SGEs; max_send_sge is {limit}"
            );
        }
        let fits = match request.action {
            Action::CompareSwap { .. } | Action::FetchAdd { .. } => length >= 8,
            Action::AtomicWrite(_) => length == 8,
            _ => true,
        };
        require!(fits, Invalid, "an atomic operation needs 8 local bytes, not {length}");
        Ok(length.min(u64::from(limits::MESSAGE_BYTES) + 1) as u32)
    }

    #[inline(always)]
    pub(crate) fn send_requests(
        &mut self,
        device: &mut impl Device,
        carrier: &mut impl Carrier,
    ) -> bool {
        while self.requester.has_unsent() && !self.requester.timer.awaits_receiver() {
            match self.step(device, carrier) {
                Step::Done => {}
                Step::NoRoom => return false,
                // Completions keep their order, so a faulty request fails once it is the oldest.
                Step::Fail(status, cause) if self.requester.cursor == 0 => {
                    self.fail_request(status, cause, device);
                }
                Step::Wait | Step::Fail(..) => break,
            }
        }
        true
    }

    /// Sends the next packet of the request at the cursor.
    #[inline(always)]
    fn step(&mut self, device: &mut impl Device, carrier: &mut impl Carrier) -> Step {
        let mtu = self.attributes.path_mtu;
        let Requester { cursor, started, next, reads, .. } = self.requester;
        let entry = &self.requester.queue[cursor];
        let is_new = cursor == started;
        if is_new && let Some(step) = self.hold_back(entry) {
            return step;
        }
        let Some(operation) = entry.request.action.operation() else {
            return self.execute_locally(device);
        };
        let awaits_response = entry.request.action.awaits_response();
        if awaits_response && reads >= self.attributes.initiator_depth() {
            return Step::Wait;
        }
        if is_new
            && cursor == 0
            && operation != Operation::Send
            && self.try_shortcut(device, carrier)
        {
            return Step::Done;
        }
        let reliable = self.config.kind.service().is_reliable();
        let window = if reliable { carrier.window() } else { u32::MAX };
        if window == 0 {
            return Step::NoRoom;
        }
        if is_new {
            let entry = &mut self.requester.queue[cursor];
            (entry.first_psn, entry.read_burst) = (next, carrier.read_burst(mtu));
        }

        let entry = &self.requester.queue[cursor];
        let index = next.since(entry.first_psn) as u32;
        let end = match operation {
            Operation::Read => entry.end_of_part(index),
            _ => entry.packets.min(index + carrier.burst(mtu).min(window)),
        };
        let offset = index * mtu.bytes();
        let length = entry.length.min(end * mtu.bytes()) - offset;
        let mut payload = Spans::new();
        let fetches = entry.request.action.fetches();
        if !fetches
            && let Err(denial) =
                entry.resolve((offset, length), self.config.pd, device, &mut payload)
        {
            return Step::Fail(Status::LocalProtection, denial.to_string());
        }
        let ends = end == entry.packets;
        let header = self.request_header(entry, operation, (offset, length), ends);
        let datagram = match &entry.request.target {
            Target::Datagram(datagram) => Some(datagram),
            _ => None,
        };
        let length = if fetches { 0 } else { length };
        if !carrier.send(&Packet { header: &header, mtu, payload: &payload, length, datagram }) {
            return Step::NoRoom;
        }

        let requester = &mut self.requester;
        requester.started += usize::from(is_new);
        requester.cursor += usize::from(ends);
        requester.reads += u8::from(awaits_response);
        requester.next = next.plus(end - index);
        if next != requester.frontier {
            device.count(Counter::Retransmission);
        }
        if requester.next.since(requester.frontier) > 0 {
            requester.frontier = requester.next;
        }
        if reliable {
            carrier.launched(end - index);
        } else {
            self.acknowledge_before(self.requester.next, device);
        }
        Step::Done
    }

    /// Says why a request cannot start, if it cannot.
    #[inline(always)]
    fn hold_back(&self, entry: &Entry) -> Option<Step> {
        let fenced = entry.request.flags.contains(SendFlags::FENCE) && self.requester.reads > 0;
        if fenced || self.state() != QpState::Rts || self.requester.in_flight() >= MOST_IN_FLIGHT {
            return Some(Step::Wait);
        }
        let (limit, name) = match self.config.kind {
            QpKind::Ud => {
                (self.attributes.path_mtu.bytes(), "a datagram may be at most the port's MTU")
            }
            _ => (limits::MESSAGE_BYTES, "a message may be at most max_msg_sz"),
        };
        (entry.length > limit)
            .then(|| Step::Fail(Status::LocalLength, format!("{name}, {limit} bytes")))
    }

    #[inline(always)]
    fn request_header(
        &self,
        entry: &Entry,
        operation: Operation,
        range: (u32, u32),
        ends: bool,
    ) -> Header {
        let mut header = self.header(operation, self.requester.next);
        header.ack_request = header.service.is_reliable();
        header.length = entry.length;
        if let Some((remote, _)) = entry.request.action.remote() {
            header.remote = remote;
        }
        match entry.request.action {
            Action::Send(extra) | Action::Write(_, extra) => {
                (header.first, header.last) = (range.0 == 0, ends);
                if ends && (operation == Operation::Send || extra != Extra::None) {
                    header.extra = extra;
                    header.solicited = entry.request.flags.contains(SendFlags::SOLICITED);
                }
            }
            Action::Read(remote) => {
                header.remote.address = remote.address.wrapping_add(range.0.into());
                header.length = range.1;
            }
            Action::CompareSwap { compare, swap, .. } => {
                (header.compare, header.operand) = (compare, swap)
            }
            Action::FetchAdd { add, .. } => header.operand = add,
            Action::Flush { length, scope, .. } => (header.length, header.flush) = (length, scope),
            Action::AtomicWrite(_) | Action::Bind(_) | Action::Invalidate(_) => {}
        }
        match entry.request.target {
            Target::Peer => {}
            Target::SharedQueue(number) => header.shared_queue = number & 0xff_ffff,
            Target::Datagram(datagram) => {
                (header.destination, header.source) = (datagram.qp, self.number);
                header.qkey = if datagram.qkey.is_controlled() {
                    self.attributes.qkey
                } else {
                    datagram.qkey
                };
            }
        }
        header
    }

    /// Binds or invalidates a window, once all earlier requests are complete.
    #[cold]
    fn execute_locally(&mut self, device: &mut impl Device) -> Step {
        if self.requester.cursor > 0 {
            return Step::Wait;
        }
        let result = match &self.requester.queue[0].request.action {
            Action::Bind(bind) => device.bind(bind, self.config.pd, self.number),
            Action::Invalidate(key) => device.invalidate(*key, self.config.pd, self.number),
            _ => unreachable!("every other request sends packets"),
        };
        match result {
            Ok(()) => {
                self.finish_oldest(Status::Success, device);
                Step::Done
            }
            Err(cause) => Step::Fail(Status::WindowBind, cause),
        }
    }

    /// Offers the oldest request to the carrier. If it declines, packets will find out why.
    fn try_shortcut(&mut self, device: &mut impl Device, carrier: &mut impl Carrier) -> bool {
        let entry = &self.requester.queue[0];
        let atomic = match entry.request.action {
            Action::Write(_, Extra::None) | Action::Read(_) => None,
            Action::CompareSwap { compare, swap, .. } => {
                Some(AtomicOperation::CompareSwap { compare, swap })
            }
            Action::FetchAdd { add, .. } => Some(AtomicOperation::FetchAdd(add)),
            _ => return false,
        };
        let (Some((remote, needed)), Target::Peer) =
            (entry.request.action.remote(), entry.request.target)
        else {
            return false;
        };
        let mut local = Spans::new();
        let psns = (self.requester.next, self.requester.next.plus(entry.packets));
        let (length, backlog) = (entry.length, self.requester.queue.len() - 1);
        let taken = entry.resolve((0, length), self.config.pd, device, &mut local).is_ok()
            && carrier.take_shortcut(&Shortcut {
                remote,
                length,
                needed,
                atomic,
                local: &local,
                psns,
                backlog,
            });
        if taken {
            self.requester.start_at(psns.1);
            self.finish_oldest(Status::Success, device);
        }
        taken
    }
}

/// Hardware ignores the flag on requests that fetch, and always copies an atomic write's bytes.
#[inline]
fn is_inline(request: &SendRequest) -> bool {
    match request.action {
        Action::Send(_) | Action::Write(..) => request.flags.contains(SendFlags::INLINE),
        _ => matches!(request.action, Action::AtomicWrite(_)),
    }
}

#[inline(always)]
fn gather(sges: &[Sge], mut bytes: &mut [u8], device: &mut impl Device) {
    for sge in sges {
        let (part, rest) = bytes.split_at_mut(sge.length as usize);
        device.fetch(Span { address: sge.address, length: sge.length }, part);
        bytes = rest;
    }
}
