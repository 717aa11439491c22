//! The requester: turns queued send requests into packets.

use crate::memory::Spans;
use crate::posting::Entry;
use crate::timer::Timer;
use crate::{
    Access, Action, AtomicOperation, Carrier, Device, Feedback, Packet, QpKind, QpState, QueuePair,
    SendFlags, Shortcut, Slots, Status, Target, limits,
};
use std::fmt::Display;
use wire::packet::{Extra, Header, Operation, Service};
use wire::{Counter, Psn, QpBlock, Qpn};

/// With no more than this in flight before a message starts, PSNs stay comparable.
const MOST_IN_FLIGHT: u32 = 1 << 22;

#[derive(Debug, Default)]
pub(crate) struct Requester {
    pub queue: Slots<Entry>,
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
    /// How much of the oldest request a shortcut has copied. It has no PSN until all is.
    pub copied: u32,
    pub timer: Timer,
    pub gap_is_excused: bool,
    pub feedback: Feedback,
}

impl Requester {
    pub fn start_at(&mut self, psn: Psn) {
        (self.unacknowledged, self.next, self.frontier) = (psn, psn, psn);
    }

    #[inline(always)]
    pub fn has_unsent(&self) -> bool {
        self.cursor < self.queue.len()
    }

    #[inline(always)]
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
}

impl QueuePair {
    #[inline(always)]
    pub(crate) fn send_requests(
        &mut self,
        device: &mut impl Device,
        carrier: &mut impl Carrier,
    ) -> bool {
        while self.requester.has_unsent() && !self.requester.timer.awaits_receiver() {
            // With constant arguments, the compiler leaves out all that cannot apply.
            let step = match self.next_shape() {
                (Some(Operation::Send), Some(Service::Rc)) => {
                    self.step((Operation::Send, Some(Service::Rc)), device, carrier)
                }
                _ => self.step_otherwise(device, carrier),
            };
            match step {
                Step::Done => {}
                Step::Wait => break,
                Step::NoRoom => return false,
            }
        }
        true
    }

    /// The operation of the request at the cursor; and its service, if it is new and one packet.
    #[inline(always)]
    fn next_shape(&self) -> (Option<Operation>, Option<Service>) {
        let Requester { ref queue, cursor, started, .. } = self.requester;
        let is_single = cursor == started && queue[cursor].packets == 1;
        (queue[cursor].operation, is_single.then_some(self.config.kind.service()))
    }

    #[inline(never)]
    fn step_otherwise(&mut self, device: &mut impl Device, carrier: &mut impl Carrier) -> Step {
        match self.next_shape() {
            (Some(Operation::Write), Some(Service::Rc)) => {
                self.step((Operation::Write, Some(Service::Rc)), device, carrier)
            }
            (Some(Operation::Send), Some(Service::Ud)) => {
                self.step((Operation::Send, Some(Service::Ud)), device, carrier)
            }
            (Some(Operation::Send), _) => self.step((Operation::Send, None), device, carrier),
            (Some(operation), _) => self.step((operation, None), device, carrier),
            (None, _) => self.execute_locally(device),
        }
    }

