//! A layer round any port, in which faults strike packets as they arrive.

use super::odds::{DelayLine, Fate};
use super::plan::Faults;
use crate::home::Home;
use device::causes::{Finding, is_silence};
use device::{Allowance, Delivery, Ends, KeptPacket, Look, PeerAddress, Port, Result, Sent, Sink};
use os::thread::now;
use protocol::Lane;
use protocol::faults::Fault;
use shm::Withdrawn;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use transport::{Arrival, Failure, Patience, Payload, QueuePair, Span};
use wire::{Counter, Gid, Key, Qpn};

pub struct Faulty<P> {
    pub inner: P,
    layer: Layer,
}

struct Layer {
    home: &'static Home,
    lane: Lane,
    faults: &'static Faults,
    /// Each packet with its multicast group, if it has one.
    line: DelayLine<(KeptPacket, Option<Gid>)>,
}

impl<P: Port> Faulty<P> {
    pub fn new(inner: P, home: &'static Home, lane: Lane, faults: &'static Faults) -> Self {
        Self { inner, layer: Layer { home, lane, faults, line: DelayLine::default() } }
    }

    #[cold]
    fn receive_with_faults(&mut self, look: Look, sink: &mut dyn Sink) -> bool {
        let mut sink = FaultySink { layer: &mut self.layer, inner: sink, has_injected: false };
        sink.release() | self.inner.receive(look, &mut sink)
    }
}

struct FaultySink<'a> {
    layer: &'a mut Layer,
    inner: &'a mut dyn Sink,
    /// The device is to suffer a fault before it gets another packet.
    has_injected: bool,
}

impl FaultySink<'_> {
    fn pass_on(&mut self, arrival: &Arrival<'_>, group: Option<Gid>) -> Delivery {
        match group {
            Some(group) => self.inner.deliver_to_group(group, arrival),
            None => self.inner.deliver(arrival),
        }
    }

    fn admit(&mut self, arrival: &Arrival<'_>, group: Option<Gid>) -> Delivery {
        if self.has_injected {
            return Delivery::Later;
        } else if matches!(arrival.payload, Payload::Lent(..)) {
            // It is refused, and comes again with its bytes.
            return self.pass_on(arrival, group);
        }
        let Layer { home, lane, faults, .. } = *self.layer;
        let ((draw, due), keep) = (faults.draw(), || (KeptPacket::of(arrival), group));
        match self.layer.line.admit(draw, now(), keep) {
            Fate::Untouched if self.pass_on(arrival, group) == Delivery::Later => {
                self.layer.line.put_back(keep())
            }
            Fate::Untouched => {}
            Fate::Dropped => home.count(lane, Counter::Injected),
            Fate::Corrupted => home.count(lane, Counter::BadIcrc),
            Fate::Held => _ = self.release(),
        }
        self.has_injected = !due.is_empty();
        due.into_iter().for_each(|fault| self.inner.inject(fault));
        Delivery::Taken
    }

    /// Delivers the held packets that are due. Returns whether there were any.
    fn release(&mut self) -> bool {
        let (time, mut released) = (now(), false);
        while let Some((packet, group)) = self.layer.line.release(time) {
            released = true;
            if self.pass_on(&packet.arrival(), group) == Delivery::Later {
                self.layer.line.put_back((packet, group));
                break;
            }
        }
        released
    }
}

impl Sink for FaultySink<'_> {
    fn deliver(&mut self, arrival: &Arrival<'_>) -> Delivery {
        self.admit(arrival, None)
    }

    fn deliver_to_group(&mut self, group: Gid, arrival: &Arrival<'_>) -> Delivery {
        self.admit(arrival, Some(group))
    }

    fn receiver_is_ready(&mut self, qpn: Qpn) {
        self.inner.receiver_is_ready(qpn);
    }

    fn note_traffic(&mut self, key: Key, span: Span) {
        self.inner.note_traffic(key, span);
    }

    fn inject(&mut self, fault: Fault) {
        self.inner.inject(fault);
    }
}

/// Passes methods on to the inner port.
macro_rules! pass_on {
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $method(&mut self, $($argument: $type),*) $(-> $result)? {
            self.inner.$method($($argument),*)
        }
    )*};
}

impl<P: Port> Port for Faulty<P> {
    type Connection = P::Connection;
    type Revocation = P::Revocation;

    #[inline(always)]
    fn receive(&mut self, look: Look, sink: &mut impl Sink) -> bool {
        if self.layer.faults.is_active() || !self.layer.line.is_empty() {
            self.receive_with_faults(look, sink)
        } else {
            self.inner.receive(look, sink)
        }
    }

    fn gathers_packets(&self) -> bool {
        self.inner.gathers_packets()
    }

    fn needs_tick(&self) -> bool {
        self.inner.needs_tick() || !self.layer.line.is_empty()
    }

    fn explain(
        &mut self,
        connection: &mut P::Connection,
        qp: &QueuePair,
        failure: &Failure,
    ) -> Option<Finding> {
        let is_faulty = self.layer.home.has_packet_faults.load(Relaxed) && is_silence(failure);
        self.inner.explain(connection, qp, failure).or(is_faulty.then_some(Finding::Faults))
    }

    pass_on! {
        connect(connection: &mut P::Connection, ends: Option<Ends>) -> Result<PeerAddress>;
        forget_routes();
        transmit(connection: &mut P::Connection, qp: &mut QueuePair, resources: &mut impl transport::Device, turn: (&mut Allowance, bool)) -> Sent;
        finish_batch();
        next_in_line() -> Option<Qpn>;
        end_turn();
        leave();
        tick(now: Duration);
        patience(connection: &mut P::Connection, qp: &QueuePair, now: Duration) -> Patience;
        announce_receive(connection: &mut P::Connection);
        note_pause(begins: bool);
        revoke(withdrawn: Withdrawn, running: &mut Vec<P::Revocation>);
        announce_region_gone();
        describe(connection: &P::Connection) -> &'static str;
    }
}
