//! Linux's MAD layer: which agent gets a MAD, and what happens while one waits for an answer.

use super::agents::{Agent, AgentId, Agents};
use super::rmpp::{Receiver, Sender, segment_size};
use crate::subnet::{Mad, Subnet, Unsendable};
use rustc_hash::FxHashMap;
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};
use wire::mad::rmpp::RmppHeader;
use wire::mad::{MadHeader, Method, Status};

/// The longest that an RMPP sender waits for an ACK.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a half-received message is kept after its last segment.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(40);

/// How long to wait for a response, and how often to ask again. A zero timeout expects none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patience {
    pub timeout: Duration,
    pub retries: u32,
}

/// What an agent is given.
pub enum Delivery {
    Received(Mad),
    /// One of its own MADs, to which nothing came back.
    TimedOut(Mad, Patience),
}

/// One direction of a transaction, at one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Key {
    agent: AgentId,
    transaction: u64,
    class: u8,
    is_response: bool,
    outgoing: bool,
}

impl Key {
    fn new(agent: AgentId, header: &MadHeader, outgoing: bool) -> Self {
        let (transaction, class) = (header.transaction_id.get(), header.class.0);
        Self { agent, transaction, class, is_response: header.method.is_response(), outgoing }
    }

    /// The outgoing transfer that a response, or an RMPP ACK, with this key is about.
    fn answered(self) -> Self {
        Self { is_response: !self.is_response, outgoing: true, ..self }
    }
}

struct Outgoing {
    mad: Mad,
    patience: Patience,
    retries_left: u32,
    segments: Option<Sender>,
}

enum Transfer {
    Outgoing(Outgoing),
    Incoming(Receiver),
}

#[derive(Default)]
pub struct Dispatcher {
    pub agents: Agents,
    transfers: FxHashMap<Key, (Instant, Transfer)>,
    deadlines: BTreeSet<(Instant, Key)>,
    deliveries: VecDeque<(AgentId, Delivery)>,
}

impl Dispatcher {
    /// Abandons the agent's transfers too.
    pub fn unregister(&mut self, agent: AgentId) {
        self.agents.remove(agent);
        self.transfers.retain(|key, _| key.agent != agent);
        self.deadlines.retain(|(_, key)| key.agent != agent);
    }

    pub fn send(
        &mut self,
        subnet: &mut Subnet,
        now: Instant,
        id: AgentId,
        mut mad: Mad,
        patience: Patience,
    ) -> Result<(), Unsendable> {
        let agent = self.agents.get(id).ok_or(Unsendable)?;
        let header = MadHeader::of_mut(&mut mad.bytes).ok_or(Unsendable)?;
        if !header.method.is_response() {
            header.transaction_id = id.stamp(header.transaction_id.get()).into();
        }
        let header = *header;
        let key = Key::new(id, &header, true);
        let is_rmpp = RmppHeader::active_in(&mad.bytes).is_some();
        let segments = match is_rmpp && agent.kernel_rmpp {
            true => Some(Sender::new(&mad.bytes).ok_or(Unsendable)?),
            false if mad.bytes.len() > segment_size(&header) => return Err(Unsendable),
            false => None,
        };
        // An agent that does RMPP itself sends many MADs in one transaction.
        if self.transfers.contains_key(&key) && (agent.kernel_rmpp || !is_rmpp) {
            return Err(Unsendable);
        }
        let mut outgoing = Outgoing { mad, patience, retries_left: patience.retries, segments };
        if agent.qp_carries(header.class) {
            transmit(subnet, &mut outgoing)?;
        }
        self.await_answer(now, key, outgoing);
        Ok(())
    }

    /// Passes on whatever has arrived in the subnet.
    pub fn receive(&mut self, subnet: &mut Subnet, now: Instant) {
        while let Some(mad) = subnet.next_arrival() {
            let header = mad.header();
            match self.agents.recipient(&mad, &header) {
                Some((id, &Agent { kernel_rmpp, .. })) => {
                    let key = Key::new(id, &header, false);
                    match RmppHeader::active_in(&mad.bytes) {
                        Some(rmpp) if kernel_rmpp => self.reassemble(subnet, now, key, mad, &rmpp),
                        rmpp => self.deliver(key, mad, rmpp.is_some()),
                    }
                }
                None if matches!(header.method, Method::GET | Method::SET) => {
                    let _ = subnet.send(mad.answered(Err(Status::BadAttribute)));
                }
                None => {}
            }
        }
    }

