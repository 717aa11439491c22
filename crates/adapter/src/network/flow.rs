//! A connected queue pair's traffic to another host, under that host's congestion window.

use super::Network;
use crate::carrier::meter;
use crate::device::State;
use crate::paths::Paths;
use crate::queue_pairs::Qp;
use crate::resources::Resources;
use crate::routes::Known;
use crate::{Error, Result};
use os::thread::now;
use os::udp::SourcePort;
use protocol::Reach;
use std::collections::VecDeque;
use std::time::Duration;
use transport::{Carrier, CongestionWindow, Feedback, Packet, Patience, QueuePair};
use wire::packet::{Operation, Syndrome};
use wire::roce::Envelope;
use wire::{Mtu, Qpn};

/// A long message asks for an acknowledgement at least this often.
const BURST_BYTES: u32 = 64 << 10;
/// Nothing paces a read's response, so a long read is asked for in parts of at most this.
const READ_BYTES: u32 = 256 << 10;
/// With this many packets in flight an acknowledgement is on its way, so more can wait for it,
/// or for the program's next poll, and leave together.
const DEEP: u32 = 8;
/// A program that sent a request this soon after the last ACK is expected to do so again. The next
/// ACK then waits for that request, since a system call of its own would delay it.
const PROMPT: Duration = Duration::from_micros(30);
/// The window of a queue pair whose peer has gone silent, and may be dead.
const PROBING_WINDOW: u32 = 2;
/// The window of one that would wait for a dead peer for ever.
const UNTIMED_WINDOW: u32 = 32;

pub(super) struct RemoteHost {
    window: CongestionWindow,
    waiting: VecDeque<Qpn>,
}

pub struct Flow {
    port: SourcePort,
    envelope: Envelope,
    host: usize,
    /// The queue pair's packets in flight, and how many of them the host's window counts.
    in_flight: u32,
    counted: u32,
    /// Its peer has stopped answering.
    silent: bool,
    /// It is in the host's line, or has just come to the front.
    waiting: bool,
    has_turn: bool,
    /// When the program's thread last made an ACK, and whether a request followed the one before.
    acked_at: Option<Duration>,
    answers: bool,
}

impl Flow {
    /// Whether `envelope` is that of a packet from the peer.
    #[inline]
    pub fn leads_back(known: &Known, envelope: &Envelope) -> bool {
        known.route.reach == Reach::Network
            && known.route.gids == Some((envelope.destination, envelope.source))
    }
}

impl Network {
    pub fn patience(&self, flow: &Flow) -> Patience {
        Patience::ProbeAfter(self.hosts[flow.host].window.probe_delay())
    }

    /// Tells the host's window what has become of the queue pair's packets.
    fn settle(&mut self, flow: &mut Flow, qp: &mut QueuePair) {
        let mut feedback = qp.take_feedback();
        if flow.silent && !feedback.lost && feedback.acknowledged > PROBING_WINDOW {
            // More has arrived than was sent again.
            self.hosts[flow.host].window.pardon();
        }
        // One dead queue pair must not shrink the window again and again.
        feedback.silent &= !flow.silent;
        flow.silent = feedback.silent || flow.silent && feedback.acknowledged == 0;
        flow.in_flight = qp.in_flight();
        let landed = flow.counted.saturating_sub(flow.in_flight);
        if landed > 0 || feedback != Feedback::default() {
            flow.counted -= landed;
            self.hosts[flow.host].window.land(landed, feedback, now());
        }
    }
}

impl Paths {
    /// Gives a queue pair a flow if, and only if, its route leads to the network.
    pub fn follow_route(&mut self, qp: &mut Qp) -> Result {
        let Some(network) = &mut self.network else { return Ok(()) };
        let way = qp.path.map(|path| (self.routes.get(&path, &self.daemon), path));
        let way = way.filter(|(known, _)| known.route.reach == Reach::Network);
        let is_current = |flow: &Flow| {
            way.is_some_and(|(known, path)| {
                known.envelope(&path, flow.port.number()) == flow.envelope
            })
        };
        if let Some(flow) = qp.flow.take_if(|flow| !is_current(flow)) {
            network.hosts[flow.host].window.land(flow.counted, Feedback::default(), now());
        }
        let (Some((known, path)), None) = (way, &qp.flow) else { return Ok(()) };
        let ends = (qp.core.number(), qp.core.attributes().dest_qp);
        let (port, envelope) =
            network.address(known, &path, ends).map_err(Error::from_system("open a UDP socket"))?;
        let host = *network.host_at.entry(envelope.destination).or_insert_with(|| {
            let window = CongestionWindow::new(network.largest_window);
            network.hosts.push(RemoteHost { window, waiting: VecDeque::new() });
            network.hosts.len() - 1
        });
        qp.flow = Some(Box::new(Flow {
            port,
            envelope,
            host,
            in_flight: 0,
            counted: 0,
            silent: false,
            waiting: false,
            has_turn: false,
            acked_at: None,
            answers: false,
        }));
        Ok(())
    }
}

