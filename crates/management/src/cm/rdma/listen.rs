//! The passive side: listeners, and the identifiers that requests create.

use super::identifier::Stage;
use super::ports::{Port, device_with};
use super::{Detail, Event, EventKind, Handle, Identifier, Manager, Service};
use crate::cm::ib::{Indication, Offer, Report};
use crate::cm::{Directory, Error, IbAddress, LocalPort, SocketAddress};
use std::net::SocketAddr;
use std::time::Instant;
use wire::NodeId;
use wire::cm::{CommId, IpHeader, RejectReason, ServiceId};
use wire::quirks::LISTENER_WAIT;

/// Linux's `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: u32 = 1024;

/// A request or a lookup that has found its listener.
struct Arrival<'a> {
    listener: Handle,
    device: LocalPort,
    local: SocketAddress,
    remote: SocketAddress,
    private_data: &'a [u8],
}

impl Identifier {
    /// Whether, being bound to `bound`, it takes requests for `destination`.
    pub(super) fn serves(&self, bound: &SocketAddress, destination: &SocketAddress) -> bool {
        if bound.is_wildcard() {
            bound.same_family(destination) || !self.keeps_to_family(bound)
        } else {
            bound.same_host(destination)
        }
    }
}

impl Manager {
    pub(in crate::cm) fn listen(
        &mut self,
        handle: Handle,
        backlog: u32,
        directory: &impl Directory,
    ) -> Result<(), Error> {
        if self.get(handle).stage == Stage::Idle {
            self.bind(handle, SocketAddress::ANY_IPV4, directory)?;
        }
        let id = self.get(handle);
        let (Stage::Bound, Some(port), Some(address)) = (id.stage, id.held_port, id.source) else {
            return Err(Error::Invalid("the identifier is listening or resolved already"));
        };
        self.check_sharing(handle, port, address, false)?;
        let room = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        let id = self.get_mut(handle);
        (id.stage, id.reuse_address) = (Stage::Listening { room }, false);
        for (deadline, report) in std::mem::take(&mut self.early) {
            if self.protocol.awaits_adoption(report.id) {
                self.offer_to_listener(report, Some(deadline), directory);
            }
        }
        Ok(())
    }

    pub(super) fn listeners(
        &self,
        service: ServiceId,
    ) -> impl Iterator<Item = (Handle, &Identifier)> {
        Port::of(service)
            .into_iter()
            .flat_map(|port| self.ports.holders(port))
            .map(|&handle| (handle, self.get(handle)))
            .filter(|(_, id)| matches!(id.stage, Stage::Listening { .. }))
    }

    /// Handles a report about an exchange that has no owner. Only a new one needs anything.
    pub(super) fn offer_to_listener(
        &mut self,
        report: Report,
        deadline: Option<Instant>,
        directory: &impl Directory,
    ) {
        let (service, private_data, detail) = match &report.indication {
            Indication::Requested(request) => (
                Service::Connected(request.transport),
                &request.private_data[..],
                Detail::Connection(Offer::from(request)),
            ),
            Indication::LookupRequested(request) => {
                (Service::Datagram, &request.private_data[..], Detail::None)
            }
            _ => return,
        };
        match self.find_listener(report.id, service, private_data, directory) {
            Ok(arrival) => self.admit(report.id, &arrival, detail),
            Err(RejectReason::NO_LISTENER) if let Some(node) = self.awaited_node(report.id) => {
                self.waits_for_listeners.extend(deadline.is_none().then_some(node));
                let deadline = deadline.unwrap_or(self.protocol.now() + LISTENER_WAIT);
                self.early.push_back((deadline, report));
            }
            Err(reason) => self.protocol.refuse(report.id, reason),
        }
    }

    /// Where the listener is that a request may wait for.
    fn awaited_node(&self, exchange: CommId) -> Option<NodeId> {
        let service = self.protocol.get(exchange).expect("it is new").service;
        self.likely_listener(service).filter(|_| self.early.len() < MAX_BACKLOG as usize)
    }