    pub fn next_delivery(&mut self) -> Option<(AgentId, Delivery)> {
        self.deliveries.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(due, _)| due)
    }

    pub fn expire(&mut self, subnet: &mut Subnet, now: Instant) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let Some(Transfer::Outgoing(mut outgoing)) = self.take(key) else { continue };
            if outgoing.retries_left == 0 {
                let timed_out = Delivery::TimedOut(outgoing.mad, outgoing.patience);
                self.deliveries.push_back((key.agent, timed_out));
                continue;
            }
            outgoing.retries_left -= 1;
            outgoing.segments.iter_mut().for_each(Sender::rewind);
            if self
                .agents
                .get(key.agent)
                .is_some_and(|it| it.qp_carries(outgoing.mad.header().class))
            {
                let _ = transmit(subnet, &mut outgoing);
            }
            self.await_answer(now, key, outgoing);
        }
    }

    /// A response is wanted only once, except by an agent that is collecting segments itself.
    fn deliver(&mut self, key: Key, mad: Mad, is_segment: bool) {
        if !key.is_response || self.take(key.answered()).is_some() || is_segment {
            self.deliveries.push_back((key.agent, Delivery::Received(mad)));
        }
    }

    fn reassemble(
        &mut self,
        subnet: &mut Subnet,
        now: Instant,
        key: Key,
        mad: Mad,
        rmpp: &RmppHeader,
    ) {
        match rmpp.kind {
            _ if rmpp.version != RmppHeader::VERSION => {}
            RmppHeader::DATA => {
                let mut receiver = match self.take(key) {
                    Some(Transfer::Incoming(receiver)) => receiver,
                    _ if rmpp.segment == 1 => Receiver::default(),
                    _ => return,
                };
                let progress = receiver.receive(&mad.bytes, rmpp);
                if let Some(bytes) = progress.ack {
                    let _ = subnet.send(Mad { bytes, ..mad });
                }
                match progress.message {
                    Some(bytes) => self.deliver(key, Mad { bytes, ..mad }, false),
                    None => self.keep(key, now + REASSEMBLY_TIMEOUT, Transfer::Incoming(receiver)),
                }
            }
            RmppHeader::ACK => {
                let key = key.answered();
                if let Some((_, Transfer::Outgoing(outgoing))) = self.transfers.get_mut(&key)
                    && outgoing.segments.as_mut().is_some_and(|sender| sender.acknowledge(rmpp))
                    && let Some(Transfer::Outgoing(mut outgoing)) = self.take(key)
                {
                    outgoing.retries_left = outgoing.patience.retries;
                    let _ = transmit(subnet, &mut outgoing);
                    self.await_answer(now, key, outgoing);
                }
            }
            RmppHeader::STOP | RmppHeader::ABORT => drop(self.take(key.answered())),
            _ => {}
        }
    }

    /// Keeps a MAD that has been sent, if an ACK or a response is still to come.
    fn await_answer(&mut self, now: Instant, key: Key, outgoing: Outgoing) {
        let for_response = Some(outgoing.patience.timeout).filter(|timeout| !timeout.is_zero());
        let wait = match &outgoing.segments {
            Some(sender) if !sender.is_done() => {
                for_response.into_iter().chain([ACK_TIMEOUT]).min()
            }
            _ => for_response,
        };
        if let Some(wait) = wait {
            self.keep(key, now + wait, Transfer::Outgoing(outgoing));
        }
    }

    fn keep(&mut self, key: Key, due: Instant, transfer: Transfer) {
        if let Some((earlier, _)) = self.transfers.insert(key, (due, transfer)) {
            self.deadlines.remove(&(earlier, key));
        }
        self.deadlines.insert((due, key));
    }

    fn take(&mut self, key: Key) -> Option<Transfer> {
        let (due, transfer) = self.transfers.remove(&key)?;
        self.deadlines.remove(&(due, key));
        Some(transfer)
    }
}

/// Sends the MAD, or as many of its segments as the receiver has room for.
fn transmit(subnet: &mut Subnet, outgoing: &mut Outgoing) -> Result<(), Unsendable> {
    let Some(sender) = &mut outgoing.segments else { return subnet.send(outgoing.mad.clone()) };
    while let Some(bytes) = sender.next_segment(&outgoing.mad.bytes) {
        subnet.send(Mad { bytes, ..outgoing.mad })?;
    }
    Ok(())
}
