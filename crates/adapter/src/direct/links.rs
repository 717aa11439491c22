//! The links to other members: making, finding and dropping them.

use super::pace::Pace;
use super::shortcut::Shortcuts;
use crate::daemon::Daemon;
use crate::home::Home;
use crate::queue_pairs::index_of;
use crate::resources::keys;
use os::doorbell::Doorbell;
use protocol::{LinkOffer, MemberId, NodeId, QpBlock};
use rustix::fd::OwnedFd;
use shm::PeerMemory;
use shm::{Board, Copying, Inbox, LinkEnd, Outbox, Part, Segment, Withdrawn};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::Duration;
use wire::{Key, Qpn};

/// A polling peer takes a frame well within this. After it, the peer's engine thread is woken.
const NUDGE_AFTER: Duration = Duration::from_micros(20);

/// Holds until a link is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub usize);

pub struct Link {
    pub home: &'static Home,
    pub peer: MemberId,
    pub node: NodeId,
    pub outbox: Outbox,
    /// Absent only while its frames are being delivered.
    pub inbox: Option<Box<Inbox>>,
    pub ours: Part<Copying>,
    pub theirs: Part<Copying>,
    pub board: Segment<Board>,
    /// Whether system calls reach the peer's memory, once that has been tried.
    pub reached: Cell<Option<Option<PeerMemory>>>,
    /// Until the peer has failed to fetch one.
    pub takes_loans: bool,
    doorbell: Doorbell,
    /// Queue pairs that wait for room in the outbox, longest first.
    pub blocked: VecDeque<Qpn>,
    /// Since when the inbox has waited for the program to post a receive.
    pub held_since: Option<Duration>,
    /// How many frames had been pushed after the last one that the peer should act on promptly.
    pub awaited: u32,
    /// How far the peer had consumed when it seemed to stall, and since when, until it is nudged.
    stall: (u32, Option<Duration>),
    pub pace: Pace,
    pub shortcuts: Shortcuts,
}

impl Link {
    /// Makes sure that someone will notice what has just been pushed or released.
    #[inline(always)]
    pub fn alert(&self) {
        if self.board.claims_wake_up() {
            self.doorbell.ring();
        }
    }

    pub fn is_alive(&self) -> bool {
        self.board.identity.thread().is_some()
    }

    pub fn key_is_current(&self, key: Key, stamp: u64) -> bool {
        keys::on(&self.board, key).is_some_and(|found| found.stamp == stamp)
    }

    /// Whether the peer has taken the first `frames` frames.
    pub fn has_consumed(&mut self, frames: u32) -> bool {
        !self.outbox.may_have_backlog() || {
            let (pushed, consumed) = (self.outbox.pushed(), self.outbox.consumed());
            pushed.wrapping_sub(consumed) <= pushed.wrapping_sub(frames)
        }
    }

    /// Wakes the peer's engine thread if its program has stopped polling with our frames unread.
    fn nudge(&mut self, now: Duration) {
        if self.has_consumed(self.awaited) {
            return;
        }
        let consumed = self.outbox.consumed();
        if self.stall.0 != consumed.wrapping_add(1) {
            self.stall = (consumed.wrapping_add(1), Some(now));
        } else if self.stall.1.take_if(|since| now >= *since + NUDGE_AFTER).is_some() {
            self.doorbell.ring();
        }
    }
}

pub struct Links {
    home: &'static Home,
    links: Vec<Link>,
    generation: u64,
    /// For each block of QP numbers that has been sent to: its owner's link, and its ordinal there.
    by_block: Box<[Option<(u16, u8)>; QpBlock::COUNT]>,
    /// Peers whose link could not be taken, for want of descriptors. The engine keeps trying.
    pub unanswered: Vec<MemberId>,
}

