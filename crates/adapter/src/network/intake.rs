//! Checks what arrives from the network, and delivers it. None of it is trusted.

use super::{Flow, Network};
use crate::capture::check;
use crate::device::State;
use crate::direct::intake::BEHIND;
use os::thread::now;
use os::udp::Receiver;
use protocol::PortState;
use std::time::Duration;
use transport::{Arrival, Origin, Payload};
use wire::packet::{Header, Service};
use wire::roce::Envelope;
use wire::{Counter, Qpn};

/// How long a program that is behind with its receives may hold up all arrivals.
const GRACE: Duration = Duration::from_millis(10);
/// A receiver that has caught up with this much payload lets more gather, as a NIC moderates its
/// interrupts. Fewer acknowledgements then cost the sender less.
const BULK_BYTES: u64 = 32 << 10;
const MODERATION: Duration = Duration::from_micros(40);

impl Network {
    /// Returns whether `receiver` has a packet.
    fn look(&mut self, receiver: &mut Receiver) -> bool {
        if self.next_look.is_some_and(|due| now() < due) {
            return false;
        }
        let found = receiver.fill();
        self.next_look = None;
        if !found {
            self.held_since = None;
            self.next_look =
                (std::mem::take(&mut self.streamed) >= BULK_BYTES).then(|| now() + MODERATION);
        }
        found
    }
}

impl State {
    /// Takes in one batch of packets and sends what is due. Returns whether anything moved.
    #[inline(never)]
    pub fn serve_network(&mut self) -> bool {
        let Some(mut receiver) = self.network().and_then(|network| {
            network.pay_ack();
            network.flush();
            network.receiver.take()
        }) else {
            return false;
        };
        let arrived = self.take_packets(&mut receiver);
        self.finish_batch();
        let resumed = self.resume_flows();
        if let Some(network) = self.network() {
            network.receiver = Some(receiver);
            network.flush();
            if network.owed.is_some() {
                self.agenda.stir(self.home);
            }
        }
        arrived || resumed
    }

    fn network(&mut self) -> Option<&mut Network> {
        self.paths.network.as_deref_mut()
    }

    fn take_packets(&mut self, receiver: &mut Receiver) -> bool {
        if !self.network().is_some_and(|network| network.look(receiver)) {
            return false;
        }
        let (mut packets, mut bytes, mut moved) = (0, 0, false);
        // Senders count identifications up, from 0 in each train or on from the last packet.
        let mut guess = 0;
        while let Some((envelope, packet)) = receiver.front() {
            let parsed = envelope.parse(guess, packet);
            if parsed.as_ref().is_ok_and(|(_, header, _)| self.should_hold_back(header)) {
                break;
            }
            if let Some(capture) = &self.home.capture {
                let identification = parsed.as_ref().map_or(guess, |parsed| parsed.0);
                check(capture.record_datagram(envelope, identification, packet));
            }
            match parsed {
                Ok((identification, header, payload)) => {
                    (packets, bytes) = (packets + 1, bytes + payload.len() as u64);
                    guess = identification.wrapping_add(1);
                    self.take_packet(envelope, &header, &packet[payload], packet.len());
                }
                Err(counter) => self.home.count(counter),
            }
            moved = true;
            if receiver.advance() {
                guess = 0;
            }
        }
        if let Some(network) = self.network() {
            let meter = network.home.ledger.meter(network.meter);
            meter.returned_packets.add(packets);
            meter.returned_bytes.add(bytes);
            network.streamed += bytes;
        }
        moved
    }

    #[inline(always)]
    fn take_packet(&mut self, envelope: &Envelope, header: &Header, payload: &[u8], length: usize) {
        let payload = Payload::Carried(payload);
        let mut arrival =
            Arrival { header, payload, mtu: None, origin: Origin::default(), grh: None };
        if self.paths.routes.device.ports[0].state != PortState::Active {
            return self.home.count(Counter::NoRoute);
        }
        if header.service != Service::Ud {
            return self.deliver_connected(&mut arrival, |known| Flow::leads_back(known, envelope));
        }
        let service_level = Origin::roce_service_level(envelope.destination);
        let grh = envelope.grh(length).to_ip_bytes();
        let arrival = Arrival {
            origin: Origin { service_level, ..arrival.origin },
            grh: Some(&grh),
            ..arrival
        };
        match (envelope.destination.is_multicast(), header.destination == Qpn::MULTICAST) {
            (true, true) => self.deliver_multicast(&arrival, envelope.destination),
            (false, false) => self.deliver_datagram(header.destination, &arrival, None),
            _ => self.home.count(Counter::Malformed),
        }
    }

    /// Packets come in batches far larger than a link would bring between two polls. So a program
    /// that has run out of receives only because it is behind gets a moment to catch up.
    #[inline(always)]
    fn should_hold_back(&mut self, header: &Header) -> bool {
        let is_behind = matches!(self.receives_for(header), Some((0, BEHIND..)));
        let Some(network) = self.network().filter(|_| is_behind) else { return false };
        let now = now();
        let hold = now < *network.held_since.get_or_insert(now) + GRACE;
        if hold {
            self.agenda.stir(self.home);
        }
        hold
    }
}
