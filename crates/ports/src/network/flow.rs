//! A connected queue pair's traffic to another host, under that host's congestion window.

use super::intake::Intake;
use super::outlet::Outlet;
use crate::accounts::Accounts;
use crate::routes::CachedRoute;
use os::thread::now;
use os::udp::SourcePort;
use std::collections::VecDeque;
use std::time::Duration;
use transport::{Carrier, CongestionWindow, Feedback, Packet, Path, QueuePair};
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

pub struct RemoteHost {
    pub window: CongestionWindow,
    /// Queue pairs that wait for room in the window, longest first.
    pub line: VecDeque<Qpn>,
}

impl RemoteHost {
    pub fn new(largest_window: u32) -> Self {
        Self { window: CongestionWindow::new(largest_window), line: VecDeque::new() }
    }
}

pub struct Flow {
    port: SourcePort,
    envelope: Envelope,
    pub(super) host: usize,
    meter: u16,
    /// The queue pair's packets in flight, and how many of them the host's window counts.
    in_flight: u32,
    counted: u32,
    /// Its peer has stopped answering.
    silent: bool,
    pub(super) is_in_line: bool,
    /// When the program's thread last made an ACK, and whether a request followed the one before.
    acked_at: Option<Duration>,
    answers: bool,
}

impl Flow {
    pub(super) fn new((port, envelope): (SourcePort, Envelope), host: usize, meter: u16) -> Self {
        Self {
            port,
            envelope,
            host,
            meter,
            in_flight: 0,
            counted: 0,
            silent: false,
            is_in_line: false,
            acked_at: None,
            answers: false,
        }
    }

    pub(super) fn close(self, host: &mut RemoteHost) {
        host.window.land(self.counted, Feedback::default(), now());
    }

    /// Whether it goes this way.
    pub fn follows(&self, route: &CachedRoute, path: &Path) -> bool {
        route.envelope(path, self.port.number()) == self.envelope
    }

    /// A window of its own, for a queue pair that must not hold up the others.
    pub(super) fn own_window(&self, qp: &QueuePair) -> Option<u32> {
        let untimed = (qp.attributes().timeout == 0).then_some(UNTIMED_WINDOW);
        if self.silent { Some(PROBING_WINDOW) } else { untimed }
    }

    /// Tells the host's window what has become of the queue pair's packets.
    pub(super) fn settle(&mut self, host: &mut RemoteHost, qp: &mut QueuePair) {
        let mut feedback = qp.take_feedback();
        if self.silent && !feedback.lost && feedback.acknowledged > PROBING_WINDOW {
            // More has arrived than was sent again.
            host.window.pardon();
        }
        // One dead queue pair must not shrink the window again and again.
        feedback.silent &= !self.silent;
        self.silent = feedback.silent || self.silent && feedback.acknowledged == 0;
        self.in_flight = qp.in_flight();
        let landed = self.counted.saturating_sub(self.in_flight);
        if landed > 0 || feedback != Feedback::default() {
            self.counted -= landed;
            host.window.land(landed, feedback, now());
        }
    }
}

pub(super) struct FlowCarrier<'a> {
    pub outlet: &'a mut Outlet,
    pub intake: &'a mut Intake,
    pub accounts: &'a mut Accounts,
    pub flow: &'a mut Flow,
    pub host: &'a mut RemoteHost,
    pub largest_window: u32,
    pub own_window: Option<u32>,
    pub is_unattended: bool,
    pub has_turn: bool,
}

impl Carrier for FlowCarrier<'_> {
    fn burst(&mut self, mtu: Mtu) -> u32 {
        mtu.packets(BURST_BYTES)
    }

    fn read_burst(&self, mtu: Mtu) -> u32 {
        mtu.packets(READ_BYTES).min(self.largest_window / 2)
    }

    fn window(&self) -> u32 {
        match self.own_window {
            Some(size) => size.saturating_sub(self.flow.in_flight),
            None if self.host.line.is_empty() || self.has_turn => self.host.window.room(),
            None => 0,
        }
    }

    fn launched(&mut self, packets: u32) {
        self.flow.in_flight += packets;
        if self.own_window.is_none() {
            self.flow.counted += packets;
            self.host.window.launch(packets, now);
        }
    }

    #[inline]
    fn send(&mut self, packet: &Packet<'_>) -> bool {
        let (header, Flow { port, envelope, in_flight, acked_at, answers, .. }) =
            (packet.header, &mut *self.flow);
        let is_ack = header.operation == Operation::Acknowledge && header.syndrome == Syndrome::Ack;
        let mut can_wait = false;
        if is_ack && !self.is_unattended {
            can_wait = std::mem::take(answers);
            *acked_at = Some(now());
        } else if !header.operation.is_response() {
            *answers |= acked_at.take().is_some_and(|time| now() < time + PROMPT);
            self.intake.end_moderation();
        }
        if can_wait {
            self.outlet.owe_ack(port, envelope, header);
        } else {
            self.outlet.send((port, envelope), packet);
            self.outlet.is_urgent |= *in_flight < DEEP || header.operation.is_response();
        }
        self.accounts.note_sent(self.flow.meter, packet.mtu, packet.length);
        true
    }
}