impl Links {
    pub fn new(home: &'static Home) -> Self {
        Self {
            home,
            links: Vec::new(),
            generation: 0,
            unanswered: Vec::new(),
            by_block: Box::new([None; QpBlock::COUNT]),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.links.len()
    }

    /// Changes whenever a [`Hop`](super::hop::Hop) may have become wrong.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn outdate_hops(&mut self) {
        self.generation += 1;
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut()
    }

    /// The link to the member on `node` that owns `qpn`, and the QP's index on that member's board.
    #[inline(always)]
    pub fn reach_qp(&mut self, qpn: Qpn, node: NodeId, daemon: &Daemon) -> Option<(LinkId, u32)> {
        let block = QpBlock::of(qpn);
        let (link, ordinal) =
            self.by_block[usize::from(block.0)].or_else(|| self.find_block(block, daemon))?;
        let link = LinkId(link.into());
        (self[link].node == node).then(|| (link, index_of(qpn, ordinal.into())))
    }

    #[cold]
    fn find_block(&mut self, block: QpBlock, daemon: &Daemon) -> Option<(u16, u8)> {
        let owner = self.home.fabric.owner(block)?;
        let found = Some((self.reach_member(owner.member, daemon)?.0 as u16, owner.ordinal as u8));
        self.by_block[usize::from(block.0)] = found;
        found
    }

    pub fn reach_member(&mut self, peer: MemberId, daemon: &Daemon) -> Option<LinkId> {
        self.position(peer).or_else(|| match daemon.link(peer) {
            Ok((offer, descriptors)) => self.accept(offer, descriptors),
            Err(error) if error.errno() == rustix::io::Errno::MFILE => self.put_off(peer),
            Err(_) => None,
        })
    }

    #[cold]
    fn put_off(&mut self, peer: MemberId) -> Option<LinkId> {
        if !self.unanswered.contains(&peer) {
            crate::report("a peer has to wait", "this process is out of descriptors");
            self.unanswered.push(peer);
            self.home.doorbell.ring();
        }
        None
    }

    pub fn position(&self, peer: MemberId) -> Option<LinkId> {
        self.links.iter().position(|link| link.peer == peer).map(LinkId)
    }

    /// Both members may have asked for the link at once, so it may exist already.
    pub fn accept(&mut self, offer: LinkOffer, descriptors: Vec<OwnedFd>) -> Option<LinkId> {
        if let Some(existing) = self.position(offer.peer) {
            return Some(existing);
        }
        let Ok([segment, board, doorbell]) = <[OwnedFd; 3]>::try_from(descriptors) else {
            return self.put_off(offer.peer);
        };
        self.unanswered.retain(|&peer| peer != offer.peer);
        let LinkEnd { outbox, inbox, ours, theirs } =
            LinkEnd::map(segment, self.home.member, offer.peer).ok()?;
        self.links.push(Link {
            home: self.home,
            peer: offer.peer,
            node: offer.node,
            outbox,
            inbox: Some(Box::new(inbox)),
            ours,
            theirs,
            board: Segment::map(board).ok()?,
            reached: Cell::new(None),
            takes_loans: true,
            doorbell: doorbell.into(),
            blocked: VecDeque::new(),
            held_since: None,
            awaited: 0,
            stall: (0, None),
            pace: Pace::default(),
            shortcuts: Shortcuts::default(),
        });
        Some(LinkId(self.links.len() - 1))
    }

    pub fn remove(&mut self, link: LinkId) -> Link {
        self.by_block.fill(None);
        self.outdate_hops();
        self.links.swap_remove(link.0)
    }

    pub fn nudge(&mut self, now: Duration) {
        self.links.iter_mut().for_each(|link| link.nudge(now));
    }

    /// Returns once no peer can still be copying under a key or QP summary that has been withdrawn.
    pub fn revoke(&self, withdrawn: Withdrawn) {
        for link in &self.links {
            link.theirs.lease.revoke(withdrawn, || link.is_alive());
        }
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, link: LinkId) -> &Link {
        &self.links[link.0]
    }
}

impl IndexMut<LinkId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkId) -> &mut Link {
        &mut self.links[link.0]
    }
}
