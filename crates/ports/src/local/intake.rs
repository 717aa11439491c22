//! Takes frames out of the rings.

use super::copier;
use super::frames::{self, Content, Loan};
use super::link::Link;
use super::links::Links;
use super::loans::Borrowing;
use crate::accounts::Accounts;
use device::{Allowance, Delivery, Look, Sink};
use protocol::DeviceDescription;
use shm::ring::Frame;
use transport::{Arrival, Payload, SourceTag, Span};
use wire::packet::Header;
use wire::packet::opcode::{RC_ACKNOWLEDGE, RC_SEND_ONLY, RC_WRITE_ONLY};
use wire::{Counter, Mtu, Qpn};

/// After a frame this long, its room is given back at once, so that the sender keeps copying.
const LONG_FRAME: usize = 8192;

pub struct Intake<'a, S> {
    pub accounts: &'a Accounts,
    pub device: &'a DeviceDescription,
    pub sink: &'a mut S,
}

/// What is left to do about a frame once it has been read.
enum Next {
    Pass,
    Stay,
    Borrow(Header, Loan, (SourceTag, Option<Mtu>)),
    ForgetViews,
}

impl From<Delivery> for Next {
    #[inline(always)]
    fn from(delivery: Delivery) -> Self {
        if delivery == Delivery::Taken { Self::Pass } else { Self::Stay }
    }
}

impl<S: Sink> Intake<'_, S> {
    /// Gives each active link a turn. Returns whether anything moved.
    #[inline(always)]
    pub fn receive(&mut self, links: &mut Links, look: Look) -> bool {
        links.take_news();
        let (mut moved, mut bytes) = (false, 0);
        for position in 0..links.active.len() {
            let id = links.active[position];
            let link = &mut links[id];
            let Some(inbox) = &link.inbox else { continue };
            let quota = link.batching.quota(inbox, look);
            let has_moved = if quota > 0 {
                bytes += self.take_frames(link, quota);
                link.has_batch
            } else {
                inbox.channel().joint.open().is_some() && copier::help(link, self.sink)
            };
            if has_moved {
                moved = true;
                link.note_use();
                if bytes >= Allowance::BYTES as usize {
                    links.active.rotate_left(position + 1);
                    break;
                }
            }
        }
        moved
    }

    /// Returns how many bytes it has copied.
    #[inline(never)]
    fn take_frames(&mut self, link: &mut Link, quota: u32) -> usize {
        let (mut taken, mut bytes) = (0, 0);
        while taken < quota
            && let Some(inbox) = &mut link.inbox
        {
            let Some(frame) = inbox.peek() else {
                // A frame has either come just now, or has its body in a chunk that is not mapped.
                let has_frame = inbox.chunks.is_none() && inbox.has_frames(1);
                if has_frame && (inbox.peek().is_some() || link.map_chunks()) {
                    continue;
                }
                break;
            };
            let mut length = frame.body.len();
            // The usual opcodes each get code of their own, in which little is left to decide.
            let next = match frames::opcode(&frame) {
                Some(RC_SEND_ONLY) => self.take_connected(RC_SEND_ONLY, &frame).into(),
                Some(RC_ACKNOWLEDGE) => self.take_connected(RC_ACKNOWLEDGE, &frame).into(),
                Some(RC_WRITE_ONLY) => self.take_connected(RC_WRITE_ONLY, &frame).into(),
                _ => self.take_other_frame(&{ frame }),
            };
            match next {
                Next::Pass => {}
                Next::Stay => break,
                Next::Borrow(ref header, loan, way) => {
                    match self.take_loan(link, header, loan, way) {
                        Delivery::Taken => length = loan.length as usize,
                        Delivery::Later => break,
                    }
                }
                Next::ForgetViews => link.views.retain(|key, stamp| link.peer.has_key(key, stamp)),
            }
            let Some(inbox) = &mut link.inbox else { break };
            inbox.pass();
            (taken, bytes) = (taken + 1, bytes + length);
            if length >= LONG_FRAME {
                link.owes_wake_up |= inbox.release(false);
                link.batching.end_run();
                if matches!(next, Next::Borrow(..)) {
                    // It was a whole batch's worth.
                    break;
                }
            }
        }
        link.has_batch = taken > 0;
        link.batching.note_taken(taken, bytes);
        bytes
    }

    /// Takes a packet of a connected queue pair.
    #[inline(always)]
    fn take_connected(&mut self, opcode: u8, frame: &Frame<'_>) -> Delivery {
        let Ok((ref header, _)) = Header::parse_as(opcode, frame.head) else {
            self.accounts.count(Counter::Malformed);
            return Delivery::Taken;
        };
        let payload = Payload::Carried(frame.body);
        self.sink.deliver(&Arrival::connected(header, payload, frames::connection(frame)))
    }

    #[inline(never)]
    fn take_other_frame(&mut self, frame: &Frame<'_>) -> Next {
        if let Some(opcode) = frames::opcode(frame) {
            return self.take_connected(opcode, frame).into();
        }
        match frames::content(frame) {
            Some(Content::Loan(header, loan)) => {
                return Next::Borrow(header, loan, frames::connection(frame));
            }
            Some(Content::Datagram(ref header, envelope, payload)) => {
                // Multicast names no port.
                let port = self.device.ports.get(usize::from(envelope.port).wrapping_sub(1));
                let arrival = Arrival {
                    header,
                    payload: Payload::Carried(payload),
                    mtu: None,
                    source: SourceTag::of_port(envelope.port),
                    origin: envelope.origin(port.map_or(0, |port| port.lid_mask_count)),
                    grh: envelope.grh(),
                };
                return match header.destination {
                    Qpn::MULTICAST => self.sink.deliver_to_group(envelope.group(), &arrival).into(),
                    _ => self.sink.deliver(&arrival).into(),
                };
            }
            Some(Content::Ready(qpn)) => self.sink.receiver_is_ready(qpn),
            Some(Content::RegionGone) => return Next::ForgetViews,
            None => self.accounts.count(Counter::Malformed),
        }
        Next::Pass
    }

    #[inline(never)]
    fn take_loan(
        &mut self,
        link: &mut Link,
        header: &Header,
        loan: Loan,
        way: (SourceTag, Option<Mtu>),
    ) -> Delivery {
        let borrowing = Borrowing::new(link, self.accounts, loan);
        let payload = Payload::Lent(Span::unpinned(loan.address, loan.length), &borrowing);
        self.sink.deliver(&Arrival::connected(header, payload, way))
    }
}

/// Tells the senders of the last batch that it has been answered.
#[inline(always)]
pub fn finish_batch(links: &mut Links) {
    links.for_each_active(|link| {
        if let Some(inbox) = link.inbox.as_mut().filter(|_| link.has_batch) {
            link.has_batch = false;
            if inbox.release(true) | std::mem::take(&mut link.owes_wake_up) {
                link.wake();
            }
            link.outbox.reclaim();
        }
    });
}
