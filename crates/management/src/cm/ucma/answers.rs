//! Events and queries: what programs learn about their identifiers.

use super::qp_attributes::state::{INIT, READY_TO_RECEIVE, READY_TO_SEND};
use super::{Call, Response, abi, command, sockaddr};
use crate::cm::error::padded;
use crate::cm::ib::Offer;
use crate::cm::rdma::{Detail, Event, EventKind, Identifier, Service};
use crate::cm::{Error, IbAddress, SocketAddress};
use std::mem::offset_of;
use wire::cm::PathRecord;
use wire::{Address, Gid, PKey};
use zerocopy::{FromZeros, IntoBytes};

/// The flags of a path that is for management too, primary, outbound and reversible.
pub const PRIMARY_PATH: u32 = 1 | 1 << 1 | 1 << 3 | 1 << 5;
/// With this index, librdmacm finds the device by its GUID alone.
const NO_DEVICE_INDEX: u32 = u32::MAX;
/// The subjects of a query.
const ADDRESSES: u32 = 0;
const PATHS: u32 = 1;
const GIDS: u32 = 2;
/// 100 Gb/s.
const RATE: u8 = 16;

impl Call<'_> {
    pub(super) fn get_event(&mut self, command: abi::GetEvent) -> Result<Response, Error> {
        let mut taken = None;
        let mut response =
            self.respond(command.response, offset_of!(abi::Event, extension), |call| {
                let (user, event) = call.manager.take_event(call.channel)?;
                let service = call.manager.get(event.subject).service;
                encode_event(user, taken.insert(event), service)
            })?;
        if let Some(event) = taken {
            (response.foreseen, response.cause) = (self.foresee(&event), event.cause);
        }
        Ok(response)
    }

    fn foresee(&mut self, event: &Event) -> Vec<([u32; 3], Vec<u8>)> {
        let (queries, states): (&[u32], &[u32]) = match event.kind {
            EventKind::AddressResolved => (&[ADDRESSES, GIDS], &[INIT]),
            EventKind::RouteResolved => (&[PATHS], &[INIT]),
            EventKind::ConnectRequest => {
                (&[ADDRESSES, GIDS, PATHS], &[INIT, READY_TO_RECEIVE, READY_TO_SEND])
            }
            EventKind::ConnectResponse => (&[], &[INIT, READY_TO_RECEIVE, READY_TO_SEND]),
            _ => (&[], &[]),
        };
        let queries = queries.iter().map(|&subject| (command::QUERY, subject));
        let states = states.iter().map(|&state| (command::INIT_QP_ATTR, state));
        let answer = |(number, subject)| {
            let id = event.subject.0;
            let body = abi::Query { response: 0, id, subject };
            let mut call = Call {
                manager: self.manager,
                channel: self.channel,
                body: body.as_bytes(),
                room: usize::MAX,
            };
            Some(([number, id, subject], call.answer(number).ok()??.bytes))
        };
        queries.chain(states).filter_map(answer).collect()
    }

    pub(super) fn query(&mut self, command: abi::Query) -> Result<Response, Error> {
        let id = self.manager.get(self.find(command.id)?);
        let (source, destination) = match command.subject {
            ADDRESSES => (id.source, id.destination),
            PATHS => {
                let paths = paths_of(id);
                return self.respond(command.response, offset_of!(abi::Paths, path), |_| Ok(paths));
            }
            GIDS => ib_addresses_of(id),
            _ => return Err(Error::Unimplemented("this query")),
        };
        let ((source, source_size), (destination, destination_size)) =
            (sockaddr::emit(source), sockaddr::emit(destination));
        let mut addresses = abi::Addresses {
            source_size,
            destination_size,
            source,
            destination,
            device_index: NO_DEVICE_INDEX,
            ..FromZeros::new_zeroed()
        };
        if let Some(device) = id.device {
            addresses.node_guid = device.node_guid.0.into();
            (addresses.port, addresses.pkey) = (device.number, device.pkey.0.into());
        }
        self.respond(command.response, offset_of!(abi::Addresses, device_index), |_| Ok(addresses))
    }

    pub(super) fn query_route(&mut self, command: abi::Query) -> Result<Response, Error> {
        let id = self.manager.get(self.find(command.id)?);
        let mut route = abi::Route {
            source: sockaddr::emit(id.source).0,
            destination: sockaddr::emit(id.destination).0,
            device_index: NO_DEVICE_INDEX,
            ..FromZeros::new_zeroed()
        };
        if let Some(device) = id.device {
            (route.node_guid, route.port) = (device.node_guid.0.into(), device.number);
            let path = &mut route.paths[0];
            (path.sgid, path.dgid) = (device.gid.0, id.destination_gid.0);
            path.pkey = device.pkey.0.into();
        }
        if let Some(record) = path_record_of(id) {
            (route.paths[0], route.path_count) = (route_path(&record), 1);
        }
        self.respond(command.response, offset_of!(abi::Route, device_index), |_| Ok(route))
    }
}