    /// A node on which a request has begun to wait for its listener, for counting.
    pub fn next_wait_for_listener(&mut self) -> Option<NodeId> {
        self.waits_for_listeners.pop()
    }

    pub(super) fn refuse_early_requests(&mut self, now: Instant) {
        while let Some((_, report)) = self.early.pop_front_if(|(deadline, _)| *deadline <= now) {
            if self.protocol.awaits_adoption(report.id) {
                self.protocol.refuse(report.id, RejectReason::NO_LISTENER);
            }
        }
    }

    fn find_listener<'a>(
        &self,
        exchange: CommId,
        service: Service,
        private_data: &'a [u8],
        directory: &impl Directory,
    ) -> Result<Arrival<'a>, RejectReason> {
        let exchange = self.protocol.get(exchange).expect("it is new");
        let (path, service_id) = (exchange.path, exchange.service);
        let device =
            directory.port_with_gid(path.sgid, path.pkey).ok_or(RejectReason::INVALID_GID)?;
        let ib_address = |gid, id| SocketAddress::Ib(IbAddress::exact(gid, device.pkey, id));
        let as_ib =
            (ib_address(path.sgid, service_id), ib_address(path.dgid, ServiceId(0)), private_data);
        // The header must name the address that the request came to, and only this host may name
        // loopback (`validate_ipv4_net_dev`).
        let names_device = |local: &SocketAddress| match local.is_loopback() {
            true => !device.roce || directory.port_with_gid(path.dgid, path.pkey).is_some(),
            false => device_with(local, device.node, directory)
                .is_some_and(|named| !named.roce || named.gid == device.gid),
        };
        let as_ip = IpHeader::parse(private_data)
            .map(|header| {
                let local = SocketAddr::new(header.destination, service_id.port());
                let rest = &private_data[IpHeader::SIZE..];
                (SocketAddress::Ip(local), SocketAddress::Ip(header.source), rest)
            })
            .filter(|(local, ..)| names_device(local));
        let arrival = self.listeners(service_id).find_map(|(handle, listener)| {
            let bound = listener.source.filter(|_| listener.node == device.node)?;
            let (local, remote, private_data) = match bound {
                SocketAddress::Ip(_) => as_ip?,
                SocketAddress::Ib(_) => as_ib,
            };
            let arrival = Arrival { listener: handle, device, local, remote, private_data };
            listener.serves(&bound, &local).then_some(arrival)
        });
        match arrival {
            Some(arrival) if self.get(arrival.listener).service == service => Ok(arrival),
            Some(_) => Err(RejectReason::INVALID_TRANSPORT),
            None => Err(RejectReason::NO_LISTENER),
        }
    }

    fn admit(&mut self, exchange: CommId, arrival: &Arrival, detail: Detail) {
        let listener = self.get_mut(arrival.listener);
        let Stage::Listening { room: room @ 1.. } = &mut listener.stage else {
            // As in Linux, a full backlog drops the request, and the peer sends it again.
            return self.protocol.forget(exchange);
        };
        *room -= 1;
        let &mut Identifier { channel, space, service, ack_timeout, held_port, .. } = listener;
        self.ports.add_offspring(held_port.expect("a listener is bound"), arrival.device.node);
        let handle = self.create(channel, 0, space, service);
        self.protocol.adopt(exchange, handle, arrival.device.node_guid);
        let path = self.protocol.get(exchange).expect("it is new").path;
        let id = self.get_mut(handle);
        (id.source, id.destination) = (Some(arrival.local), Some(arrival.remote));
        (id.device, id.destination_gid, id.path) = (Some(arrival.device), path.dgid, Some(path));
        (id.stage, id.exchange, id.announced) = (Stage::Engaged, Some(exchange), false);
        (id.ack_timeout, id.parent_port) = (ack_timeout, held_port);
        self.post(Event {
            owner: arrival.listener,
            detail,
            private_data: arrival.private_data.to_vec(),
            ..Event::new(handle, EventKind::ConnectRequest)
        });
    }
}
