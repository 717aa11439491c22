//! A connected queue pair's way to a peer in this fabric.

use super::frames;
use super::link::{Link, has_reached};
use super::links::{Links, Target};
use super::peer::Peer;
use super::{loans, shortcut};
use crate::accounts::Accounts;
use crate::routes::CachedRoute;
use device::causes::{self, Finding};
use device::{Allowance, Ends, Error, Notes, Result, Seen};
use protocol::NodeId;
use shm::ring::SLOTS;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Access, Carrier, Failure, Packet, QueuePair, Shortcut, SourceTag};
use wire::packet::RemoteAddress;
use wire::{Counter, Key, Mtu, Psn, Qpn};

pub struct Hop {
    pub ends: Ends,
    node: NodeId,
    /// How the peer sees our packets come.
    source: SourceTag,
    meter: u16,
    /// Where the peer was last found.
    pub target: Option<Target>,
    /// If the peer is a shared XRC receiver: the SRQ that it was last looked for with.
    queue: Option<Qpn>,
    /// How many frames its link had carried when the queue pair last sent one.
    pub sent_upto: u32,
    /// For the PSN that has timed out: how far the inbox must be read before that counts.
    silence: Option<(Psn, u32)>,
}

impl Hop {
    /// Links now, which spares the first message the wait.
    pub fn new(ends: Ends, node: NodeId, route: &CachedRoute, links: &mut Links) -> Result<Self> {
        let (target, source, meter) =
            (links.find(ends.peer, node)?, route.outbound, route.route.meter);
        let sent_upto = target.map_or(0, |target| links[target.link].outbox.pushed());
        let queue = ends.peer.is_shared().then_some(ends.peer);
        Ok(Self { ends, node, source, meter, target, queue, sent_upto, silence: None })
    }

    /// Takes over from the hop that the same connection had before its route changed.
    pub fn continue_from(&mut self, before: &Self) {
        self.target = self.target.or(before.target.filter(|_| before.node == self.node));
    }

    /// Points at the process that the queue pair's next packets are for.
    #[inline(always)]
    pub fn aim(&mut self, qp: &QueuePair, links: &mut Links) {
        if self.queue.is_some() {
            self.follow_queue(qp, links);
        }
    }

    #[inline(never)]
    fn follow_queue(&mut self, qp: &QueuePair, links: &mut Links) {
        if let Some(queue) = qp.addressed_queue().filter(|&queue| Some(queue) != self.queue) {
            self.queue = Some(queue);
            self.look_again(links);
        }
    }

    /// The peer, if it exists.
    pub fn find_target(&mut self, links: &mut Links) -> Option<Target> {
        if self.target.as_ref().is_none_or(|target| links.to(target).is_none()) {
            self.look_again(links)?;
        }
        self.target
    }

    #[cold]
    fn look_again(&mut self, links: &mut Links) -> Option<Target> {
        // If the peer is out of reach for want of memory, the timeout's cause says so.
        let target = links.find_for(self.ends.peer, self.queue, self.node).ok()??;
        if self.target.replace(target).is_none_or(|before| before.station != target.station) {
            self.sent_upto = links[target.link].outbox.pushed();
        }
        Some(target)
    }

    /// For a queue pair whose timer has run out: whether an answer is still on its way.
    ///
    /// Shared memory loses nothing. So there is one unless the peer has acted on all our frames,
    /// owes us nothing, and we have read all that it had sent by then.
    pub fn expects_answer(&mut self, qp: &QueuePair, links: &mut Links) -> bool {
        let silence = self.silence.take().filter(|&(psn, _)| psn == qp.unacknowledged_psn());
        let Some(target) = self.target.filter(|target| links.to(target).is_some()) else {
            return false;
        };
        let link = &links[target.link];
        let owes_replies = || notes(link, &target).is_some_and(|notes| notes.owes_replies);
        if link.is_alive()
            && (!has_reached(link.outbound().ring.answered(), self.sent_upto) || owes_replies())
        {
            return true;
        }
        links.take_news();
        let Some(inbox) = &links[target.link].inbox else { return links.has_unmapped() };
        let waiting = || (1..=SLOTS).take_while(|&count| inbox.has_frames(count)).count() as u32;
        let end = silence.map_or_else(|| inbox.passed().wrapping_add(waiting()), |(_, end)| end);
        self.silence =
            Some((qp.unacknowledged_psn(), end)).filter(|_| !has_reached(inbox.passed(), end));
        if self.silence.is_none() {
            // The number may have gone to a queue pair in another lane.
            self.look_again(links);
        }
        self.silence.is_some()
    }

