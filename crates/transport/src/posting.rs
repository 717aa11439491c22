//! Checks send requests and puts them in the queue.

use crate::error::require;
use crate::memory::{SgeList, Spans, total_length};
use crate::{
    Access, Action, Denial, Device, Error, Pd, QpKind, QpState, QueuePair, SendFlags, SendRequest,
    Sge, Span, Target, limits,
};
use wire::packet::{Extra, Operation};
use wire::{Key, Psn};

/// A posted request that has not completed.
#[derive(Debug)]
pub(crate) struct Entry {
    pub request: SendRequest,
    /// That of its packets, if it sends any.
    pub operation: Option<Operation>,
    sges: SgeList,
    /// Its data is at the start of `copy`, not in `sges`.
    pub is_inline: bool,
    copy: Vec<u8>,
    pub length: u32,
    pub packets: u32,
    /// Set when the request starts, as is the next.
    pub first_psn: Psn,
    /// A read is asked for in parts of this many packets. Retries keep to the same parts.
    pub read_burst: u32,
}

impl Default for Entry {
    fn default() -> Self {
        let (flags, action) = (SendFlags::empty(), Action::Send(Extra::None));
        Self {
            request: SendRequest { id: 0, flags, action, target: Target::Peer },
            operation: None,
            sges: SgeList::default(),
            is_inline: false,
            copy: Vec::new(),
            length: 0,
            packets: 0,
            first_psn: Psn::default(),
            read_burst: 1,
        }
    }
}

impl Entry {
    #[inline(always)]
    pub fn end_psn(&self) -> Psn {
        self.first_psn.plus(self.packets)
    }

    /// The packet at which the part of a read that holds packet `index` ends.
    pub fn end_of_part(&self, index: u32) -> u32 {
        (index - index % self.read_burst).saturating_add(self.read_burst).min(self.packets)
    }

    /// The key of its data, if that lies in one buffer of the program's.
    #[inline(always)]
    pub fn only_key(&self) -> Option<Key> {
        self.sges.only_key().filter(|_| !self.is_inline)
    }

    /// Those of its bytes that lie at `spans` have left.
    #[inline(always)]
    pub fn note_sent(&self, spans: &[Span], device: &mut impl Device) {
        if let (&[span], Some(key)) = (spans, self.only_key()) {
            device.note_traffic(key, span);
        }
    }

    /// Finds a range, given as offset and length, of the request's local bytes.
    #[inline(always)]
    pub fn resolve(
        &self,
        range: (u32, u32),
        rights: (Pd, Access),
        device: &mut impl Device,
        spans: &mut Spans,
    ) -> Result<(), Box<Denial>> {
        if !self.is_inline {
            return self.sges.resolve(range, rights, device, spans);
        }
        let address = self.copy.as_ptr().expose_provenance() as u64 + u64::from(range.0);
        spans.push(Span::unpinned(address, range.1));
        Ok(())
    }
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
        let entry = self.requester.queue.push();
        (entry.request, entry.operation) = (request, request.action.operation());
        (entry.length, entry.packets) = match request.action {
            Action::Send(_) | Action::Write(..) | Action::Read(_) => {
                (length, self.attributes.path_mtu.packets(length))
            }
            Action::Bind(_) | Action::Invalidate(_) => (0, 0),
            Action::Flush { .. } => (0, 1),
            _ => (8, 1),
        };
        entry.is_inline = is_inline(&request);
        if entry.is_inline {
            if entry.copy.len() < length as usize {
                entry.copy.resize(length as usize, 0);
            }
            gather(sges, &mut entry.copy, device);
        } else {
            entry.sges.set(sges);
        }
        self.requester.occupied += 1;
        if matches!(self.state(), QpState::Error | QpState::Sqe) {
            self.flush_sends(device);
        }
        Ok(())
    }

    /// Checks a request as `post_send` would after `earlier` others, and returns its length, capped
    /// just past the limit. The kinds of error are those of `_mlx5_post_send`.
    #[inline(always)]
    pub fn check_send(
        &self,
        request: &SendRequest,
        sges: &[Sge],
        earlier: u32,
    ) -> Result<u32, Box<Error>> {
        let (kind, state, capacities) = (self.config.kind, self.state(), self.config.capacities);
        let action = request.action;
        require!(
            !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr),
            Early,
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
            action.completion_kind()
        );
        let addressed = match request.target {
            Target::Peer => {
                matches!(kind, QpKind::Rc | QpKind::Uc) || request.action.operation().is_none()
            }
            Target::SharedQueue(_) => kind == QpKind::XrcSend,
            Target::Datagram(_) => kind == QpKind::Ud,
        };
        require!(addressed, Invalid, "the request's destination does not suit a {kind} QP");
        let (count, limit) = (sges.len(), capacities.max_send_sge);
        require!(
            count <= limit as usize || request.flags.contains(SendFlags::COPIED),
            Excessive,
            "the request has {count} SGEs; max_send_sge is {limit}"
        );
        let (length, limit) = (total_length(sges), capacities.max_inline_data);
        require!(
            !is_inline(request)
                || length <= limit.into()
                || matches!(action, Action::AtomicWrite(_)),
            Excessive,
            "{length} bytes are too many to send inline: max_inline_data is {limit}"
        );
        let fits = match request.action {
            Action::CompareSwap { .. } | Action::FetchAdd { .. } => length >= 8,
            Action::AtomicWrite(_) => length == 8,
            _ => true,
        };
        require!(fits, Invalid, "an atomic operation needs 8 local bytes, not {length}");
        Ok(length.min(u64::from(limits::MESSAGE_BYTES) + 1) as u32)
    }
}

/// An atomic write's bytes are always copied.
#[inline(always)]
fn is_inline(request: &SendRequest) -> bool {
    match request.action {
        Action::AtomicWrite(_) => true,
        Action::Flush { .. } | Action::Bind(_) | Action::Invalidate(_) => false,
        _ => request.flags.contains(SendFlags::INLINE),
    }
}

#[inline(always)]
fn gather(sges: &[Sge], mut bytes: &mut [u8], device: &mut impl Device) {
    for sge in sges {
        let (part, rest) = bytes.split_at_mut(sge.length as usize);
        device.fetch(Span::unpinned(sge.address, sge.length), part);
        bytes = rest;
    }
}
