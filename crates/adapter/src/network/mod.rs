//! The network path: RoCEv2 to other hosts.
//!
//! A connected queue pair has a [`Flow`]. The flows to one host share a congestion window, and
//! wait their turn when it is full. Packets gather in the transmitter until the adapter's lock is
//! let go, so that a batch costs one system call.

mod flow;
mod intake;

pub use flow::Flow;

use crate::capture::check;
use crate::daemon::Daemon;
use crate::home::Home;
use crate::routes::Known;
use crate::{Error, Result};
use flow::RemoteHost;
use os::udp::{Receiver, SourcePort, Transmitter};
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use transport::{Packet, Path, Spans};
use wire::capture::Framing;
use wire::packet::Header;
use wire::roce::{Envelope, source_port};
use wire::{Address, Counter, Gid, Mtu, Qpn};

/// What a datagram of the largest MTU takes of a socket's buffer.
const BUFFERED_PACKET_BYTES: usize = 8448;
/// Bounds on the largest congestion window, in packets.
const WINDOWS: (usize, usize) = (32, 512);

pub struct Network {
    home: &'static Home,
    transmitter: Transmitter,
    /// Whether the transmitter holds something that must not wait for the next poll.
    urgent: bool,
    /// An ACK that waits to leave behind the program's answer, which is expected at once.
    owed: Option<(SourcePort, Envelope, Header)>,
    /// Absent while its packets are being delivered.
    receiver: Option<Receiver>,
    /// Since when packets have been held back for want of a receive.
    held_since: Option<Duration>,
    /// During a bulk stream, when to look at the socket again.
    next_look: Option<Duration>,
    /// Payload taken since the socket was last found empty.
    streamed: u64,
    /// The meter that counts all arrivals.
    meter: u16,
    hosts: Vec<RemoteHost>,
    host_at: FxHashMap<Gid, usize>,
    /// The hosts for which queue pairs are waiting.
    crowded: Vec<usize>,
    largest_window: u32,
}

impl Network {
    pub fn new(
        home: &'static Home,
        daemon: &Daemon,
        interface: u32,
        socket: Arc<OwnedFd>,
    ) -> Result<Self> {
        let receiver = Receiver::new(socket);
        // The peer's buffer is unknown, but hosts that work together tend to be set up alike.
        let largest_window =
            (receiver.capacity() / BUFFERED_PACKET_BYTES).clamp(WINDOWS.0, WINDOWS.1);
        Ok(Self {
            home,
            transmitter: Transmitter::new(interface),
            urgent: false,
            owed: None,
            receiver: Some(receiver),
            held_since: None,
            next_look: None,
            streamed: 0,
            meter: daemon.route(Address { port: 1, ..Address::default() })?.meter,
            hosts: Vec::new(),
            host_at: FxHashMap::default(),
            crowded: Vec::new(),
            largest_window: largest_window as u32,
        })
    }

    /// Queues a UD packet. Without a flow label, all of a queue pair's have one source port.
    pub fn send_datagram(&mut self, known: &Known, path: &Path, packet: &Packet<'_>) {
        let qpn = packet.header.source;
        match self.address(known, path, (qpn, qpn)) {
            Ok((port, envelope)) => self.send((&port, &envelope), packet),
            Err(_) => self.home.count(Counter::SendFailure),
        }
        self.urgent = true;
        self.end_moderation();
    }

    /// What comes next may be an answer, which must not wait.
    fn end_moderation(&mut self) {
        (self.next_look, self.streamed) = (None, 0);
    }

    #[inline(always)]
    pub fn flush_if_urgent(&mut self) {
        if self.urgent {
            self.pay_ack();
            self.flush();
        }
    }

    fn owe_ack(&mut self, port: &SourcePort, envelope: &Envelope, header: &Header) {
        self.pay_ack();
        self.home.ledger.owed_ack.note(envelope, header);
        self.owed = Some((port.clone(), *envelope, *header));
    }

    /// Sends the owed ACK, if there is one, after all that is queued.
    fn pay_ack(&mut self) {
        if let Some((port, envelope, ref header)) = self.owed.take() {
            let packet = Packet {
                header,
                mtu: Mtu::B256,
                payload: &[],
                length: 0,
                datagram: None,
                lent_under: None,
            };
            self.send((&port, &envelope), &packet);
            self.flush();
            self.home.ledger.owed_ack.clear();
        }
    }

    #[inline(never)]
    fn flush(&mut self) {
        self.urgent = false;
        self.transmitter.flush();
        if let Some((failures, envelope, errno)) = self.transmitter.take_failures() {
            self.home.ledger.counter(Counter::SendFailure).add(failures);
            let subject = format!("packets to {} are lost", envelope.destination.to_ip());
            crate::report(&subject, Error::from_system("send them")(errno));
        }
    }

    fn address(
        &mut self,
        known: &Known,
        path: &Path,
        (local, remote): (Qpn, Qpn),
    ) -> rustix::io::Result<(SourcePort, Envelope)> {
        let port = self.transmitter.source_port(source_port(path.flow_label, local, remote))?;
        let envelope = known.envelope(path, port.number());
        Ok((port, envelope))
    }

    /// Cuts a packet at its MTU, and queues the pieces.
    #[inline]
    fn send(&mut self, way: (&SourcePort, &Envelope), packet: &Packet<'_>) {
        let (memory, count) = (self.home.memory, packet.mtu.packets(packet.length));
        let mut rest: Spans = packet.payload.iter().copied().collect();
        let mut headers = [0; Header::MAX_LENGTH];
        self.transmitter.reserve(count as usize, packet.length as usize);
        for index in 0..count {
            let length = packet.mtu.bytes().min(packet.length - index * packet.mtu.bytes());
            let padding = length.next_multiple_of(4) - length;
            let header = Header { padding: padding as u8, ..packet.header.piece(index, count) };
            let start = header.emit(&mut headers);
            let (end, spans) = (start + length as usize, take_front(&mut rest, length));
            self.transmitter.push(way, header.destination, end + padding as usize, |room| {
                room[..start].copy_from_slice(&headers[..start]);
                memory.gather(&spans, &mut room[start..end]);
                room[end..].fill(0);
                if let Some(capture) = &self.home.capture {
                    check(capture.record(&Framing::Roce(*way.1), &header, &room[start..end]));
                }
            });
        }
    }
}

/// Removes the first `length` bytes from `spans`, and returns them.
#[inline]
fn take_front(spans: &mut Spans, mut length: u32) -> Spans {
    let mut front = Spans::new();
    while length > 0 {
        let (span, part) = (spans[0], spans[0].length.min(length));
        front.push(span.part(0..part));
        if part == span.length {
            spans.remove(0);
        } else {
            spans[0] = span.part(part..span.length);
        }
        length -= part;
    }
    front
}
