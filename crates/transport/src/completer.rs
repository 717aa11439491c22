//! The completer: turns the peer's responses into completions and retries.

use crate::memory::Spans;
use crate::{
    Access, Action, Arrival, Completion, Device, FailedRequest, Failure, QpState, QueuePair,
    SendFlags, Slot, Status,
};
use wire::packet::{Operation, Syndrome};
use wire::{Counter, Psn};

impl QueuePair {
    #[inline(always)]
    pub(crate) fn take_response(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) {
        let header = arrival.header;
        let requester = &self.requester;
        if header.psn.since(requester.unacknowledged) < 0
            || header.psn.since(requester.frontier) >= 0
        {
            return device.count(Counter::StrayResponse);
        }
        if header.operation != Operation::Acknowledge {
            return arrival.aside(|arrival| self.take_result(arrival, device));
        }
        // An ACK covers its own PSN; a NAK covers those before it.
        let covered = header.psn.plus(u32::from(header.syndrome == Syndrome::Ack));
        let in_order = self.acknowledge_before(covered, device);
        if header.syndrome != Syndrome::Ack || !in_order {
            self.take_refusal(header.syndrome, in_order, device);
        }
    }

    #[cold]
    fn take_refusal(&mut self, syndrome: Syndrome, in_order: bool, device: &mut impl Device) {
        let (status, cause) = match syndrome {
            Syndrome::NotReady(delay) if in_order => return self.await_receiver(delay, device),
            Syndrome::SequenceError if std::mem::take(&mut self.requester.gap_is_excused) => {
                return self.requester.rewind();
            }
            Syndrome::Ack | Syndrome::NotReady(_) | Syndrome::SequenceError => {
                return self.recover_from_gap(device);
            }
            Syndrome::InvalidRequest => {
                (Status::RemoteInvalidRequest, "the peer found the request invalid")
            }
            Syndrome::AccessError => (Status::RemoteAccess, "the peer refused the access"),
            Syndrome::OperationalError => {
                (Status::RemoteOperation, "the peer could not use its receive")
            }
        };
        self.fail_request(status, cause.to_owned(), device);
    }

    /// Places the data of a read's or an atomic's response.
    fn take_result(&mut self, arrival: &Arrival<'_>, device: &mut impl Device) {
        let header = arrival.header;
        if !self.acknowledge_before(header.psn, device) {
            return self.recover_from_gap(device);
        }
        let mtu = self.attributes.path_mtu;
        let entry = &self.requester.queue[0];
        let (payload, original) = (arrival.payload.carried(), header.operand.to_ne_bytes());
        let index = header.psn.since(entry.first_psn) as u32;
        let (bytes, length) = match (&entry.request.action, header.operation) {
            (Action::Read(_), Operation::ReadResponse) => (payload, entry.length),
            (Action::AtomicWrite(_) | Action::Flush { .. }, Operation::ReadResponse) => {
                (payload, 0)
            }
            (Action::CompareSwap { .. } | Action::FetchAdd { .. }, Operation::AtomicResponse) => {
                (&original[..], 8)
            }
            _ => {
                let cause = format!("the peer answered with a {:?}", header.operation);
                return self.fail_request(Status::BadResponse, cause, device);
            }
        };
        let (offset, size) = (index * mtu.bytes(), bytes.len() as u32);
        let end = index + mtu.packets(size);
        let part_end = entry.end_of_part(index);
        if !arrival.suits(mtu) || end > part_end || offset + size != length.min(end * mtu.bytes()) {
            let cause = format!(
                "the peer's response has {size} bytes, which does not suit a path MTU of {}",
                mtu.bytes()
            );
            return self.fail_request(Status::BadResponse, cause, device);
        }
        let mut spans = Spans::new();
        if let Err(denial) =
            entry.resolve((offset, size), (self.config.pd, Access::LOCAL_WRITE), device, &mut spans)
        {
            return self.fail_request(Status::LocalProtection, denial.to_string(), device);
        }
        device.place(bytes, &spans);
        let (reached, finished) = (entry.first_psn.plus(end), end == entry.packets);
        if end == part_end {
            self.requester.reads = self.requester.reads.saturating_sub(1);
        }
        if finished {
            self.finish_oldest(Status::Success, device);
        }
        self.advance_to(reached, device);
    }

    /// Completes the sends and writes before `psn`. Returns false if a response is missing.
    #[inline(always)]
    pub(crate) fn acknowledge_before(&mut self, psn: Psn, device: &mut impl Device) -> bool {
        let mut reached = self.requester.unacknowledged;
        while reached != psn {
            let oldest = &self.requester.queue[0];
            if oldest.operation.is_some_and(Operation::awaits_response) {
                break;
            }
            let end = oldest.end_psn();
            if end.since(psn) > 0 {
                reached = psn;
            } else {
                reached = end;
                self.finish_oldest(Status::Success, device);
            }
        }
        self.advance_to(reached, device);
        reached == psn
    }

    #[inline(always)]
    fn advance_to(&mut self, psn: Psn, device: &mut impl Device) {
        let requester = &mut self.requester;
        if psn == requester.unacknowledged {
            return;
        }
        requester.feedback.acknowledge(psn.since(requester.unacknowledged) as u32);
        requester.unacknowledged = psn;
        requester.timer.note_progress();
        // A late answer has overtaken a retry.
        if psn.since(requester.next) > 0 {
            requester.rewind();
        }
        self.notice_drained(device);
    }

    #[inline(always)]
    pub(crate) fn finish_oldest(&mut self, status: Status, device: &mut impl Device) {
        let requester = &mut self.requester;
        let entry = &requester.queue[0];
        requester.unreported += 1;
        let signalled = self.config.signal_all || entry.request.flags.contains(SendFlags::SIGNALED);
        if signalled || status != Status::Success {
            let slot = Slot::Sends(std::mem::take(&mut requester.unreported));
            let kind = entry.request.action.completion_kind();
            let completion = Completion::new(entry.request.id, status, kind, self.number, slot);
            let (length, extra) = (entry.length, entry.request.action.extra());
            device.complete(self.config.send_cq, Completion { length, extra, ..completion });
        }
        requester.queue.pop();
        requester.copied = 0;
        requester.started = requester.started.saturating_sub(1);
        requester.cursor = requester.cursor.saturating_sub(1);
    }

    /// Fails the oldest request, and with it the queue pair or, if unreliable, its send queue.
    #[cold]
    pub(crate) fn fail_request(&mut self, status: Status, cause: String, device: &mut impl Device) {
        self.fail_oldest(status, cause, device);
        if self.config.kind.service().is_reliable() {
            self.enter_error(device);
        } else {
            self.attributes.state = QpState::Sqe;
            self.attributes.sq_draining = false;
            self.flush_sends(device);
        }
    }

    pub(crate) fn fail_oldest(&mut self, status: Status, cause: String, device: &mut impl Device) {
        let entry = &self.requester.queue[0];
        let psns = (self.requester.unacknowledged, self.requester.frontier);
        let request =
            Some(FailedRequest { action: entry.request.action, length: entry.length, psns });
        self.failure = Some(Box::new(Failure { status: Some(status), request, cause }));
        self.finish_oldest(status, device);
    }

    #[cold]
    pub(crate) fn flush_sends(&mut self, device: &mut impl Device) {
        while !self.requester.queue.is_empty() {
            self.finish_oldest(Status::Flushed, device);
        }
        self.requester.start_at(self.requester.unacknowledged);
        self.requester.rewind();
        self.requester.timer = Default::default();
    }
}