    pub fn explain(
        &self,
        qp: &QueuePair,
        failure: &Failure,
        route: &CachedRoute,
        links: &mut Links,
    ) -> Option<Finding> {
        let shared = links.home.tables.fabric.receiver(self.ends.peer);
        let absent = match (self.target, shared) {
            (None, _) => Finding::NoOwner,
            (Some(_), None) => Finding::ProcessEnded,
            (Some(_), Some(_)) => Finding::Destroyed,
        };
        let if_silent = |finding| Some(finding).filter(|_| causes::is_silence(failure));
        let Some((owner, index)) = links.owner_of(self.ends.peer, self.node) else {
            return if_silent(absent);
        };
        let member = shared.and(self.target).map_or(owner, |copy| copy.station.member);
        let map = |mut peer: Peer| peer.map_keys().and(peer.map_qp(index).map(drop)).map(|()| peer);
        let mapped = Peer::map(&links.home.arena, member)
            .and_then(map)
            .map_err(Error::from_system("map its tables"));
        let peer = match links.find(self.ends.peer, self.node).and(mapped) {
            Ok(peer) if peer.board.identity.is_alive() => peer,
            Ok(_) => return if_silent(Finding::ProcessEnded),
            Err(error) => return if_silent(Finding::Unreachable(error.to_string())),
        };
        let (record, keys) = (peer.qp(index)?, peer.keys());
        let cursor = shared.map_or(&record.cursor, |receiver| &receiver.cursor);
        let (source, gids) = (self.source, route.route.gids);
        causes::examine(qp, failure, &causes::Peer { record, cursor, keys, source, gids })
    }
}

#[inline(always)]
fn notes(link: &Link, target: &Target) -> Option<Notes> {
    Notes::in_record(link.peer.qp(target.index)?)
}

/// Whether an unreliable sender is to wait, because its receiver is behind.
#[inline(always)]
pub fn is_paused(link: &Link, target: &Target) -> bool {
    link.mailbox.pausing.load(Relaxed) > 0 && notes(link, target).is_some_and(|notes| notes.pauses)
}

pub struct HopCarrier<'a> {
    pub hop: &'a Hop,
    /// The peer's place in its owner's table.
    pub index: u32,
    pub link: &'a mut Link,
    pub allowance: &'a mut Allowance,
    pub accounts: &'a mut Accounts,
    /// The queue pair need not wait behind the link's line.
    pub is_first: bool,
    pub has_lent: bool,
}

impl Carrier for HopCarrier<'_> {
    #[inline(always)]
    fn burst(&mut self, mtu: Mtu) -> u32 {
        mtu.packets(self.link.outbox.longest_body())
    }

    #[inline(always)]
    fn loan_burst(&self, key: Key, length: u32, mtu: Mtu) -> Option<u32> {
        loans::is_wanted(self.link, key, length).then(|| mtu.packets(Allowance::BYTES))
    }

    #[inline(always)]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        if !(frames::is_urgent(packet) || self.is_first && !self.allowance.is_spent()) {
            return false;
        }
        let taken = match packet.lent_under {
            None => {
                self.allowance.spend(packet.length);
                frames::send_connected(self.link, packet, self.hop.source)
            }
            Some(key) => {
                self.has_lent = true;
                let loan = loans::describe(self.link, packet.payload[0], key, &self.hop.ends);
                frames::send_loan(self.link, (*packet.header, packet.mtu), loan, self.hop.source)
            }
        };
        if taken {
            self.accounts.note_sent(self.hop.meter, packet.mtu, packet.length);
        }
        taken
    }

    #[inline]
    fn is_shortcut_worth_a_wait(&self, remote: RemoteAddress, length: u32, depth: u32) -> bool {
        // Waiting would hide that the responder has too few read slots.
        let is_served = |seen: Seen<'_>| depth <= seen.summary.responder_depth.into();
        shortcut::outruns_the_ring(self.link, remote.key, length)
            && self.link.peer.qp(self.index).and_then(Seen::in_record).is_some_and(is_served)
    }

    #[inline]
    fn take_shortcut(&mut self, request: &Shortcut<'_>) -> Option<u32> {
        let (accounts, meter, mtu) =
            (&mut *self.accounts, self.hop.meter, request.qp.attributes().path_mtu);
        if self.allowance.is_spent() && request.length > 0 {
            return Some(request.copied);
        }
        let outcome = shortcut::take(self.link, accounts, (self.index, self.hop.source), request);
        let copied = outcome.map_err(|decline| accounts.count(decline.counter())).ok()?;
        self.allowance.spend(copied - request.copied);
        if copied == request.length {
            let reads = request.needed == Access::REMOTE_READ;
            accounts.count(Counter::Shortcut);
            accounts.note_sent(meter, mtu, if reads { 0 } else { copied });
            if reads {
                accounts.note_returned(meter, mtu.packets(copied), copied);
            }
        }
        Some(copied)
    }
}
