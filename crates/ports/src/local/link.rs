//! One lane's end of its two channels with another.

use super::batching::Batching;
use super::peer::Peer;
use super::revocation::{Leaseholder, RunningCopy};
use super::stream::Stream;
use super::turns::Turns;
use super::views::Views;
use crate::home::Home;
use device::{Error, Result};
use pinning::{ProgramMemory, Visitor};
use protocol::Station;
use rustix::io::Errno;
use shm::{
    Attention, Channel, ChannelId, Inbox, Ledger, Mailbox, Outbox, PeerMemory, Segment, SharedPool,
    Withdrawn,
};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use wire::Qpn;

/// After this many idle ticks the peer is asked to post news, and after one more the link rests.
const UNWATCHED: u8 = 3;
const RESTING: u8 = UNWATCHED + 1;
/// A polling peer takes a frame well within this. After it, the peer's engine thread is woken.
const NUDGE_AFTER: Duration = Duration::from_micros(20);
/// While a datagram waits for a peer that takes nothing, this is how often to ask why.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// A peer that takes nothing for this many checks counts as stopped, whatever the kernel says.
const MOST_CHECKS: u32 = 100;

/// A datagram's wait for its receiver, which holds up all that follow it, to whomever they go.
struct DatagramWait {
    /// It ends when the peer has released more frames than this.
    released: u32,
    next_check: Option<Duration>,
    checks: u32,
}

pub struct Link {
    pub home: &'static Home,
    pub memory: ProgramMemory,
    /// The peer, as one that copies to and from that memory.
    visitor: Arc<dyn Visitor>,
    pub station: Station,
    pub peer: Peer,
    pub mailbox: Segment<Mailbox>,
    /// The outbox's channel, and its place in the peer's mailbox.
    id: ChannelId,
    place: usize,
    pub outbox: Outbox,
    /// There is none until the peer has heard of this link.
    pub inbox: Option<Inbox>,
    /// Queue pairs that wait for room in the outbox, longest first.
    pub line: VecDeque<Qpn>,
    /// How many frames had been pushed after the last one that the peer should act on promptly.
    pub awaited: u32,
    /// How far the peer had released when it seemed to stall, and since when, until it is nudged.
    stall: (u32, Option<Duration>),
    datagram_wait: Option<DatagramWait>,
    /// How many ticks have passed since the link was last used.
    idle_ticks: u8,
    /// Frames have been taken since the last answer; and the peer waited for their room.
    pub has_batch: bool,
    pub owes_wake_up: bool,
    pub batching: Batching,
    /// Whether system calls reach the peer's memory, once that has been tried.
    pub reached: Cell<Option<Option<PeerMemory>>>,
    pub views: Views,
    pub stream: Stream,
    pub turns: Turns,
}

