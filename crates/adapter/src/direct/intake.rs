//! Takes frames out of the rings, and lets waiting senders put more in.

use super::frames::{self, Content, Envelope};
use super::links::{Link, LinkId};
use super::pace::Look;
use crate::device::State;
use protocol::MemberId;
use shm::ring::Frame;
use std::time::Duration;
use transport::{Arrival, Origin, Payload, Receives};
use wire::packet::opcode::{RC_ACKNOWLEDGE, RC_SEND_ONLY, RC_WRITE_ONLY};
use wire::packet::{Header, Operation, Service};
use wire::{Counter, Qpn};

/// After a frame this long, its room is given back at once, so that the sender keeps copying.
const LONG_FRAME: usize = 8192;
/// A program with this many receives completed and unpolled is behind, not out of buffers.
pub const BEHIND: u32 = 8;
/// How long such a program may keep unreliable messages waiting before they are dropped.
const GRACE: Duration = Duration::from_millis(100);

impl State {
    /// Gives each link a turn. Returns whether anything moved.
    #[inline(always)]
    pub fn serve_links(&mut self, look: Look) -> bool {
        let mut moved = false;
        for link in (0..self.paths.links.len()).map(LinkId) {
            let Link { inbox: Some(inbox), pace, blocked, theirs, .. } =
                &mut self.paths.links[link]
            else {
                continue;
            };
            let (quota, has_blocked) = (pace.quota(inbox, look), !blocked.is_empty());
            if quota == 0 && theirs.joint.open().is_some() {
                moved |= self.paths.links[link].help(&mut self.resources);
            }
            if quota > 0 {
                moved |= self.take_frames(link, quota);
            }
            if has_blocked {
                moved |= self.resume_senders(link);
            }
        }
        moved
    }

    #[inline(never)]
    fn take_frames(&mut self, link: LinkId, quota: u32) -> bool {
        let Some(mut inbox) = self.paths.links[link].inbox.take() else { return false };
        let (mut taken, mut bytes, mut sender_waits) = (0, 0, false);
        while taken < quota {
            let Some(frame) = inbox.peek() else {
                self.paths.links[link].held_since = None;
                break;
            };
            if !self.take_frame(link, &frame) {
                break;
            }
            let (long, lent) = (frame.body.len() >= LONG_FRAME, frames::is_loan(&frame));
            (taken, bytes) = (taken + 1, bytes + frame.body.len());
            inbox.pass(frame.finish());
            if long || lent {
                sender_waits |= inbox.release();
                self.paths.links[link].pace.end_run();
                if lent {
                    // It was a whole batch's worth.
                    break;
                }
            }
        }
        self.finish_batch();
        let link = &mut self.paths.links[link];
        if inbox.release() | sender_waits {
            link.alert();
        }
        link.pace.note_taken(taken, bytes);
        link.inbox = Some(inbox);
        taken > 0
    }

    /// Returns false to leave the frame where it is.
    #[inline(always)]
    fn take_frame(&mut self, link: LinkId, frame: &Frame<'_>) -> bool {
        // The usual opcodes each get code of their own, in which little is left to decide.
        match frames::opcode(frame) {
            Some(RC_SEND_ONLY) => self.take_connected(RC_SEND_ONLY, link, frame),
            Some(RC_ACKNOWLEDGE) => self.take_connected(RC_ACKNOWLEDGE, link, frame),
            Some(RC_WRITE_ONLY) => self.take_connected(RC_WRITE_ONLY, link, frame),
            _ => self.take_other_frame(link, &{ *frame }),
        }
    }

    /// Takes a packet of a connected queue pair.
    #[inline(always)]
    fn take_connected(&mut self, opcode: u8, link: LinkId, frame: &Frame<'_>) -> bool {
        let Ok((ref header, _)) = Header::parse_as(opcode, frame.head) else {
            self.home.count(Counter::Malformed);
            return true;
        };
        if header.service == Service::Uc && self.should_hold(link, header) {
            return false;
        }
        let (tag, mtu) = frames::connection(frame);
        let (payload, origin) = (Payload::Carried(frame.body), Origin::default());
        self.deliver_tagged(&mut Arrival { header, payload, mtu, origin, grh: None }, tag);
        true
    }

