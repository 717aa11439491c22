//! Cuts packets at the MTU, and gathers them for the kernel.

use crate::capture::check;
use crate::home::Home;
use crate::routes::CachedRoute;
use device::Error;
use os::udp::{SourcePort, Transmitter};
use pinning::ProgramMemory;
use protocol::Lane;
use transport::{Packet, Path, Span, Spans};
use wire::capture::Framing;
use wire::packet::Header;
use wire::roce::{Envelope, source_port};
use wire::{Counter, Mtu, Qpn};

pub struct Outlet {
    home: &'static Home,
    memory: ProgramMemory,
    lane: Lane,
    transmitter: Transmitter,
    /// Whether the transmitter holds something that must not wait for the next poll.
    pub is_urgent: bool,
    /// An ACK that waits to leave behind the program's answer, which is expected at once.
    owed: Option<(SourcePort, Envelope, Header)>,
}

impl Outlet {
    pub fn new(home: &'static Home, lane: Lane, interface: u32) -> Self {
        Self {
            home,
            memory: home.memory.another(),
            lane,
            transmitter: Transmitter::new(interface),
            is_urgent: false,
            owed: None,
        }
    }

    pub fn address(
        &mut self,
        route: &CachedRoute,
        path: &Path,
        (local, remote): (Qpn, Qpn),
    ) -> rustix::io::Result<(SourcePort, Envelope)> {
        let port = self.transmitter.source_port(source_port(path.flow_label, local, remote))?;
        let envelope = route.envelope(path, port.number());
        Ok((port, envelope))
    }

    /// Queues a UD packet. Without a flow label, all of a queue pair's have one source port.
    pub fn send_datagram(&mut self, route: &CachedRoute, path: &Path, packet: &Packet<'_>) {
        let qpn = packet.header.source;
        match self.address(route, path, (qpn, qpn)) {
            Ok((port, envelope)) => self.send((&port, &envelope), packet),
            Err(errno) => self.lose(
                1,
                &route.envelope(path, 0),
                &Error::from_system("open a UDP socket")(errno),
            ),
        }
        self.is_urgent = true;
    }

    #[inline]
    pub fn send(&mut self, way: (&SourcePort, &Envelope), packet: &Packet<'_>) {
        let (home, count) = (self.home, packet.mtu.packets(packet.length));
        let mut headers = [0; Header::MAX_LENGTH];
        self.transmitter.reserve(count as usize, packet.length as usize);
        for index in 0..count {
            let offset = index * packet.mtu.bytes();
            let length = packet.mtu.bytes().min(packet.length - offset);
            let padding = length.next_multiple_of(4) - length;
            let header = Header { padding: padding as u8, ..packet.header.piece(index, count) };
            let start = header.emit(&mut headers);
            let (end, mut spans) = (start + length as usize, Spans::new());
            spans.extend(Span::parts(packet.payload, offset..offset + length));
            self.transmitter.push(way, header.destination, end + padding as usize, |room| {
                room[..start].copy_from_slice(&headers[..start]);
                self.memory.gather(&spans, &mut room[start..end]);
                room[end..].fill(0);
                if let Some(capture) = &home.capture {
                    check(home, capture.record(&Framing::Roce(*way.1), &header, &room[start..end]));
                }
            });
        }
    }

    pub fn owe_ack(&mut self, port: &SourcePort, envelope: &Envelope, header: &Header) {
        self.pay_ack();
        self.home.ledger.owed_ack.note(envelope, header);
        self.owed = Some((port.clone(), *envelope, *header));
    }

    /// Sends the owed ACK, if there is one, after all that is queued.
    pub fn pay_ack(&mut self) {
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

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.owed.is_some()
    }

    #[inline(never)]
    pub fn flush(&mut self) {
        self.is_urgent = false;
        self.transmitter.flush();
        if let Some((failures, envelope, errno)) = self.transmitter.take_failures() {
            self.lose(failures, &envelope, &Error::from_system("send them")(errno));
        }
    }

    #[cold]
    fn lose(&self, packets: u64, envelope: &Envelope, error: &Error) {
        self.home.ledger.counter(self.lane, Counter::SendFailure).add(packets);
        (self.home.report)(&format!(
            "packets to {} are lost: {error}",
            envelope.destination.to_ip()
        ));
    }
}
