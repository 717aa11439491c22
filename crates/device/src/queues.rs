//! A shard's queues, as its ports see them: the place where packets go.

use crate::agenda::Agenda;
use crate::held::may_be_held;
use crate::host::Host;
use crate::port::{Allowance, Delivery, Port, Sink};
use crate::qp::QpTable;
use crate::resources::{Chore, News, Resources};
use protocol::faults::Fault;
use std::collections::BTreeMap;
use transport::{Arrival, Device, Span};
use wire::packet::Service;
use wire::{Counter, Gid, Key, Qpn};

pub type Connection<H> = <<H as Host>::Port as Port>::Connection;

pub struct Queues<H: Host> {
    pub qps: QpTable<Connection<H>>,
    pub resources: Resources<H>,
    pub agenda: Agenda,
    /// The queue pairs that are attached to each multicast group.
    pub groups: BTreeMap<Gid, Vec<Qpn>>,
    /// Which of the shard's ports is delivering.
    pub receiving_port: usize,
    /// A packet has been put off until the batch is answered.
    pub has_put_off: bool,
    pub allowance: Allowance,
}

impl<H: Host> Queues<H> {
    #[inline(always)]
    fn deliver_to(&mut self, qpn: Qpn, arrival: &Arrival<'_>) -> Delivery {
        // Its sender may know of a change to a shared receiver that this copy has yet to follow.
        if arrival.header.service == Service::Xrc && self.resources.common.is_behind_fabric() {
            self.resources.news.push(News::Chore(Chore::CatchUp));
            return Delivery::Later;
        }
        let Some(qp) = self.qps.get(qpn).filter(|qp| qp.port == self.receiving_port) else {
            self.resources.count(Counter::UnknownQp);
            return Delivery::Taken;
        };
        // Earlier reads get one chance to see memory as it is before this packet.
        if qp.core.should_reply_before(arrival.header) && qp.listing.is_touched() {
            self.has_put_off = true;
            return Delivery::Later;
        }
        let is_in_doubt =
            may_be_held(arrival) && (qp.held.is_some() || qp.core.receive_queue().posted() == 0);
        if !(is_in_doubt && arrival.aside(|arrival| qp.hold(arrival, &self.resources))) {
            qp.receive(arrival, &mut self.resources);
        }
        self.agenda.touch(qpn, &mut qp.listing);
        Delivery::Taken
    }
}

impl<H: Host> Sink for Queues<H> {
    #[inline(always)]
    fn deliver(&mut self, arrival: &Arrival<'_>) -> Delivery {
        self.deliver_to(arrival.header.destination, arrival)
    }

    #[inline(never)]
    fn deliver_to_group(&mut self, group: Gid, arrival: &Arrival<'_>) -> Delivery {
        for qpn in self.groups.get(&group).cloned().unwrap_or_default() {
            // Each port gets a copy of its own.
            if let Some(qp) = self.qps.get(qpn).filter(|qp| qp.port == self.receiving_port) {
                let source = qp.core.admission().source;
                self.deliver_to(qpn, &Arrival { source, ..*arrival });
            }
        }
        Delivery::Taken
    }

    fn receiver_is_ready(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.get(qpn).filter(|qp| qp.port == self.receiving_port) {
            qp.core.receiver_is_ready();
            self.agenda.touch(qpn, &mut qp.listing);
        }
    }

    fn note_traffic(&mut self, key: Key, span: Span) {
        self.resources.note_traffic(key, span);
    }

    fn inject(&mut self, fault: Fault) {
        self.resources.news.push(News::Chore(Chore::Inject(fault)));
    }
}