struct FlowCarrier<'a> {
    network: &'a mut Network,
    flow: &'a mut Flow,
    known: &'a Known,
    /// A window of its own, for a queue pair that must not hold up the others.
    own_window: Option<u32>,
    on_engine: bool,
    has_turn: bool,
}

impl Carrier for FlowCarrier<'_> {
    fn burst(&self, mtu: Mtu) -> u32 {
        mtu.packets(BURST_BYTES)
    }

    fn read_burst(&self, mtu: Mtu) -> u32 {
        mtu.packets(READ_BYTES).min(self.network.largest_window / 2)
    }

    fn window(&self) -> u32 {
        let host = &self.network.hosts[self.flow.host];
        match self.own_window {
            Some(size) => size.saturating_sub(self.flow.in_flight),
            None if host.waiting.is_empty() || self.has_turn => host.window.room(),
            None => 0,
        }
    }

    fn launched(&mut self, packets: u32) {
        self.flow.in_flight += packets;
        if self.own_window.is_none() {
            self.flow.counted += packets;
            self.network.hosts[self.flow.host].window.launch(packets, now);
        }
    }

    #[inline]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let (header, Flow { port, envelope, in_flight, acked_at, answers, .. }) =
            (packet.header, &mut *self.flow);
        let is_ack = header.operation == Operation::Acknowledge && header.syndrome == Syndrome::Ack;
        let mut can_wait = false;
        if is_ack && !self.on_engine {
            can_wait = std::mem::take(answers);
            *acked_at = Some(now());
        } else if !header.operation.is_response() {
            *answers |= acked_at.take().is_some_and(|time| now() < time + PROMPT);
            self.network.end_moderation();
        }
        if can_wait {
            self.network.owe_ack(port, envelope, header);
        } else {
            self.network.send((port, envelope), packet);
            self.network.urgent |= *in_flight < DEEP || header.operation.is_response();
        }
        meter(self.network.home, self.known, packet.mtu, packet.length);
        true
    }
}

impl Paths {
    /// Sends what a queue pair with a flow has due, or puts it in line.
    #[inline(never)]
    pub fn transmit_flow(&mut self, qp: &mut Qp, resources: &mut Resources) {
        let (Some(network), Some(flow), Some(path)) = (&mut self.network, &mut qp.flow, &qp.path)
        else {
            return;
        };
        network.settle(flow, &mut qp.core);
        let has_turn = std::mem::take(&mut flow.has_turn);
        if !qp.core.wants_to_transmit() {
            return;
        }
        let untimed = (qp.core.attributes().timeout == 0).then_some(UNTIMED_WINDOW);
        let own_window = if flow.silent { Some(PROBING_WINDOW) } else { untimed };
        let (known, on_engine) =
            (self.routes.get(path, &self.daemon), resources.placement.on_engine);
        let finished = qp.core.transmit(
            resources,
            &mut FlowCarrier { network, flow, known, own_window, has_turn, on_engine },
        );
        // A faulty request may have flushed the rest.
        network.settle(flow, &mut qp.core);
        if !finished && own_window.is_none() && !std::mem::replace(&mut flow.waiting, true) {
            network.hosts[flow.host].waiting.push_back(qp.core.number());
            if !network.crowded.contains(&flow.host) {
                network.crowded.push(flow.host);
            }
        }
    }
}

impl State {
    /// Gives the room in each host's window to the queue pairs that wait for it, in turn.
    pub(super) fn resume_flows(&mut self) -> bool {
        let mut resumed = false;
        while let Some(qpn) = self.paths.network.as_mut().and_then(|network| network.next_in_line())
        {
            if let Some(flow) = self.qps.get(qpn).and_then(|qp| qp.flow.as_mut()) {
                (flow.waiting, flow.has_turn) = (false, true);
                self.serve_qp(qpn);
            }
            resumed = true;
        }
        resumed
    }
}

impl Network {
    fn next_in_line(&mut self) -> Option<Qpn> {
        self.crowded.retain(|&host| !self.hosts[host].waiting.is_empty());
        let host = self.crowded.iter().find(|&&host| self.hosts[host].window.room() > 0)?;
        self.hosts[*host].waiting.pop_front()
    }
}
