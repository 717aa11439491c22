//! Executing sends and writes.

use super::{Outcome, Refusal, Scope, Taken};
use crate::memory::{Spans, resolve_remote};
use crate::{
    Access, Arrival, Completion, CompletionKind, Cq, Denial, Device, Origin, Pd, QpEvent,
    QueuePair, Slot, Status,
};
use wire::grh;
use wire::packet::{Extra, Operation, RemoteAddress, Service, Syndrome};

/// A send or write in progress.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub operation: Operation,
    received: u32,
    /// A write's target and whole length.
    remote: RemoteAddress,
    length: u32,
}

/// Where the receive in use has its buffers, and where it completes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pd: Pd,
    cq: Cq,
    slot: Slot,
}

#[cold]
fn too_short(needed: u64, room: u64) -> Box<Refusal> {
    let cause = format!("the message needs at least {needed} bytes, but the receive has {room}");
    Refusal::new(Syndrome::InvalidRequest, Some(Status::LocalLength), QpEvent::Fatal, cause)
}

#[cold]
fn bad_receive(denial: &Denial) -> Box<Refusal> {
    Refusal::new(
        Syndrome::OperationalError,
        Some(Status::LocalProtection),
        QpEvent::Fatal,
        denial.to_string(),
    )
}

/// The message itself has arrived, so its sender gets an ACK (IBTA volume 1, section 9.9.3, class J;
/// `RESPST_ERR_INVALIDATE_RKEY` in rxe).
#[cold]
fn bad_invalidation(cause: &str) -> Box<Refusal> {
    let cause = format!("the send was to invalidate a key, but {cause}");
    Refusal::new(Syndrome::Ack, Some(Status::WindowBind), QpEvent::Fatal, cause)
}

