//! Checks what arrives from the network, and delivers it. None of it is trusted.

use crate::accounts::Accounts;
use crate::capture::check;
use device::{Delivery, Sink};
use os::thread::now;
use os::udp::Receiver;
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use transport::{Arrival, Origin, Payload, SourceTag};
use wire::packet::{Header, Service};
use wire::roce::Envelope;
use wire::{Counter, Gid, Qpn};

/// A receiver that has caught up with this much payload lets more gather, as a NIC moderates its
/// interrupts. Fewer acknowledgements then cost the sender less.
const BULK_BYTES: u64 = 32 << 10;
const MODERATION: Duration = Duration::from_micros(40);

pub struct Intake {
    receiver: Receiver,
    meter: u16,
    /// The tag of each pair of source and destination that a queue pair has been connected with.
    sources: FxHashMap<(Gid, Gid), SourceTag>,
    /// During a bulk stream, when to look at the socket again.
    next_look: Option<Duration>,
    /// Payload taken since the socket was last found empty.
    streamed: u64,
}

impl Intake {
    pub fn new(socket: Arc<OwnedFd>, meter: u16) -> Self {
        Self {
            receiver: Receiver::new(socket),
            meter,
            sources: FxHashMap::default(),
            next_look: None,
            streamed: 0,
        }
    }

    /// How many bytes the kernel may hold for us.
    pub fn capacity(&self) -> usize {
        self.receiver.capacity()
    }

    pub fn expect(&mut self, source: Gid, destination: Gid) -> SourceTag {
        let next = SourceTag::network(self.sources.len() as u32);
        *self.sources.entry((source, destination)).or_insert(next)
    }

    /// What comes next may be an answer, which must not wait.
    pub fn end_moderation(&mut self) {
        (self.next_look, self.streamed) = (None, 0);
    }

    /// Returns whether the receiver has a packet.
    fn look(&mut self) -> bool {
        if self.next_look.is_some_and(|due| now() < due) {
            return false;
        }
        let found = self.receiver.fill();
        let was_bulk = !found && std::mem::take(&mut self.streamed) >= BULK_BYTES;
        self.next_look = was_bulk.then(|| now() + MODERATION);
        found
    }

    pub fn receive(
        &mut self,
        port_is_active: bool,
        accounts: &mut Accounts,
        sink: &mut impl Sink,
    ) -> bool {
        if !self.look() {
            return false;
        }
        let (mut packets, mut bytes) = (0, 0);
        // Senders count identifications up, from 0 in each train or on from the last packet.
        let (mut guess, mut train_source) = (0, None);
        while let Some((envelope, packet)) = self.receiver.front() {
            let (parsed, home) = (envelope.parse(guess, packet), accounts.home);
            let identification = parsed.as_ref().map_or(guess, |parsed| parsed.0);
            match parsed {
                Ok((_, ref header, payload)) => {
                    let find =
                        || self.sources.get(&(envelope.source, envelope.destination)).copied();
                    let source =
                        *train_source.get_or_insert_with(|| find().unwrap_or(SourceTag::STRANGER));
                    let delivery = match port_is_active {
                        true => deliver(
                            (envelope, source),
                            header,
                            &packet[payload.clone()],
                            packet.len(),
                            sink,
                        ),
                        false => Err(Counter::NoRoute),
                    };
                    if delivery.map_err(|counter| accounts.count(counter)) == Ok(Delivery::Later) {
                        break;
                    }
                    (packets, bytes) = (packets + 1, bytes + payload.len() as u32);
                    guess = identification.wrapping_add(1);
                }
                Err(counter) => accounts.count(counter),
            }
            if let Some(capture) = &home.capture {
                check(home, capture.record_datagram(envelope, identification, packet));
            }
            if self.receiver.advance() {
                (guess, train_source) = (0, None);
            }
        }
        accounts.note_returned(self.meter, packets, bytes);
        self.streamed += u64::from(bytes);
        true
    }
}

/// `length` is that of the whole packet.
#[inline(always)]
fn deliver(
    (envelope, source): (&Envelope, SourceTag),
    header: &Header,
    payload: &[u8],
    length: usize,
    sink: &mut impl Sink,
) -> Result<Delivery, Counter> {
    let arrival = Arrival::connected(header, Payload::Carried(payload), (source, None));
    if header.service != Service::Ud {
        return Ok(sink.deliver(&arrival));
    }
    let origin = Origin {
        service_level: wire::quirks::roce_service_level(envelope.destination),
        ..arrival.origin
    };
    let grh = envelope.grh(length).to_ip_bytes();
    let arrival = Arrival { source: SourceTag::of_port(1), origin, grh: Some(&grh), ..arrival };
    match (envelope.destination.is_multicast(), header.destination == Qpn::MULTICAST) {
        (true, true) => Ok(sink.deliver_to_group(envelope.destination, &arrival)),
        (false, false) => Ok(deliver_datagram(&arrival, sink)),
        _ => Err(Counter::Malformed),
    }
}

#[inline(never)]
fn deliver_datagram(arrival: &Arrival<'_>, sink: &mut impl Sink) -> Delivery {
    sink.deliver(arrival)
}
