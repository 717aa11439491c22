//! Executing sends and writes.
//!
//! Each function returns how many PSNs the packet took, or `None` if it found no receive.

use super::{Outcome, Refusal, Scope};
use crate::memory::{resolve_local, resolve_remote, total_length};
use crate::{
    Access, Arrival, Completion, CompletionKind, Cq, Denial, Device, Origin, Pd, QpEvent,
    QueuePair, Receive, Slot, Spans, Status,
};
use wire::grh;
use wire::packet::{Extra, Operation, RemoteAddress, Syndrome};

/// A send or write in progress.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub operation: Operation,
    received: u32,
    /// A write's target and whole length.
    remote: RemoteAddress,
    length: u32,
}

/// A receive that has left its queue.
#[derive(Debug)]
pub(super) struct Claim {
    receive: Receive,
    pd: Pd,
    cq: Cq,
    slot: Slot,
}

impl Claim {
    /// Finds a range, given as offset and length, of the receive's buffers.
    #[inline(always)]
    fn resolve(&self, range: (u32, u32), device: &mut impl Device, spans: &mut Spans) -> Outcome {
        let (needed, room) =
            (u64::from(range.0) + u64::from(range.1), total_length(&self.receive.sges));
        if needed > room {
            let cause =
                format!("the message needs at least {needed} bytes, but the receive has {room}");
            return Err(Refusal::new(
                Syndrome::InvalidRequest,
                Some(Status::LocalLength),
                QpEvent::Fatal,
                cause,
            ));
        }
        resolve_local(device, &self.receive.sges, range, self.pd, Access::LOCAL_WRITE, spans)
            .map_err(|denial| {
                let status = Some(Status::LocalProtection);
                Refusal::new(Syndrome::OperationalError, status, QpEvent::Fatal, denial.to_string())
            })
    }

    #[inline(always)]
    fn completion(&self, status: Status, qp: &QueuePair) -> Completion {
        Completion::new(self.receive.id, status, CompletionKind::Receive, qp.number, self.slot)
    }
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn take_send(
        &mut self,
        arrival: &Arrival<'_>,
        scope: Scope,
        device: &mut impl Device,
    ) -> Outcome<Option<u32>> {
        let mut message = self.current_message(arrival);
        let Some(claim) = self.claim_receive(scope, device) else { return Ok(None) };
        let size = arrival.payload.len() as u32;
        let mut spans = Spans::new();
        claim.resolve((message.received, size), device, &mut spans)?;
        if let Extra::Invalidate(key) = arrival.header.extra {
            device.invalidate(key, scope.pd, self.number).map_err(|cause| {
                Refusal::new(
                    Syndrome::AccessError,
                    Some(Status::LocalAccess),
                    QpEvent::AccessError,
                    cause,
                )
            })?;
        }
        device.place(arrival.payload, &spans);
        message.received = message.received.saturating_add(size);
        self.responder.message = (!arrival.header.last).then_some(message);
        if arrival.header.last {
            self.finish_receive(CompletionKind::Receive, message.received, arrival, device);
        }
        Ok(Some(arrival.packets()))
    }

    pub(super) fn take_write(
        &mut self,
        arrival: &Arrival<'_>,
        scope: Scope,
        device: &mut impl Device,
    ) -> Outcome<Option<u32>> {
        let header = arrival.header;
        self.check_enabled(Access::REMOTE_WRITE)?;
        let mut message = self.current_message(arrival);
        let (size, left) = (arrival.payload.len() as u32, message.length - message.received);
        if size > left || header.last != (size == left) {
            let cause =
                format!("the packets of a write do not add up to its {} bytes", message.length);
            return Err(Refusal::violation(cause));
        }
        let notifies = header.extra != Extra::None;
        if notifies && self.claim_receive(scope, device).is_none() {
            return Ok(None);
        }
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
            device.place(arrival.payload, &[span]);
        }
        message.received += size;
        self.responder.message = (!header.last).then_some(message);
        if notifies {
            self.finish_receive(CompletionKind::ReceiveWrite, message.length, arrival, device);
        }
        Ok(Some(arrival.packets()))
    }

    /// A datagram's receive always sets room aside for a GRH.
    pub(super) fn take_datagram(
        &mut self,
        arrival: &Arrival<'_>,
        device: &mut impl Device,
    ) -> Outcome {
        const GRH: u32 = grh::LENGTH as u32;
        let size = arrival.payload.len() as u32;
        if size > self.attributes.path_mtu.bytes() {
            return Err(Refusal::invalid(format!("its {size} bytes exceed the port's MTU")));
        }
        let scope = self.scope(arrival.header, device)?;
        let Some(claim) = self.claim_receive(scope, device) else {
            self.lack_receive(scope, device);
            return Ok(());
        };
        let (mut front, mut body) = (Spans::new(), Spans::new());
        claim.resolve((GRH, size), device, &mut body)?;
        if let Some(grh) = arrival.grh {
            claim.resolve((0, GRH), device, &mut front)?;
            device.place(grh, &front);
        }
        device.place(arrival.payload, &body);
        self.finish_receive(CompletionKind::Receive, GRH + size, arrival, device);
        Ok(())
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
        self.responder.message.unwrap_or(fresh)
    }

    /// The current message's receive. One that a dropped message had claimed is used again.
    #[inline(always)]
    fn claim_receive(&mut self, scope: Scope, device: &mut impl Device) -> Option<&Claim> {
        if self.responder.claim.is_none() {
            let (receive, pd, slot) = match scope.shared {
                Some((srq, pd)) => (device.take_shared_receive(srq)?, pd, Slot::SharedReceive(srq)),
                None => (self.receive_queue.take()?, scope.pd, Slot::Receive),
            };
            self.responder.claim = Some(Claim { receive, pd, cq: scope.cq, slot });
        }
        self.responder.claim.as_ref()
    }

    #[inline(always)]
    fn finish_receive(
        &mut self,
        kind: CompletionKind,
        length: u32,
        arrival: &Arrival<'_>,
        device: &mut impl Device,
    ) {
        let Some(claim) = &self.responder.claim else { return };
        let header = arrival.header;
        let qp = if header.service == wire::packet::Service::Ud {
            header.source
        } else {
            self.attributes.dest_qp
        };
        let (pkey_index, has_grh) = (self.attributes.pkey_index, arrival.grh.is_some());
        let completion = Completion {
            kind,
            length,
            solicited: header.solicited,
            extra: header.extra,
            origin: Origin { qp, pkey_index, has_grh, ..arrival.origin },
            ..claim.completion(Status::Success, self)
        };
        device.complete(claim.cq, completion);
        self.responder.claim = None;
    }

    pub(super) fn fail_receive(&mut self, status: Status, device: &mut impl Device) {
        if let Some(claim) = self.responder.claim.take() {
            device.complete(claim.cq, claim.completion(status, self));
        }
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