impl Link {
    /// Makes a channel from `own` to `station`, and tells the latter.
    pub fn open(
        (home, memory): (&'static Home, ProgramMemory),
        own: Station,
        station: Station,
        pool: Arc<SharedPool>,
    ) -> Result<Self> {
        let unmappable = Error::from_system("map the memory that it shares with a peer");
        let peer = Peer::map(&home.arena, station.member).map_err(&unmappable)?;
        let mailbox = home.arena.mailbox(station).map_err(&unmappable)?;
        let number = home.ledger.channels.add(station.member.0.into()).ok_or_else(|| {
            let limit = Ledger::CHANNELS;
            Error::new(
                Errno::NOMEM,
                format!("this process has links to {limit} lanes of others, which is the limit"),
            )
        })?;
        let id = ChannelId { sender: own, number: number as u16 };
        let full = || {
            let limit = Mailbox::SENDERS;
            Error::new(
                Errno::NOMEM,
                format!("the peer's lane has links to {limit} others, which is the limit"),
            )
        };
        let announce = |channel| Ok((channel, mailbox.senders.add(id.to_word()).ok_or_else(full)?));
        let announced = home.arena.channel(id).map_err(unmappable).and_then(announce);
        let (channel, place) = announced.inspect_err(|_| home.ledger.channels.remove(number))?;
        let visitor: Arc<dyn Visitor> =
            Arc::new(Leaseholder { channel: channel.clone(), board: peer.board.clone() });
        memory.pins().admit(visitor.clone());
        let link = Self {
            home,
            memory,
            visitor,
            station,
            peer,
            mailbox,
            id,
            place,
            outbox: Outbox::new(channel, pool),
            inbox: None,
            line: VecDeque::new(),
            awaited: 0,
            stall: (0, None),
            datagram_wait: None,
            idle_ticks: u8::MAX,
            has_batch: false,
            owes_wake_up: false,
            batching: Batching::default(),
            reached: Cell::new(None),
            views: Views::default(),
            stream: Stream::default(),
            turns: Turns::default(),
        };
        link.alert();
        Ok(link)
    }

    /// Gives the channel back. The peer has gone.
    pub fn close(self) {
        self.memory.pins().dismiss(&self.visitor);
        if self.home.arena.clear_channel(self.id).is_ok() {
            self.home.ledger.channels.remove(self.id.number.into());
        }
    }

    /// Keeps the peer from starting a copy under `withdrawn`. There may be one under way.
    pub fn revoke(&self, withdrawn: Withdrawn) -> Option<RunningCopy> {
        let holding = self.outbound().lease.revoke(withdrawn)?;
        let peer =
            Leaseholder { channel: self.outbox.channel().clone(), board: self.peer.board.clone() };
        Some(RunningCopy { peer, holding })
    }

    #[inline]
    pub fn is_alive(&self) -> bool {
        self.peer.board.identity.is_alive()
    }

    pub fn leads_home(&self) -> bool {
        self.station.member == self.home.member
    }

    #[inline(always)]
    pub fn outbound(&self) -> &Channel {
        self.outbox.channel()
    }

    #[inline(always)]
    pub fn inbound(&self) -> Option<&Channel> {
        Some(self.inbox.as_ref()?.channel())
    }

    /// Maps the chunks in which the peer puts long bodies. Returns whether they are mapped now.
    #[cold]
    pub fn map_chunks(&mut self) -> bool {
        let Some(inbox) = &mut self.inbox else { return false };
        if inbox.chunks.is_none() {
            match self.home.arena.chunks(self.station) {
                Ok(chunks) => inbox.chunks = Some(chunks),
                Err(errno) => {
                    let error = Error::from_system("map its long messages")(errno);
                    (self.home.report)(&format!("a peer has to wait: {error}"));
                }
            }
        }
        inbox.chunks.is_some()
    }

    /// Returns whether it has been resting until now.
    #[inline(always)]
    pub fn note_use(&mut self) -> bool {
        self.idle_ticks != 0 && self.watch()
    }

    /// Tells the peer that it need post no news. Returns whether the link has been resting.
    #[inline(never)]
    pub fn watch(&mut self) -> bool {
        if let Some(channel) = self.inbound().filter(|channel| !channel.ring.is_watched()) {
            channel.ring.set_watched(true);
        }
        std::mem::take(&mut self.idle_ticks) >= RESTING
    }

    /// Returns whether it is still active.
    pub fn note_tick(&mut self) -> bool {
        let has_frames = self.inbox.as_ref().is_some_and(|inbox| inbox.has_frames(1));
        // A pool's chunks come back only while their link is looked at.
        let is_busy = has_frames || self.outbox.may_have_backlog() || !self.line.is_empty();
        self.idle_ticks = if is_busy { 1 } else { self.idle_ticks + 1 };
        if let Some(channel) = self.inbound().filter(|_| self.idle_ticks == UNWATCHED) {
            channel.ring.set_watched(false);
        }
        self.idle_ticks < RESTING
    }

    /// Makes sure that the peer's next look takes in this channel.
    #[inline(always)]
    pub fn post_news(&self) {
        if !self.outbound().ring.is_watched() {
            self.mailbox.post_news(self.place);
        }
    }

    /// Makes sure that the peer looks.
    #[inline(always)]
    pub fn wake(&self) {
        if self.mailbox.claims_wake_up() {
            self.peer.board.doorbell.ring();
        }
    }

    #[inline(always)]
    pub fn alert(&self) {
        self.post_news();
        self.wake();
    }

    /// Wakes the peer's engine thread if its program has stopped polling with our frames unread.
    pub fn nudge(&mut self, now: Duration) {
        if !self.outbox.may_have_backlog() {
            return;
        }
        let released = self.outbox.look();
        if has_reached(released, self.awaited) {
            return;
        }
        if self.stall.0 != released.wrapping_add(1) {
            self.stall = (released.wrapping_add(1), Some(now));
        } else if self.stall.1.take_if(|since| now >= *since + NUDGE_AFTER).is_some() {
            self.mailbox.set_attention(Attention::Awake);
            self.peer.board.doorbell.ring();
        }
    }

    /// For a datagram that cannot go now: whether the peer is still worth waiting for.
    #[cold]
    pub fn is_worth_a_wait(&mut self) -> bool {
        let released = self.outbox.look();
        self.datagram_wait.take_if(|wait| wait.released != released);
        self.datagram_wait
            .get_or_insert(DatagramWait { released, next_check: None, checks: 0 })
            .checks
            < MOST_CHECKS
    }

    /// Returns whether datagrams have just stopped waiting for the peer.
    pub fn check_on_peer(&mut self, now: Duration) -> bool {
        let Some(wait) = self.datagram_wait.as_mut().filter(|wait| wait.checks < MOST_CHECKS)
        else {
            return false;
        };
        if wait.released != self.outbox.look() {
            self.datagram_wait = None;
            return false;
        } else if now < *wait.next_check.get_or_insert(now + CHECK_INTERVAL) {
            return false;
        }
        let identity = &self.peer.board.identity;
        let thread =
            identity.thread().filter(|_| identity.shares_ids_with(&self.home.board.identity));
        wait.checks = if thread.is_some_and(os::thread::is_suspended) {
            MOST_CHECKS
        } else {
            wait.checks + 1
        };
        wait.next_check = None;
        wait.checks == MOST_CHECKS
    }
}

/// Compares two counts of frames, which wrap.
pub fn has_reached(count: u32, mark: u32) -> bool {
    count.wrapping_sub(mark) as i32 >= 0
}