#[cold]
fn wrong_total(length: u32) -> Box<Refusal> {
    Refusal::violation(format!("the packets of a write do not add up to its {length} bytes"))
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn take_send(
        &mut self,
        arrival: &Arrival<'_>,
        scope: Scope,
        device: &mut impl Device,
    ) -> Outcome<Taken> {
        let mut message = self.current_message(arrival);
        let Some(claim) = self.claim_receive(scope, device) else { return Ok(Taken::NoReceive) };
        let size = arrival.payload.length();
        let mut spans = Spans::new();
        self.resolve_receive(claim, (message.received, size), device, &mut spans)?;
        if !arrival.payload.place(&spans, device) {
            return Ok(Taken::NoData);
        }
        if let Extra::Invalidate(key) = arrival.header.extra
            && let Err(cause) = device.invalidate(key, scope.pd, self.number)
        {
            // The verdict is for the message's last packet.
            self.responder.expected = self.responder.expected.plus(arrival.packets() - 1);
            return Err(bad_invalidation(&cause));
        }
        message.received = message.received.saturating_add(size);
        self.responder.message = (!arrival.header.last).then_some(message);
        if arrival.header.last {
            self.finish_receive(
                claim,
                (CompletionKind::Receive, message.received),
                arrival,
                device,
            );
        }
        Ok(Taken::Psns(arrival.packets()))
    }

    #[inline(always)]
    pub(super) fn take_write(
        &mut self,
        arrival: &Arrival<'_>,
        scope: Scope,
        device: &mut impl Device,
    ) -> Outcome<Taken> {
        let header = arrival.header;
        self.check_enabled(Access::REMOTE_WRITE)?;
        let mut message = self.current_message(arrival);
        let (size, left) = (arrival.payload.length(), message.length - message.received);
        if size > left || header.last != (size == left) {
            return Err(wrong_total(message.length));
        }
        let claim = match header.extra {
            Extra::None => None,
            _ if let Some(claim) = self.claim_receive(scope, device) => Some(claim),
            _ => return Ok(Taken::NoReceive),
        };
        // An empty write names no memory, so its key is not looked at.
        if size > 0 {
            let owner = (scope.pd, self.number);
            let key = message.remote.key;
            if header.first && !header.last {
                // No byte may change unless all may.
                let region = device.region(key).ok_or(Denial::Unknown(key));
                region
                    .and_then(|region| {
                        region.grant_remote(message.remote, left, Access::REMOTE_WRITE, owner)
                    })
                    .map_err(Refusal::access)?;
            }
            let part = RemoteAddress {
                address: message.remote.address.wrapping_add(message.received.into()),
                key,
            };
            let span = resolve_remote(device, part, size, Access::REMOTE_WRITE, owner)
                .map_err(Refusal::access)?;
            if !arrival.payload.place(&[span], device) {
                return Ok(Taken::NoData);
            }
        }
        message.received += size;
        self.responder.message = (!header.last).then_some(message);
        if let Some(claim) = claim {
            self.finish_receive(
                claim,
                (CompletionKind::ReceiveWrite, message.length),
                arrival,
                device,
            );
        }
        Ok(Taken::Psns(arrival.packets()))
    }

    /// A datagram's receive always sets room aside for a GRH.
    pub(super) fn take_datagram(
        &mut self,
        arrival: &Arrival<'_>,
        device: &mut impl Device,
    ) -> Outcome {
        const GRH: u32 = grh::LENGTH as u32;
        let size = arrival.payload.length();
        if size > self.attributes.path_mtu.bytes() {
            return Err(Refusal::invalid(format!("its {size} bytes exceed the port's MTU")));
        }
        let scope = self.scope(arrival.header, device)?;
        let Some(claim) = self.claim_receive(scope, device) else {
            self.lack_receive(scope.shared.map(|(srq, _)| srq), device);
            return Ok(());
        };
        let room = self.receive_queue.posted[0].sges.length;
        if room < (GRH + size).into() {
            return Err(self.drop_long_datagram(claim, (size, room), device));
        }
        let (mut front, mut body) = (Spans::new(), Spans::new());
        self.resolve_receive(claim, (GRH, size), device, &mut body)?;
        if let Some(grh) = arrival.grh {
            self.resolve_receive(claim, (0, GRH), device, &mut front)?;
            device.place(grh, &front);
        }
        device.place(arrival.payload.carried(), &body);
        self.finish_receive(claim, (CompletionKind::Receive, GRH + size), arrival, device);
        Ok(())
    }

    /// Anyone can send a datagram, so the QP lives. Its own receive waits for the next, but one from
    /// an SRQ cannot go back (IBTA volume 1, section 9.9.3, classes D and E; `rxe_resp_check_length`).
    #[cold]
    fn drop_long_datagram(
        &mut self,
        claim: Claim,
        (size, room): (u32, u64),
        device: &mut impl Device,
    ) -> Box<Refusal> {
        if claim.slot != Slot::Receive {
            self.fail_receive(Status::RemoteInvalidRequest, device);
        }
        self.responder.claim = None;
        let grh = grh::LENGTH;
        Refusal::invalid(format!(
            "its {size} bytes and the {grh} for a GRH do not fit the receive's {room}"
        ))
    }

    #[inline(always)]
    fn current_message(&self, arrival: &Arrival<'_>) -> Message {
        let header = arrival.header;
        let fresh = Message {
            operation: header.operation,
            received: 0,
            remote: header.remote,
            length: header.length,
        };
        if header.first { fresh } else { self.responder.message.unwrap_or(fresh) }
    }

    /// The current message's receive. One that a dropped message had claimed is used again.
    #[inline(always)]
    fn claim_receive(&mut self, scope: Scope, device: &mut impl Device) -> Option<Claim> {
        if self.responder.claim.is_some() {
            return self.responder.claim;
        }
        let (pd, slot) = match scope.shared {
            None if !self.receive_queue.posted.is_empty() => (scope.pd, Slot::Receive),
            Some((srq, pd)) if device.lend_shared_receive(srq, &mut self.receive_queue) => {
                (pd, Slot::SharedReceive(srq))
            }
            _ => return None,
        };
        Some(*self.responder.claim.insert(Claim { pd, cq: scope.cq, slot }))
    }

    /// Finds a range, given as offset and length, of the claimed receive's buffers.
    #[inline(always)]
    fn resolve_receive(
        &self,
        claim: Claim,
        range: (u32, u32),
        device: &mut impl Device,
        spans: &mut Spans,
    ) -> Outcome {
        let sges = &self.receive_queue.posted[0].sges;
        let needed = u64::from(range.0) + u64::from(range.1);
        if needed > sges.length {
            return Err(too_short(needed, sges.length));
        }
        sges.resolve(range, (claim.pd, Access::LOCAL_WRITE), device, spans)
            .map_err(|denial| bad_receive(&denial))
    }

    #[inline(always)]
    fn finish_receive(
        &mut self,
        claim: Claim,
        (kind, length): (CompletionKind, u32),
        arrival: &Arrival<'_>,
        device: &mut impl Device,
    ) {
        let header = arrival.header;
        let origin = match header.service {
            Service::Ud => Origin { qp: header.source, ..arrival.origin },
            _ => Origin {
                qp: self.attributes.dest_qp,
                lid: self.facts.peer_lid,
                service_level: self.attributes.address.service_level,
                ..Origin::default()
            },
        };
        let (pkey_index, has_grh) = (self.attributes.pkey_index, arrival.grh.is_some());
        let completion = Completion {
            kind,
            length,
            solicited: header.solicited,
            extra: header.extra,
            origin: Origin { pkey_index, has_grh, ..origin },
            ..self.end_claim(claim, Status::Success)
        };
        device.complete(claim.cq, completion);
    }

    pub(super) fn fail_receive(&mut self, status: Status, device: &mut impl Device) {
        if let Some(claim) = self.responder.claim {
            device.complete(claim.cq, self.end_claim(claim, status));
        }
    }

    #[inline(always)]
    fn end_claim(&mut self, claim: Claim, status: Status) -> Completion {
        let id = self.receive_queue.posted[0].id;
        self.receive_queue.posted.pop();
        self.responder.claim = None;
        Completion::new(id, status, CompletionKind::Receive, self.number, claim.slot)
    }

    /// Whether a half-received message holds one of this queue's receives.
    pub fn is_filling(&self, srq: crate::Srq) -> bool {
        self.responder.claim.as_ref().is_some_and(|claim| claim.slot == Slot::SharedReceive(srq))
    }

    /// Flushes the receive that a half-received message holds.
    pub(crate) fn abandon_receive(&mut self, device: &mut impl Device) {
        self.responder.message = None;
        self.fail_receive(Status::Flushed, device);
    }
}