    #[inline(never)]
    fn take_other_frame(&mut self, link: LinkId, frame: &Frame<'_>) -> bool {
        if let Some(opcode) = frames::opcode(frame) {
            return self.take_connected(opcode, link, frame);
        }
        match frames::content(frame) {
            Some(Content::Loan(header, loan)) => self.take_loan(link, frame, &header, &loan),
            Some(Content::Datagram(header, envelope, payload)) => {
                return self.take_datagram(link, &header, envelope, Payload::Carried(payload));
            }
            Some(Content::Refusal { lender, for_good }) => {
                self.take_refusal(link, lender, for_good)
            }
            Some(Content::Ready(qpn)) => {
                if let Some(qp) = self.qps.get(qpn) {
                    qp.core.receiver_is_ready();
                    self.agenda.touch(qp);
                }
            }
            Some(Content::RegionGone) => self.paths.links[link].forget_stale_views(),
            None => self.home.count(Counter::Malformed),
        }
        true
    }

    fn take_datagram(
        &mut self,
        link: LinkId,
        header: &Header,
        envelope: &Envelope,
        payload: Payload<'_>,
    ) -> bool {
        // Multicast names no port.
        let port = (envelope.port != 0).then(|| self.paths.routes.port(envelope.port).ok());
        let origin = envelope.origin(port.flatten().map_or(0, |port| port.lid_mask_count));
        let arrival = Arrival { header, payload, mtu: None, origin, grh: envelope.grh() };
        if header.destination == Qpn::MULTICAST {
            let attached = self.attached_to(envelope.group());
            if attached
                .iter()
                .any(|&destination| self.should_hold(link, &Header { destination, ..*header }))
            {
                return false;
            }
            self.deliver_multicast(&arrival, envelope.group());
        } else if self.should_hold(link, header) {
            return false;
        } else {
            self.deliver_datagram(header.destination, &arrival, Some(envelope.port));
        }
        true
    }

    /// If a packet needs a receive: how many are posted in its queue, and how many are unpolled.
    #[inline]
    pub fn receives_for(&mut self, header: &Header) -> Option<(u32, u32)> {
        let needs_receive = match header.operation {
            Operation::Send => header.first,
            _ => header.extra != wire::packet::Extra::None,
        };
        let qp = needs_receive.then(|| self.qps.get(header.destination))??;
        let queue = match qp.core.config().receives {
            _ if !qp.core.state().receives() => return None,
            Receives::Shared(srq, _) => &self.resources.srqs[srq.0 as usize].receives,
            _ => qp.core.receive_queue(),
        };
        Some((queue.posted(), queue.unpolled()))
    }

    /// Hardware drops an unreliable message that finds no receive. But a program there is not
    /// descheduled in favour of its own adapter, so one that is merely behind gets a moment.
    fn should_hold(&mut self, link: LinkId, header: &Header) -> bool {
        let Some((posted, unpolled)) = self.receives_for(header) else { return false };
        let held_since = &mut self.paths.links[link].held_since;
        if posted > 0 {
            // The stream goes on, so the next wait starts afresh.
            *held_since = held_since.map(|_| Duration::MAX);
            return false;
        }
        if held_since.is_none() && unpolled < BEHIND {
            return false;
        }
        let now = os::thread::now();
        let since = *held_since.insert(held_since.map_or(now, |since| since.min(now)));
        let hold = now < since + GRACE && self.paths.links[link].is_alive();
        if hold {
            self.agenda.stir(self.home);
        }
        hold
    }

    /// Lets the queue pairs that found the ring full go on, in turn, until it is full again.
    #[inline(never)]
    fn resume_senders(&mut self, link: LinkId) -> bool {
        let before = self.paths.links[link].outbox.pushed();
        while let Some(qpn) = self.paths.links[link].blocked.pop_front() {
            self.unblock(qpn);
            if self.paths.links[link].blocked.back() == Some(&qpn) {
                break;
            }
        }
        self.paths.links[link].outbox.pushed() != before
    }

    fn unblock(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.get(qpn) {
            qp.blocked = false;
        }
        self.serve_qp(qpn);
    }

    /// A peer has gone. What it sent before still counts.
    pub fn drop_link(&mut self, peer: MemberId) {
        let Some(link) = self.paths.links.position(peer) else { return };
        while self.take_frames(link, u32::MAX) {}
        for qpn in self.paths.links.remove(link).blocked {
            self.unblock(qpn);
        }
    }
}
