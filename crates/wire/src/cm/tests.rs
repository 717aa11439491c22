//! The bytes come from captures of Linux 6.12 running rping and udaddy over Soft-RoCE.

use super::*;
use crate::{Gid, Guid, Mtu, PKey, Psn, QKey, Qpn};

const CLIENT: CommId = CommId(0xee20_6cdc);
const SERVER: CommId = CommId(0x18ed_d944);

/// Trailing zeros are left out of `hex`.
fn bytes<const N: usize>(hex: &str) -> [u8; N] {
    let hex = hex.replace(' ', "");
    std::array::from_fn(|index| {
        hex.get(2 * index..2 * index + 2).map_or(0, |byte| u8::from_str_radix(byte, 16).unwrap())
    })
}

#[track_caller]
fn check(attribute: &str, body: &str, message: impl Into<Message>) {
    let mad: [u8; MAD_SIZE] =
        bytes(&format!("01070203 00000000 00000004dc6c20ee {attribute} 0000 00000000 {body}"));
    let message = message.into();
    assert_eq!(message.emit(0x4_dc6c_20ee), mad);
    assert_eq!(Message::parse(&mad), Ok((0x4_dc6c_20ee, message)));
}

const IPV4_HEADER: &str =
    "00409ff9 0000000000000000000000000a630003 0000000000000000000000000a630002";

#[test]
fn request() {
    let body = format!(
        "ee206cdc 00000000 0000000001061c06 00000afffe630003 00000000 00000000 000019 01 000000 01 \
         000000 a0 756962 a7 ffff 37 f0 ffff ffff 00000000000000000000ffff0a630003 \
         00000000000000000000ffff0a630002 37b2d000 00 40 00 88 {} {IPV4_HEADER}",
        "00".repeat(44)
    );
    let request = Request {
        local_id: CLIENT,
        service: ServiceId::new(0x106, 7174),
        node_guid: Guid(0x0aff_fe63_0003),
        qpn: Qpn::new(0x19),
        responder_resources: 1,
        initiator_depth: 1,
        remote_response_time: TimeCode(20),
        transport: Transport::RELIABLE,
        flow_control: false,
        psn: Psn::new(0x75_6962),
        local_response_time: TimeCode(20),
        retry_count: 7,
        pkey: PKey::DEFAULT,
        mtu_code: Mtu::B1024.code(),
        rnr_retry_count: 7,
        max_retries: 15,
        srq: false,
        local_lid: 0xffff,
        remote_lid: 0xffff,
        local_gid: Gid::from(std::net::IpAddr::from([10, 99, 0, 3])),
        remote_gid: Gid::from(std::net::IpAddr::from([10, 99, 0, 2])),
        flow_label: 0x3_7b2d,
        rate: 0,
        traffic_class: 0,
        hop_limit: 64,
        service_level: 0,
        subnet_local: false,
        ack_timeout: TimeCode(17),
        private_data: bytes(IPV4_HEADER),
    };
    check("0010", &body, request);
}

#[test]
fn reply() {
    let reply = Reply {
        local_id: SERVER,
        remote_id: CLIENT,
        qpn: Qpn::new(0x217),
        psn: Psn::new(0xef_bd64),
        responder_resources: 1,
        initiator_depth: 1,
        ack_delay: TimeCode(15),
        flow_control: false,
        rnr_retry_count: 7,
        srq: false,
        node_guid: Guid(0x0aff_fe63_0002),
        private_data: [0; _],
    };
    let body = "18edd944 ee206cdc 00000000 00021700 00000000 efbd6400 010178e0 00000afffe630002";
    check("0013", body, reply);
}

#[test]
fn confirmation_and_disconnection() {
    check("0014", "ee206cdc 18edd944", ReadyToUse { local_id: CLIENT, remote_id: SERVER });
    let remote_qpn = Qpn::new(0x217);
    let request = DisconnectRequest { local_id: CLIENT, remote_id: SERVER, remote_qpn };
    check("0015", "ee206cdc 18edd944 000217", request);
    check("0016", "18edd944 ee206cdc", DisconnectReply { local_id: SERVER, remote_id: CLIENT });
}

#[test]
fn reject() {
    let reject = Reject {
        local_id: CommId(0),
        remote_id: CommId(0xed20_6cdc),
        subject: Subject::Request,
        information_length: 0,
        reason: RejectReason::NO_LISTENER,
        node_guid: Guid(0),
        private_data: [0; _],
    };
    check("0012", "00000000 ed206cdc 00000008", reject);
}

#[test]
fn lookup() {
    let (request_id, service) = (CommId(0xec20_6cdc), ServiceId::new(0x111, 7174));
    let private_data = bytes(IPV4_HEADER);
    check(
        "0017",
        &format!("ec206cdc ffff0000 0000000001111c06 {IPV4_HEADER}"),
        LookupRequest { request_id, pkey: PKey::DEFAULT, service, private_data },
    );
    let reply = LookupReply {
        request_id,
        status: LookupStatus::FOUND,
        qpn: Qpn::new(0x219),
        service,
        qkey: QKey(0x0123_4567),
        private_data: [0; _],
    };
    check("0018", "ec206cdc 00000000 00021900 0000000001111c06 01234567", reply);
}

#[test]
fn ip_headers() {
    let ipv6 = "0060d60d fd990000000000000000000000000003 fd990000000000000000000000000002";
    for (hex, source, destination) in
        [(IPV4_HEADER, "10.99.0.3:40953", "10.99.0.2"), (ipv6, "[fd99::3]:54797", "fd99::2")]
    {
        let header =
            IpHeader { source: source.parse().unwrap(), destination: destination.parse().unwrap() };
        assert_eq!(header.emit(), bytes(hex));
        assert_eq!(IpHeader::parse(&header.emit()), Some(header));
        assert_eq!(IpHeader::parse(&header.emit()[..35]), None);
    }
    assert_eq!(IpHeader::parse(&[0; 92]), None);
}

#[test]
fn other_mads_are_refused() {
    assert_eq!(Message::parse(&[0; 255]), Err(ParseError::Length(255)));
    assert_eq!(Message::parse(&bytes::<256>("01040101")), Err(ParseError::Header));
    let load_alternate_path = bytes::<256>("01070203 00000000 0000000000000000 0019");
    assert_eq!(Message::parse(&load_alternate_path), Err(ParseError::Attribute(0x19)));
}