    /// Sends the next packet of the request at the cursor. `single` may give what
    /// [`next_shape`](Self::next_shape) knows.
    #[inline(always)]
    fn step(
        &mut self,
        (operation, single): (Operation, Option<Service>),
        device: &mut impl Device,
        carrier: &mut impl Carrier,
    ) -> Step {
        let service = single.unwrap_or(self.config.kind.service());
        let mtu = self.attributes.path_mtu;
        let Requester { cursor, started, next, reads, .. } = self.requester;
        let entry = &self.requester.queue[cursor];
        let is_new = single.is_some() || cursor == started;
        let packets = if single.is_some() { 1 } else { entry.packets };
        if is_new {
            let fenced = reads > 0 && entry.request.flags.contains(SendFlags::FENCE);
            if fenced
                || self.state() != QpState::Rts && (cursor > 0 || self.requester.copied == 0)
                || self.requester.in_flight() >= MOST_IN_FLIGHT
            {
                return Step::Wait;
            }
            if service == Service::Xrc && cursor > 0 && self.changes_process(entry) {
                return Step::Wait;
            }
            if single.is_none() && entry.length > self.longest_message() {
                return self.fail_too_long(device);
            }
            if operation.fetches() && entry.is_inline && entry.length > 0 {
                let cause = "IBV_SEND_INLINE is only for sends and writes";
                return self.fail_in_turn(Status::LocalQpOperation, &cause, device);
            }
        }
        let awaits_response = operation.awaits_response();
        if awaits_response && reads >= self.attributes.initiator_depth() {
            return Step::Wait;
        }
        if is_new && cursor == 0 && operation != Operation::Send {
            if let Some(step) = self.try_shortcut(device, carrier) {
                return step;
            }
        } else if is_new
            && let (Operation::Read, Action::Read(remote)) = (operation, entry.request.action)
            && carrier.is_shortcut_worth_a_wait(
                remote,
                entry.length,
                self.attributes.initiator_depth().into(),
            )
        {
            return Step::Wait;
        }
        let reliable = service.is_reliable();
        let window = if reliable { carrier.window() } else { u32::MAX };
        if window == 0 {
            return Step::NoRoom;
        }
        let entry = &mut self.requester.queue[cursor];
        if is_new {
            (entry.first_psn, entry.read_burst) = (next, carrier.read_burst(mtu));
        }
        let entry = &self.requester.queue[cursor];
        let index = if is_new { 0 } else { next.since(entry.first_psn) as u32 };
        let offset = index * mtu.bytes();
        let (mut end, mut lent_under) = (packets, None);
        if operation == Operation::Read {
            end = entry.end_of_part(index);
        } else if index + 1 < end {
            let loan =
                |key| Some((carrier.loan_burst(key, entry.length - offset, mtu)?, Some(key)));
            let loan = entry.only_key().filter(|_| reliable).and_then(loan);
            let burst;
            (burst, lent_under) = loan.unwrap_or_else(|| (carrier.burst(mtu), None));
            end = end.min(index + burst.min(window));
        }
        let length = if single.is_some() {
            entry.length
        } else {
            entry.length.min(end * mtu.bytes()) - offset
        };
        let mut payload = Spans::new();
        let (fetches, rights) = (operation.fetches(), (self.config.pd, Access::empty()));
        if !fetches
            && let Err(denial) = entry.resolve((offset, length), rights, device, &mut payload)
        {
            return self.fail_in_turn(Status::LocalProtection, &denial, device);
        }
        let ends = end == packets;
        let header = self.request_header(entry, (operation, service), (offset, length), ends);
        let datagram = match &entry.request.target {
            Target::Datagram(datagram) if service == Service::Ud => Some(datagram),
            _ => None,
        };
        let length = if fetches { 0 } else { length };
        let (header, payload) = (&header, &payload[..]);
        if !carrier.send(&Packet { header, mtu, payload, length, datagram, lent_under }) {
            return Step::NoRoom;
        }
        entry.note_sent(payload, device);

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
            self.finish_unreliable(device);
        }
        Step::Done
    }

    /// Whether a request is for another process than those in flight. The copies of a shared XRC
    /// receiver would not take the requests in order, so it waits for them.
    fn changes_process(&self, entry: &Entry) -> bool {
        let block = |entry: &Entry| entry.request.target.shared_queue().map(QpBlock::of);
        self.attributes.dest_qp.is_shared() && block(entry) != block(&self.requester.queue[0])
    }

    /// The SRQ that an XRC sender's oldest packets are for.
    pub fn addressed_queue(&self) -> Option<Qpn> {
        let mut entries = (0..self.requester.queue.len()).map(|index| &self.requester.queue[index]);
        entries.find(|entry| entry.operation.is_some())?.request.target.shared_queue()
    }

    #[inline(never)]
    fn finish_unreliable(&mut self, device: &mut impl Device) {
        self.acknowledge_before(self.requester.next, device);
    }

    #[inline(always)]
    fn longest_message(&self) -> u32 {
        match self.config.kind {
            QpKind::Ud => self.attributes.path_mtu.bytes(),
            _ => limits::MESSAGE_BYTES,
        }
    }

    #[cold]
    fn fail_too_long(&mut self, device: &mut impl Device) -> Step {
        let (kind, limit) = (self.config.kind, self.longest_message());
        let cause = format!("a message on a {kind} QP may have at most {limit} bytes");
        self.fail_in_turn(Status::LocalLength, &cause, device)
    }

    /// Completions keep their order, so a faulty request fails only once it is the oldest.
    #[cold]
    fn fail_in_turn(
        &mut self,
        status: Status,
        cause: &dyn Display,
        device: &mut impl Device,
    ) -> Step {
        if self.requester.cursor == 0 {
            self.fail_request(status, cause.to_string(), device);
        }
        Step::Wait
    }

    #[inline(always)]
    fn request_header(
        &self,
        entry: &Entry,
        (operation, service): (Operation, Service),
        range: (u32, u32),
        ends: bool,
    ) -> Header {
        let mut header = Header { service, ..self.header(operation, self.requester.next) };
        header.ack_request = service.is_reliable();
        header.length = entry.length;
        let action = &entry.request.action;
        if operation != Operation::Send
            && let Some((remote, _)) = action.remote()
        {
            header.remote = remote;
        }
        match (operation, *action) {
            (Operation::Send, Action::Send(extra))
            | (Operation::Write, Action::Write(_, extra)) => {
                (header.first, header.last) = (range.0 == 0, ends);
                if ends && (operation == Operation::Send || extra != Extra::None) {
                    header.extra = extra;
                    header.solicited = entry.request.flags.contains(SendFlags::SOLICITED);
                }
            }
            (Operation::Read, _) => {
                header.remote.address = header.remote.address.wrapping_add(range.0.into());
                header.length = range.1;
            }
            (Operation::CompareSwap, Action::CompareSwap { compare, swap, .. }) => {
                (header.compare, header.operand) = (compare, swap)
            }
            (Operation::FetchAdd, Action::FetchAdd { add, .. }) => header.operand = add,
            (Operation::Flush, Action::Flush { length, scope, .. }) => {
                (header.length, header.flush) = (length, scope)
            }
            _ => {}
        }
        match entry.request.target {
            Target::SharedQueue(number) if service == Service::Xrc => {
                header.shared_queue = number & 0xff_ffff
            }
            Target::Datagram(datagram) if service == Service::Ud => {
                (header.destination, header.source) = (datagram.qp, self.number);
                header.qkey = if datagram.qkey.is_controlled() {
                    self.attributes.qkey
                } else {
                    datagram.qkey
                };
            }
            _ => {}
        }
        header
    }

    /// Binds or invalidates a window, once all earlier requests are complete.
    #[cold]
    fn execute_locally(&mut self, device: &mut impl Device) -> Step {
        if self.requester.cursor > 0 || self.state() != QpState::Rts {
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
            Err(cause) => self.fail_in_turn(Status::WindowBind, &cause, device),
        }
    }

    /// Offers the oldest request to the carrier. If it declines, packets carry the request from its
    /// start, and find out why.
    fn try_shortcut(
        &mut self,
        device: &mut impl Device,
        carrier: &mut impl Carrier,
    ) -> Option<Step> {
        let entry = &self.requester.queue[0];
        let atomic = match entry.request.action {
            Action::Write(_, Extra::None) | Action::Read(_) => None,
            Action::CompareSwap { compare, swap, .. } => {
                Some(AtomicOperation::CompareSwap { compare, swap })
            }
            Action::FetchAdd { add, .. } => Some(AtomicOperation::FetchAdd(add)),
            _ => return None,
        };
        let (Some((remote, needed)), Target::Peer) =
            (entry.request.action.remote(), entry.request.target)
        else {
            return None;
        };
        let mut local = Spans::new();
        let psns = (self.requester.next, self.requester.next.plus(entry.packets));
        let (length, unpolled) =
            (entry.length, self.requester.occupied.max(device.unpolled(self.config.send_cq)));
        let writes = needed != Access::REMOTE_WRITE;
        let rights = (self.config.pd, if writes { Access::LOCAL_WRITE } else { Access::empty() });
        entry.resolve((0, length), rights, device, &mut local).ok()?;
        let copied = carrier.take_shortcut(&Shortcut {
            qp: self,
            remote,
            length,
            needed,
            atomic,
            local: &local,
            copied: self.requester.copied,
            psns,
            unpolled,
        })?;
        if copied < length {
            self.requester.copied = copied;
            return Some(Step::NoRoom);
        }
        if !writes {
            entry.note_sent(&local, device);
        }
        self.requester.start_at(psns.1);
        self.finish_oldest(Status::Success, device);
        self.notice_drained(device);
        Some(Step::Done)
    }
}
