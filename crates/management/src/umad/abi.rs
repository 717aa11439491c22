//! Converts between the `umad` ABI's structs and the subnet's types.

use super::agents::Service;
use super::dispatch::Patience;
use crate::subnet::Peer;
use std::time::Duration;
use wire::mad::Class;
use wire::mad::umad::{Header, Registration, Registration2};
use wire::{Address, Gid, GlobalRoute, Lid, QKey, Qpn};
use zerocopy::FromZeros;

/// The second form of a registration says all that the first can.
pub fn upgrade(old: Registration) -> Registration2 {
    let [a, b, c] = old.oui;
    Registration2 {
        qpn: u32::from(old.qpn).into(),
        class: old.class,
        class_version: old.class_version,
        methods: old.methods,
        oui: u32::from_be_bytes([0, a, b, c]).into(),
        rmpp_version: old.rmpp_version,
        ..Registration2::new_zeroed()
    }
}

/// Class 0 registers for no requests.
pub fn service(request: &Registration2) -> Option<Service> {
    let [_, oui @ ..] = request.oui.get().to_be_bytes();
    (request.class != 0).then(|| Service::new(Class(request.class), request.class_version, oui))
}

pub fn peer(header: &Header, port: u8) -> Peer {
    let global = (header.grh_present != 0).then(|| GlobalRoute {
        dgid: Gid(header.gid),
        sgid_index: header.gid_index,
        flow_label: header.flow_label.get(),
        hop_limit: header.hop_limit,
        traffic_class: header.traffic_class,
    });
    let address = Address {
        port,
        dlid: Lid::from_short(header.lid.get()),
        service_level: header.service_level,
        source_path_bits: header.path_bits,
        static_rate: 0,
        global,
    };
    let (qp, qkey) = (Qpn::new(header.qpn.get()), QKey(header.qkey.get()));
    Peer { address, qp, qkey, pkey_index: header.pkey_index.get() }
}

pub fn patience(header: &Header) -> Patience {
    let timeout = Duration::from_millis(header.timeout_ms.get().into());
    Patience { timeout, retries: header.retries.get() }
}

/// `lid` is the peer's LID as narrowed for programs.
pub fn header(peer: &Peer, lid: u16, patience: Patience) -> Header {
    let global = peer.address.global.unwrap_or_default();
    Header {
        timeout_ms: (patience.timeout.as_millis() as u32).into(),
        retries: patience.retries.into(),
        qpn: peer.qp.get().into(),
        qkey: peer.qkey.0.into(),
        lid: lid.into(),
        service_level: peer.address.service_level,
        path_bits: peer.address.source_path_bits,
        grh_present: peer.address.global.is_some().into(),
        gid_index: global.sgid_index,
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
        gid: global.dgid.0,
        flow_label: global.flow_label.into(),
        pkey_index: peer.pkey_index.into(),
        ..Header::new_zeroed()
    }
}
