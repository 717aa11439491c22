//! What the responder owes its peer, and the sending of it.

use crate::memory::resolve_remote;
use crate::responder::Refusal;
use crate::{Access, Carrier, Device, Packet, Pd, QpKind, QueuePair, Span};
use std::collections::VecDeque;
use wire::packet::{Header, Operation, RemoteAddress, Service, Syndrome};
use wire::{Counter, Psn};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Answer {
    /// Memory is read only as the response leaves. An empty read also answers a flush or an
    /// atomic write.
    Read {
        remote: RemoteAddress,
        length: u32,
        pd: Pd,
    },
    Atomic(u64),
}

/// A response that holds one of the read slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reply {
    pub psn: Psn,
    pub answer: Answer,
    /// It answers a duplicate, which may be so old that the peer no longer waits for it.
    pub repeated: bool,
    /// How many of its packets have left.
    pub sent: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Replies {
    pub queue: VecDeque<Reply>,
    /// The ACK or NAK that follows them. Each ACK replaces the one before.
    pub verdict: Option<(Psn, Syndrome)>,
    /// Nothing leaves until this many flushes have reached storage.
    pub unpersisted: u32,
}

impl Replies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.verdict.is_none()
    }

    #[inline]
    pub fn has_reads(&self) -> bool {
        matches!(self.queue.back(), Some(Reply { answer: Answer::Read { length: 1.., .. }, .. }))
    }

    /// How many read slots are taken.
    pub fn slots_in_use(&self) -> usize {
        self.queue.len() - self.queue.iter().take_while(|reply| reply.repeated).count()
    }

    /// Drops what could only be answered from the program's memory, and all that would follow.
    pub fn forget_reads(&mut self) {
        if self.queue.iter().any(|reply| matches!(reply.answer, Answer::Read { .. })) {
            *self = Self::default();
        }
    }
}

impl QueuePair {
    #[inline(always)]
    pub(crate) fn send_replies(
        &mut self,
        device: &mut impl Device,
        carrier: &mut impl Carrier,
    ) -> bool {
        while !self.responder.replies.queue.is_empty() {
            if self.responder.replies.unpersisted > 0 {
                return true;
            }
            if !self.send_part(device, carrier) {
                return false;
            }
        }
        if let Some((psn, syndrome)) = self.responder.replies.verdict {
            let is_usual = syndrome == Syndrome::Ack && self.config.kind == QpKind::Rc;
            let is_sent = if is_usual {
                self.send_verdict(psn, (Syndrome::Ack, Service::Rc), carrier)
            } else {
                self.send_verdict(psn, (syndrome, self.config.kind.service()), carrier)
            };
            if !is_sent {
                return false;
            }
            self.responder.replies.verdict = None;
        }
        true
    }

    #[inline(always)]
    fn send_verdict(
        &self,
        psn: Psn,
        (syndrome, service): (Syndrome, Service),
        carrier: &mut impl Carrier,
    ) -> bool {
        let header =
            Header { syndrome, service, ..self.response_header(Operation::Acknowledge, psn) };
        carrier.send(&self.response(&header, &[]))
    }

    /// Sends the next packet of the oldest reply, unless the carrier has no room.
    #[inline(never)]
    fn send_part(&mut self, device: &mut impl Device, carrier: &mut impl Carrier) -> bool {
        let reply = self.responder.replies.queue[0];
        let (mut remote, length, pd) = match reply.answer {
            Answer::Read { remote, length, pd } => (remote, length, pd),
            Answer::Atomic(operand) => {
                let header = Header {
                    operand,
                    ..self.response_header(Operation::AtomicResponse, reply.psn)
                };
                let sent = carrier.send(&self.response(&header, &[]));
                self.responder.replies.queue.pop_front_if(|_| sent);
                return sent;
            }
        };
        let mtu = self.attributes.path_mtu;
        let end = mtu.packets(length).min(reply.sent + carrier.burst(mtu));
        let offset = reply.sent * mtu.bytes();
        let size = length.min(end * mtu.bytes()) - offset;
        let psn = reply.psn.plus(reply.sent);
        remote.address = remote.address.wrapping_add(offset.into());
        let span = (size > 0)
            .then(|| resolve_remote(device, remote, size, Access::REMOTE_READ, (pd, self.number)));
        let span = match span.transpose() {
            Ok(span) => span,
            Err(_) if reply.repeated => {
                device.count(Counter::InvalidRequest);
                self.responder.replies.queue.pop_front();
                return true;
            }
            Err(denial) => {
                self.responder.replies.queue.clear();
                self.refuse(psn, &Refusal::access(denial), device);
                return true;
            }
        };
        let (first, last) = (reply.sent == 0, offset + size == length);
        let header = Header { first, last, ..self.response_header(Operation::ReadResponse, psn) };
        if !carrier.send(&self.response(&header, span.as_slice())) {
            return false;
        }
        if let Some(span) = span {
            device.note_traffic(remote.key, span);
        }
        self.responder.replies.queue[0].sent = end;
        self.responder.replies.queue.pop_front_if(|_| last);
        true
    }

    #[inline(always)]
    fn response_header(&self, operation: Operation, psn: Psn) -> Header {
        Header { message_count: self.responder.messages, ..self.header(operation, psn) }
    }

    #[inline(always)]
    fn response<'a>(&self, header: &'a Header, payload: &'a [Span]) -> Packet<'a> {
        let length = payload.first().map_or(0, |span| span.length);
        let mtu = self.attributes.path_mtu;
        Packet { header, mtu, payload, length, datagram: None, lent_under: None }
    }
}
