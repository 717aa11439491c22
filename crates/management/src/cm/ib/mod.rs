//! InfiniBand's connection protocol (IBTA volume 1, sections 12.9 and 12.11).
//!
//! ```text
//!  active                                  passive
//!  RequestSent     ── Request ──────────►  RequestReceived
//!  ReplyReceived   ◄─ Reply ─────────────  ReplySent
//!  Established     ── ReadyToUse ───────►  Established
//!  DisconnectSent  ── DisconnectRequest ►  DisconnectReceived
//!  TimeWait        ◄─ DisconnectReply ───  TimeWait
//! ```
//!
//! A message that needs an answer is sent again until it has one. A duplicate is answered with
//! the last message again, or with a receipt while the program is still making up its mind.

mod exchange;
mod receive;
mod send;

pub(super) use exchange::{Exchange, Offer, Opening, State};

use super::rdma::Handle;
use super::{Datagram, Path};
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};
use wire::cm::{CommId, LookupReply, LookupRequest, Message, Reject, Reply, Request, TimeCode};
use wire::{Gid, Qpn};

/// How long a peer may take to answer (4.3 s) and how often it is asked again, as in Linux.
const RESPONSE_TIME: TimeCode = TimeCode(20);
const MAX_RETRIES: u8 = 15;
/// What a receipt asks the peer to wait (69 s).
const SERVICE_TIME: TimeCode = TimeCode(24);
/// The longest that the adapter takes to acknowledge a packet (134 ms).
const ACK_DELAY: TimeCode = TimeCode(15);

/// What the protocol tells the layer above about an exchange.
pub(super) enum Indication {
    /// A new exchange, which must be adopted, refused or forgotten.
    Requested(Request),
    /// The same for a lookup.
    LookupRequested(LookupRequest),
    Replied(Reply),
    LookupReplied(LookupReply),
    Rejected(Reject),
    Established,
    Disconnected,
    /// The peer has not answered, in this state.
    TimedOut(State),
    /// No packet of the connection can still be on its way.
    TimeWaitOver,
}

pub(super) struct Report {
    pub id: CommId,
    pub owner: Option<Handle>,
    pub indication: Indication,
}

/// Every connection and lookup in progress.
pub(super) struct Protocol {
    exchanges: FxHashMap<CommId, Exchange>,
    /// Passive exchanges by the peer's name for them, to recognise duplicates.
    by_peer_id: HashMap<(Gid, CommId), CommId>,
    /// Live connections by the peer's QP, to recognise stale ones.
    by_peer_qp: HashMap<(Gid, Qpn), CommId>,
    deadlines: BTreeSet<(Instant, CommId)>,
    outbox: VecDeque<Datagram>,
    random: fastrand::Rng,
    now: Instant,
}

impl Protocol {
    pub fn new(now: Instant, random: fastrand::Rng) -> Self {
        Self {
            exchanges: FxHashMap::default(),
            by_peer_id: HashMap::new(),
            by_peer_qp: HashMap::new(),
            deadlines: BTreeSet::new(),
            outbox: VecDeque::new(),
            random,
            now,
        }
    }

    pub fn get(&self, id: CommId) -> Option<&Exchange> {
        self.exchanges.get(&id)
    }

    /// Whether exchange `id` is still new: its peer may have given it up.
    pub fn awaits_adoption(&self, id: CommId) -> bool {
        self.get(id).is_some_and(|exchange| {
            exchange.owner.is_none()
                && matches!(exchange.state, State::RequestReceived | State::LookupReceived)
        })
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn next_datagram(&mut self) -> Option<Datagram> {
        self.outbox.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Moves the clock and runs timers until one has something to report.
    pub fn advance(&mut self, now: Instant) -> Option<Report> {
        self.now = now;
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            let exchange = self.exchange(id);
            let (owner, state) = (exchange.owner, exchange.state);
            let indication = match state {
                State::TimeWait => Indication::TimeWaitOver,
                State::LookupAnswered => {
                    self.forget(id);
                    continue;
                }
                _ if exchange.retries_left > 0 => {
                    exchange.retries_left -= 1;
                    let patience = exchange.patience;
                    self.repeat(id);
                    self.set_timer(id, Some(patience));
                    continue;
                }
                _ => Indication::TimedOut(state),
            };
            match state {
                State::DisconnectSent => self.enter_time_wait(id),
                _ => self.forget(id),
            }
            return Some(Report { id, owner, indication });
        }
        None
    }

    /// Drops an exchange without a word to the peer.
    pub fn forget(&mut self, id: CommId) {
        self.set_timer(id, None);
        self.release_peer_qp(id);
        let exchange = self.exchanges.remove(&id).expect("the exchange exists");
        let key = (exchange.path.dgid, exchange.remote_id);
        if self.by_peer_id.get(&key) == Some(&id) {
            self.by_peer_id.remove(&key);
        }
    }

    fn exchange(&mut self, id: CommId) -> &mut Exchange {
        self.exchanges.get_mut(&id).expect("the exchange exists")
    }

    fn unused_id(&mut self) -> CommId {
        loop {
            let id = CommId(self.random.u32(1..));
            if !self.exchanges.contains_key(&id) {
                return id;
            }
        }
    }

    fn set_timer(&mut self, id: CommId, wait: Option<Duration>) {
        let deadline = wait.map(|wait| self.now + wait);
        if let Some(old) = std::mem::replace(&mut self.exchange(id).deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    /// Enters `state` and stops the timer.
    fn enter(&mut self, id: CommId, state: State) {
        self.exchange(id).state = state;
        self.set_timer(id, None);
    }

    fn enter_time_wait(&mut self, id: CommId) {
        self.release_peer_qp(id);
        let exchange = self.exchange(id);
        exchange.state = State::TimeWait;
        // Only a rejection can still be asked for, and thousands of exchanges may be waiting.
        exchange.last_sent.take_if(|message| !matches!(**message, Message::Reject(_)));
        let wait = exchange.ack_timeout().duration();
        self.set_timer(id, Some(wait));
    }

    fn release_peer_qp(&mut self, id: CommId) {
        let exchange = self.exchange(id);
        let key = (exchange.path.dgid, exchange.remote.qpn);
        if self.by_peer_qp.get(&key) == Some(&id) {
            self.by_peer_qp.remove(&key);
        }
    }

    /// Sends a message and keeps it, in case it is lost.
    fn send(&mut self, id: CommId, message: impl Into<Message>) {
        let exchange = self.exchange(id);
        exchange.last_sent = Some(Box::new(message.into()));
        self.repeat(id);
    }

    /// Sends a message that must be answered.
    fn ask(&mut self, id: CommId, state: State, message: impl Into<Message>) {
        let exchange = self.exchange(id);
        exchange.state = state;
        exchange.retries_left = exchange.max_retries;
        exchange.patience = exchange.response_time.duration();
        let patience = exchange.patience;
        self.send(id, message);
        self.set_timer(id, Some(patience));
    }

    fn repeat(&mut self, id: CommId) {
        let Exchange { path, transaction, last_sent, .. } = &self.exchanges[&id];
        let datagram =
            |message: &Message| Datagram { path: *path, mad: message.emit(*transaction) };
        self.outbox.extend(last_sent.as_deref().map(datagram));
    }

    /// Sends a message that belongs to no exchange's own sequence.
    fn send_once(&mut self, path: Path, transaction: u64, message: impl Into<Message>) {
        self.outbox.push_back(Datagram { path, mad: message.into().emit(transaction) });
    }
}
