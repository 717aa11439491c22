//! Connecting and disconnecting, and the events that tell programs how it went.

use super::identifier::Stage;
use super::{Detail, Event, EventKind, Handle, Identifier, Manager, Service};
use crate::cm::error::padded;
use crate::cm::ib::{Indication, Offer, Opening, Report, State};
use crate::cm::{Directory, Error, SocketAddress};
use wire::cm::{CommId, IpHeader, LookupReply, LookupStatus, RejectReason};

impl Manager {
    pub(in crate::cm) fn connect(
        &mut self,
        handle: Handle,
        offer: Offer,
        private_data: &[u8],
        directory: &impl Directory,
    ) -> Result<(), Error> {
        if self.get(handle).stage != Stage::RouteResolved {
            return Err(Error::Invalid("an identifier connects once, after its route is resolved"));
        }
        self.follow_listener(handle, directory);
        let id = self.get(handle);
        let (Some(source), Some(destination), Some(device), Some(path)) =
            (id.source, id.destination, id.device, id.path)
        else {
            unreachable!("the route is resolved");
        };
        let header: &[u8] = match (source, destination) {
            (SocketAddress::Ip(source), SocketAddress::Ip(destination)) => {
                &IpHeader { source, destination: destination.ip() }.emit()
            }
            _ => &[],
        };
        let service = id.service_id(&destination);
        let opening = Opening { owner: handle, node_guid: device.node_guid, path, service };
        let exchange = match id.service {
            Service::Connected(transport) => {
                self.protocol.connect(&opening, transport, offer, padded(header, private_data)?)
            }
            Service::Datagram => self.protocol.look_up(&opening, padded(header, private_data)?),
        };
        let id = self.get_mut(handle);
        (id.stage, id.exchange) = (Stage::Engaged, Some(exchange));
        Ok(())
    }

    /// The passive side's yes. From now on the program calls the identifier `user`.
    pub(in crate::cm) fn accept(
        &mut self,
        handle: Handle,
        user: u64,
        offer: Offer,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let exchange = self.get(handle).exchange.unwrap_or_default();
        self.protocol.accept(exchange, offer, self.get(handle).qkey(), private_data)?;
        self.get_mut(handle).user = user;
        Ok(())
    }

    /// The active side's yes to the reply.
    pub(in crate::cm) fn confirm(&mut self, handle: Handle) -> Result<(), Error> {
        self.protocol.confirm(self.get(handle).exchange.unwrap_or_default())
    }

    pub(in crate::cm) fn reject(
        &mut self,
        handle: Handle,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        self.protocol.reject(self.engaged(handle)?, reason, private_data)
    }

    pub(in crate::cm) fn disconnect(&mut self, handle: Handle) -> Result<(), Error> {
        self.protocol.disconnect(self.engaged(handle)?);
        Ok(())
    }

    /// The program has seen data arrive before the peer's confirmation.
    pub(in crate::cm) fn establish(&mut self, handle: Handle) -> Result<(), Error> {
        self.protocol.establish(self.engaged(handle)?)?;
        self.post(Event::new(handle, EventKind::Established));
        Ok(())
    }

    /// Its exchange. One that has ended has the id 0, which names none.
    fn engaged(&self, handle: Handle) -> Result<CommId, Error> {
        let id = self.get(handle);
        (id.stage == Stage::Engaged)
            .then(|| id.exchange.unwrap_or_default())
            .ok_or(Error::NotConnected)
    }

    /// Turns what the protocol reports into an event for the exchange's owner.
    pub(super) fn relay(&mut self, report: Report) {
        let Some(handle) = report.owner else { return };
        if self.protocol.get(report.id).is_none() {
            self.get_mut(handle).exchange = None;
        }
        let id = self.get(handle);
        let peer = id.destination.expect("it has a peer");
        let event = match report.indication {
            Indication::Requested(_) | Indication::LookupRequested(_) => return,
            Indication::Replied(reply) => Event {
                detail: Detail::Connection(Offer::from(&reply)),
                private_data: reply.private_data.to_vec(),
                ..Event::new(handle, EventKind::ConnectResponse)
            },
            Indication::LookupReplied(reply) => lookup_event(handle, id, peer, &reply),
            Indication::Rejected(reject) => Event {
                status: reject.reason.0.into(),
                cause: explain_rejection(reject.reason, peer),
                private_data: reject.private_data.to_vec(),
                ..Event::new(handle, EventKind::Rejected)
            },
            Indication::Established => Event::new(handle, EventKind::Established),
            Indication::Disconnected => Event::new(handle, EventKind::Disconnected),
            Indication::TimedOut(State::DisconnectSent) => {
                let cause = format!("{peer} did not answer with rdma_disconnect");
                Event::failure(handle, EventKind::Disconnected, -libc::ETIMEDOUT, cause)
            }
            Indication::TimedOut(_) => {
                let cause = format!("{peer} does not answer");
                Event::failure(handle, EventKind::Unreachable, -libc::ETIMEDOUT, cause)
            }
            // `cma_ib_handler` passes this on only after a disconnection.
            Indication::TimeWaitOver if !id.is_disconnected => return,
            Indication::TimeWaitOver => Event::new(handle, EventKind::TimeWaitExit),
        };
        self.get_mut(handle).is_disconnected |= event.kind == EventKind::Disconnected;
        self.post(event);
    }
}

/// Nothing for a peer's own decision, which is no fault.
fn explain_rejection(reason: RejectReason, peer: SocketAddress) -> Option<String> {
    let why = match reason {
        RejectReason::NO_LISTENER => "nothing listens there",
        RejectReason::INVALID_TRANSPORT => "the listener has another type of QP",
        RejectReason::STALE => "the QP number still belongs to an earlier connection",
        RejectReason::INVALID_GID => "its port lacks the GID or the partition",
        _ => return None,
    };
    Some(format!("the connection to {peer} is rejected with reason {}: {why}", reason.0))
}

fn lookup_event(
    handle: Handle,
    id: &Identifier,
    peer: SocketAddress,
    reply: &LookupReply,
) -> Event {
    let event = match (reply.status, id.path, id.device) {
        (LookupStatus::FOUND, Some(path), Some(device)) if reply.qkey == id.qkey() => {
            let (qpn, qkey, address) = (reply.qpn, reply.qkey, path.address(&device));
            let detail = Detail::Datagram { qpn, qkey, address };
            Event { detail, ..Event::new(handle, EventKind::Established) }
        }
        (LookupStatus::FOUND, ..) => {
            let cause = format!("{peer} uses Q_Key {:#x}, not {:#x}", reply.qkey.0, id.qkey().0);
            Event::failure(handle, EventKind::AddressError, -libc::EINVAL, cause)
        }
        (status, ..) => Event {
            status: status.0.into(),
            cause: (status == LookupStatus::NO_LISTENER)
                .then(|| format!("nothing listens for datagram peers at {peer}")),
            ..Event::new(handle, EventKind::Unreachable)
        },
    };
    Event { private_data: reply.private_data.to_vec(), ..event }
}
