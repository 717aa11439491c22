//! Executing reads, atomics and flushes: the requests that hold a read slot until answered.

use super::{Outcome, Refusal};
use crate::memory::resolve_remote;
use crate::replies::{Answer, Reply};
use crate::work::flush_rights;
use crate::{Access, Arrival, AtomicOperation, Denial, Device, Pd, QueuePair, Span, limits};
use wire::packet::{Header, Operation};
use wire::{Counter, quirks};

impl QueuePair {
    /// Returns how many PSNs the request takes.
    pub(super) fn take_fetch(
        &mut self,
        arrival: &Arrival<'_>,
        pd: Pd,
        device: &mut impl Device,
    ) -> Outcome<u32> {
        let header = arrival.header;
        let needed = match header.operation {
            Operation::Read => Access::REMOTE_READ,
            Operation::AtomicWrite => Access::REMOTE_WRITE,
            Operation::Flush => flush_rights(header.flush),
            _ => Access::REMOTE_ATOMIC,
        };
        self.check_enabled(needed)?;
        let depth = self.attributes.responder_depth();
        if self.responder.replies.slots_in_use() >= depth.into() {
            return Err(Refusal::violation(format!(
                "the peer has more reads and atomics in flight than max_dest_rd_atomic, {depth}"
            )));
        }
        let answer = match header.operation {
            Operation::Read => {
                self.check_read(header, pd, device)?;
                read_answer(header, pd)
            }
            Operation::Flush => {
                self.flush_memory(header, needed, pd, device)?;
                read_answer(header, pd)
            }
            _ => self.execute_atomic(arrival, needed, pd, device)?,
        };
        self.responder.replies.queue.push_back(Reply {
            psn: header.psn,
            answer,
            repeated: false,
            sent: 0,
        });
        Ok(self.response_packets(header))
    }

    fn check_read(&self, header: &Header, pd: Pd, device: &mut impl Device) -> Outcome {
        let Header { remote, length, .. } = *header;
        if length > limits::MESSAGE_BYTES {
            return Err(Refusal::violation(format!("a read of {length} bytes exceeds max_msg_sz")));
        }
        // An empty read names no memory, so its key is not looked at.
        if length > 0 {
            resolve_remote(device, remote, length, Access::REMOTE_READ, (pd, self.number))
                .map_err(Refusal::access)?;
        }
        if (remote, length) == quirks::FENCE_READ {
            device.count(Counter::FenceRead);
        }
        Ok(())
    }

    fn flush_memory(
        &mut self,
        header: &Header,
        needed: Access,
        pd: Pd,
        device: &mut impl Device,
    ) -> Outcome {
        let Header { mut remote, mut length, flush, .. } = *header;
        if !(1..=3).contains(&flush.placement) {
            return Err(Refusal::invalid(format!(
                "a flush has placement type {}",
                flush.placement
            )));
        }
        let region = device
            .region(remote.key)
            .ok_or_else(|| Refusal::access(Denial::Unknown(remote.key)))?;
        if flush.whole_region {
            (remote.address, length) = (region.iova, 0);
        }
        let span = region
            .grant_remote(remote, length, needed, (pd, self.number))
            .map_err(Refusal::access)?;
        // Earlier writes are visible already; only persistence takes work.
        if needed.contains(Access::FLUSH_PERSISTENT) {
            let length = if flush.whole_region { region.length } else { length.into() };
            device.persist(
                self.number,
                span.pin,
                span.address..span.address.saturating_add(length),
            );
            self.responder.replies.unpersisted += 1;
        }
        Ok(())
    }

    fn execute_atomic(
        &mut self,
        arrival: &Arrival<'_>,
        needed: Access,
        pd: Pd,
        device: &mut impl Device,
    ) -> Outcome<Answer> {
        let header = arrival.header;
        let operation = match (header.operation, arrival.payload.carried().try_into()) {
            (Operation::CompareSwap, _) => {
                AtomicOperation::CompareSwap { compare: header.compare, swap: header.operand }
            }
            (Operation::FetchAdd, _) => AtomicOperation::FetchAdd(header.operand),
            (_, Ok(bytes)) if header.length == 8 => {
                AtomicOperation::Store(u64::from_ne_bytes(bytes))
            }
            _ => {
                return Err(Refusal::violation("an atomic write does not have 8 bytes".to_owned()));
            }
        };
        let aligned = |address: u64| match address % 8 {
            0 => Ok(address),
            _ => Err(Refusal::violation(format!(
                "an atomic's address, {address:#x}, is not a multiple of 8"
            ))),
        };
        aligned(header.remote.address)?;
        let span = resolve_remote(device, header.remote, 8, needed, (pd, self.number))
            .map_err(Refusal::access)?;
        let original = device.atomic(Span { address: aligned(span.address)?, ..span }, operation);
        if header.operation == Operation::AtomicWrite {
            return Ok(read_answer(header, pd));
        }
        let results = &mut self.responder.results;
        if results.len() >= self.attributes.responder_depth().into() {
            results.pop_front();
        }
        results.push_back((header.psn, original));
        Ok(Answer::Atomic(original))
    }

    /// Answers a duplicate. A read is read again; nothing else is executed twice.
    pub(super) fn repeat_fetch(&mut self, header: &Header, device: &mut impl Device) {
        let Ok(scope) = self.scope(header, device) else { return };
        let behind = self.responder.expected.since(header.psn) as u32;
        let answer = match header.operation {
            Operation::CompareSwap | Operation::FetchAdd => {
                match self.responder.results.iter().rfind(|(psn, _)| *psn == header.psn) {
                    Some(&(_, original)) => Answer::Atomic(original),
                    None => return,
                }
            }
            Operation::Read if self.check_enabled(Access::REMOTE_READ).is_err() => return,
            _ if header.length > limits::MESSAGE_BYTES && header.operation == Operation::Read => {
                return;
            }
            _ if self.response_packets(header) > behind => return,
            _ => read_answer(header, scope.pd),
        };
        // The peer has gone back, and will ask again for whatever was to follow.
        let queue = &mut self.responder.replies.queue;
        queue.retain(|reply| reply.repeated && reply.psn.since(header.psn) < 0);
        if queue.len() < self.attributes.responder_depth().into() {
            queue.push_back(Reply { psn: header.psn, answer, repeated: true, sent: 0 });
        }
    }

    fn response_packets(&self, header: &Header) -> u32 {
        match header.operation {
            Operation::Read => self.attributes.path_mtu.packets(header.length),
            _ => 1,
        }
    }
}

fn read_answer(header: &Header, pd: Pd) -> Answer {
    let length = if header.operation == Operation::Read { header.length } else { 0 };
    Answer::Read { remote: header.remote, length, pd }
}