fn encode_event(user: u64, event: &Event, service: Service) -> Result<abi::Event, Error> {
    let private_data = padded(&[], &event.private_data)?;
    let private_data_length = event.private_data.len() as u8;
    let datagram =
        abi::DatagramParameters { private_data, private_data_length, ..FromZeros::new_zeroed() };
    let connection = |offer: &Offer| abi::Parameters {
        qpn: offer.qpn.get(),
        private_data,
        private_data_length,
        srq: offer.srq.into(),
        // The program sees the pair from its own side: what the peer initiates, it must serve.
        responder_resources: offer.initiator_depth,
        initiator_depth: offer.responder_resources,
        flow_control: offer.flow_control.into(),
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry_count,
        ..FromZeros::new_zeroed()
    };
    let parameters = match (&event.detail, service) {
        (Detail::Argument(argument), _) => padded(&[], argument.as_bytes()),
        (Detail::Datagram { qpn, qkey, address }, _) => {
            let (qpn, qkey, address) = (qpn.get(), qkey.0, address_vector(address));
            padded(&[], abi::DatagramParameters { qpn, qkey, address, ..datagram }.as_bytes())
        }
        (Detail::Connection(offer), _) => padded(&[], connection(offer).as_bytes()),
        (Detail::None, Service::Datagram) => padded(&[], datagram.as_bytes()),
        (Detail::None, _) => padded(&[], connection(&Offer::default()).as_bytes()),
    }?;
    let (id, kind, status) = (event.subject.0, event.kind as u32, event.status);
    Ok(abi::Event { user, id, kind, status, parameters, extension: [0; _] })
}

pub(super) fn address_vector(address: &Address) -> abi::AddressVector {
    let global = address.global.unwrap_or_default();
    abi::AddressVector {
        dgid: global.dgid.0,
        flow_label: global.flow_label,
        sgid_index: global.sgid_index,
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
        dlid: address.dlid.to_short(),
        service_level: address.service_level,
        is_global: address.global.is_some().into(),
        port: address.port,
        ..FromZeros::new_zeroed()
    }
}

/// Both ends as `AF_IB` addresses, whatever their own family.
fn ib_addresses_of(id: &Identifier) -> (Option<SocketAddress>, Option<SocketAddress>) {
    let (sgid, pkey) = id.device.map_or((Gid::ZERO, PKey(0)), |device| (device.gid, device.pkey));
    let convert = |address: Option<SocketAddress>, gid| match address {
        Some(SocketAddress::Ib(_)) => address,
        _ => {
            let service = address.map(|address| id.service_id(&address)).unwrap_or_default();
            Some(SocketAddress::Ib(IbAddress::exact(gid, pkey, service)))
        }
    };
    (convert(id.source, sgid), convert(id.destination, id.destination_gid))
}

fn path_record_of(id: &Identifier) -> Option<PathRecord> {
    let path = id.path?;
    let ((slid, dlid), (sgid, dgid)) = (path.short_lids(), path.visible_gids());
    Some(PathRecord {
        service: id.service_id(&id.destination?),
        dgid,
        sgid,
        dlid,
        slid,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: true,
        pkey: path.pkey,
        service_level: path.service_level,
        mtu_selector: PathRecord::EXACTLY,
        mtu_code: path.mtu.code(),
        rate_selector: PathRecord::EXACTLY,
        rate: RATE,
        lifetime_selector: PathRecord::EXACTLY,
        lifetime: path.lifetime,
    })
}

fn paths_of(id: &Identifier) -> abi::Paths {
    path_record_of(id).map_or(FromZeros::new_zeroed(), |record| {
        let path = abi::PathData { flags: PRIMARY_PATH, reserved: 0, record: record.emit() };
        abi::Paths { count: 1, reserved: 0, path }
    })
}

fn route_path(record: &PathRecord) -> abi::RoutePath {
    abi::RoutePath {
        dgid: record.dgid.0,
        sgid: record.sgid.0,
        dlid: record.dlid.into(),
        slid: record.slid.into(),
        raw_traffic: 0,
        flow_label: record.flow_label.into(),
        reversible: record.reversible.into(),
        mtu: record.mtu_code.into(),
        pkey: record.pkey.0.into(),
        hop_limit: record.hop_limit,
        traffic_class: record.traffic_class,
        path_count: 1,
        service_level: record.service_level,
        mtu_selector: record.mtu_selector,
        rate_selector: record.rate_selector,
        rate: record.rate,
        lifetime_selector: record.lifetime_selector,
        lifetime: record.lifetime.0,
        preference: 0,
    }
}
