use super::counters::Count;
use super::*;
use wire::mad::subnet::{Notice, PortInfo, SwitchInfo, attribute};
use wire::mad::{Class, MadHeader, Method, Status, opa};
use wire::{Address, GlobalRoute, Lid, PKey, PortState, QKey, Qpn};
use zerocopy::{FromBytes, IntoBytes};

/// Hosts a and b, each on its own switch, and two cables between the switches.
const TWO_SWITCHES: &[u8] = br#"Hca 1 "a"
    Hca 1 "b"
    Switch 3 "left"
    [1] "a"[1]
    [2] "right"[2]
    [3] "right"[3]
    Switch 3 "right"
    [1] "b"[1]"#;

pub const A: PortId = port(0, 1);
pub const B: PortId = port(1, 1);

const fn port(node: u32, number: u8) -> PortId {
    PortId { node: NodeId(node), number }
}

/// Active, with LIDs from `first` up for a, b, left and right.
pub fn active(link: LinkKind, first: u32) -> Subnet {
    let mut topology = Topology::parse(TWO_SWITCHES, link).unwrap();
    topology.assign_lids(Lid(first)).unwrap();
    Subnet::self_managed(topology)
}

fn unmanaged() -> Subnet {
    Subnet::new(Topology::parse(TWO_SWITCHES, LinkKind::InfiniBand).unwrap())
}

fn to(lid: u32) -> Address {
    let dgid = Gid::opa(Gid::DEFAULT_PREFIX, Lid(lid));
    let global = Lid(lid).is_extended().then(|| GlobalRoute { dgid, ..GlobalRoute::default() });
    Address { port: 1, dlid: Lid::from_short(Lid(lid).to_short()), global, ..Address::default() }
}

/// A directed SMP from a. It is a Set if it has a value.
fn directed(path: &[u8], attribute: u16, modifier: u32, value: &[u8]) -> Mad {
    let method = if value.is_empty() { Method::GET } else { Method::SET };
    let header = MadHeader {
        class_specific: [0, path.len() as u8],
        attribute_modifier: modifier.into(),
        ..MadHeader::new(Class::SUBNET_DIRECTED, 1, method, 1, attribute)
    };
    let mut bytes = vec![0; 256];
    for (offset, part) in [(0, header.as_bytes()), (32, &[0xff; 4]), (64, value), (129, path)] {
        bytes[offset..][..part.len()].copy_from_slice(part);
    }
    Mad { port: A, peer: Peer { address: to(u32::MAX), ..Peer::default() }, bytes }
}

fn opa_query(class: Class, lid: u32, pkey_index: u16, attribute: u16, data: &[u8]) -> Mad {
    let header = MadHeader {
        base_version: MadHeader::OPA_VERSION,
        attribute_modifier: (if class.is_subnet() { 0 } else { 1 << 24 }).into(),
        ..MadHeader::new(class, MadHeader::OPA_VERSION, Method::GET, 1, attribute)
    };
    let qp = if class.is_subnet() { Qpn::SUBNET } else { Qpn::GENERAL_SERVICES };
    let peer = Peer { address: to(lid), qp, qkey: QKey::GENERAL_SERVICES, pkey_index };
    Mad { port: A, peer, bytes: [header.as_bytes(), data].concat() }
}

fn ask(subnet: &mut Subnet, mad: Mad) -> Option<Mad> {
    subnet.send(mad).unwrap();
    subnet.next_arrival()
}

fn status(reply: Option<Mad>) -> u16 {
    reply.unwrap().header().status.get() & 0x7fff
}

fn data(reply: Option<Mad>) -> [u8; 64] {
    reply.unwrap().bytes[64..128].try_into().unwrap()
}

fn set_port(subnet: &mut Subnet, path: &[u8], number: u32, info: PortInfo) -> u16 {
    status(ask(subnet, directed(path, attribute::PORT_INFO, number, &info.emit())))
}

#[test]
fn a_directed_smp_notes_its_way_and_comes_back_along_it() {
    let subnet = &mut unmanaged();
    let reply = ask(subnet, directed(&[1, 3, 1], attribute::NODE_DESCRIPTION, 0, &[])).unwrap();
    assert_eq!((reply.port, reply.peer.address.dlid), (A, Lid::PERMISSIVE));
    assert_eq!(reply.bytes[3..8], [0x81, 0x80, 0, 0, 3]);
    assert_eq!((&reply.bytes[64..66], &reply.bytes[193..196]), (&b"b\0"[..], &[1, 3, 1][..]));

    for lost in [&[1, 4][..], &[1, 0], &[1, 3, 1, 1]] {
        assert_eq!(ask(subnet, directed(lost, attribute::NODE_INFO, 0, &[])), None, "{lost:?}");
    }
    assert_eq!(subnet.send(directed(&[2], attribute::NODE_INFO, 0, &[])), Err(Unsendable));
}

#[test]
fn a_port_becomes_active_only_by_way_of_armed() {
    let subnet = &mut unmanaged();
    let state = |state: PortState| PortInfo { state: state as u8, lid: 7, ..PortInfo::default() };
    assert_eq!(set_port(subnet, &[], 0, state(PortState::Active)), Status::BadField as u16);
    assert_eq!(subnet.endpoint(A).lid, Lid::NONE);
    assert_eq!(set_port(subnet, &[], 0, state(PortState::Armed)), 0);
    assert_eq!(set_port(subnet, &[], 0, state(PortState::Active)), 0);
    let events = subnet.take_events().unwrap();
    assert!(
        events[0] == (A, PortChange::Lid) && events.ends_with(&[(A, PortChange::Active)]),
        "{events:?}"
    );
    let cause = "no subnet manager has made port 1 of \"left\" active";
    assert_eq!(subnet.path(A, &to(2)).1, Err(cause.into()));
}

#[test]
fn an_m_key_guards_sets_and_is_hidden_as_its_protection_asks() {
    let subnet = &mut unmanaged();
    let protected = PortInfo { m_key: 0x5ec, m_key_protection: 1, ..PortInfo::default() };
    assert_eq!(set_port(subnet, &[], 0, protected.clone()), 0);
    assert_eq!(ask(subnet, directed(&[], attribute::PORT_INFO, 0, &protected.emit())), None);

    let mut get = directed(&[], attribute::PORT_INFO, 0, &[]);
    let seen = PortInfo::parse(&data(ask(subnet, get.clone())));
    assert_eq!((seen.m_key, seen.m_key_violations), (0, 1));
    get.bytes[24..32].copy_from_slice(&0x5ec_u64.to_be_bytes());
    assert_eq!(PortInfo::parse(&data(ask(subnet, get))).m_key, 0x5ec);
}

#[test]
fn traffic_follows_the_tables_and_is_counted_on_its_way() {
    let subnet = &mut active(LinkKind::InfiniBand, 1);
    let route_b = |subnet: &mut Subnet, path: &[u8], exit: u8| {
        let mut table =
            data(ask(subnet, directed(path, attribute::LINEAR_FORWARDING_TABLE, 0, &[])));
        table[2] = exit;
        ask(subnet, directed(path, attribute::LINEAR_FORWARDING_TABLE, 0, &table));
        subnet.path(A, &to(2)).1
    };
    assert_eq!(route_b(subnet, &[1], 3), Ok(B));
    let sent = |subnet: &Subnet| {
        [A, port(2, 2), port(2, 3), port(3, 1)].map(|at| subnet.port(at).counters[Count::SentBytes])
    };
    let before = sent(subnet);
    subnet.credit(A, &to(2), Traffic { packets: 2, bytes: 1000 }, Traffic::default());
    let rises: Vec<_> = sent(subnet).iter().zip(before).map(|(now, then)| now - then).collect();
    assert_eq!(rises, [1048, 0, 1048, 1048]);

    assert!(route_b(subnet, &[1, 2], 2).unwrap_err().contains("loops through"));
    assert!(route_b(subnet, &[1], 1).unwrap_err().contains("ends at \"a\""));
    assert!(route_b(subnet, &[1], 0xff).unwrap_err().contains("\"left\" has no route to LID 0x2"));
    assert!(subnet.path(A, &to(3)).1.unwrap_err().contains("not a host"));
}

#[test]
fn a_pulled_cable_is_reported_and_routed_round() {
    let subnet = &mut active(LinkKind::InfiniBand, 1);
    subnet.set_plugged(Some("left"), 2, false).unwrap();
    for switch_lid in [3, 4] {
        let notice = Notice::parse(&data(subnet.next_arrival()));
        assert_eq!((notice.trap_number, notice.issuer_lid), (128, switch_lid));
    }
    let info =
        SwitchInfo::parse(&data(ask(subnet, directed(&[1], attribute::SWITCH_INFO, 0, &[]))));
    assert!(info.port_state_change);
    assert_eq!(subnet.path(A, &to(2)).1, Ok(B));

    subnet.set_plugged(Some("right"), 3, false).unwrap();
    assert!(subnet.path(A, &to(2)).1.is_err());
    subnet.set_plugged(Some("right"), 2, true).unwrap();
    assert_eq!(subnet.path(A, &to(2)).1, Ok(B));
}

#[test]
fn a_multicast_follows_the_tables_once_a_manager_has_filled_them() {
    let subnet = &mut active(LinkKind::InfiniBand, 1);
    let group = to(0xf000_0000);
    assert!(subnet.multicast_reaches(A, &group, B));
    ask(subnet, directed(&[1], attribute::MULTICAST_FORWARDING_TABLE, 0, &[0, 0b1110]));
    assert!(!subnet.multicast_reaches(A, &group, B));
    ask(subnet, directed(&[1, 2], attribute::MULTICAST_FORWARDING_TABLE, 0, &[0, 0b1110]));
    assert!(subnet.multicast_reaches(A, &group, B));
}

#[test]
fn an_extended_lid_travels_in_an_opa_gid() {
    let subnet = active(LinkKind::OmniPath, 0x1_0001);
    let (path, end) = subnet.path(A, &to(0x1_0002));
    assert_eq!((path.slid, path.dlid, end), (Lid(0x1_0001), Lid(0x1_0002), Ok(B)));
    assert_eq!(path.gids.unwrap().0.opa_lid(), Some(Lid(0x1_0001)));
    assert!(!path.carries_grh());
    assert!(subnet.path(A, &to(2)).1.is_err());
}

/// The receive-constraint record and counter of the port with this LID.
fn refusals(subnet: &mut Subnet, lid: u32) -> ([u8; 8], u64) {
    let mut selection = [0; 40];
    selection[31] = 2;
    let mut query = |attribute, data: &[u8]| {
        let reply = ask(subnet, opa_query(Class::PERFORMANCE, lid, 2, attribute, data));
        reply.unwrap().bytes.split_off(MadHeader::SIZE)
    };
    let record = query(opa::performance_attribute::ERROR_INFO, &selection)[88..96].try_into();
    let status = query(opa::performance_attribute::PORT_STATUS, &[1, 0, 0, 0, 0, 0, 0, 0]);
    let errors = opa::PortStatus::read_from_bytes(&status).unwrap().errors;
    (record.unwrap(), errors.receive_constraint.get())
}

#[test]
fn a_local_opa_smp_needs_a_management_key() {
    for (pkey_index, is_answered, record) in [
        (0, false, (*b"\x80\0\x80\x01\0\x01\0\x01", 1)),
        (1, true, ([0; 8], 0)),
        (2, true, ([0; 8], 0)),
        (3, false, (*b"\x80\0\0\0\0\x01\0\x01", 1)),
        (16, false, ([0; 8], 0)),
    ] {
        let subnet = &mut active(LinkKind::OmniPath, 0x1_0001);
        let smp = opa_query(Class::SUBNET, 0x1_0001, pkey_index, attribute::NODE_INFO, &[0; 16]);
        assert_eq!(ask(subnet, smp).is_some(), is_answered, "index {pkey_index}");
        assert_eq!(refusals(subnet, 0x1_0001), record, "index {pkey_index}");
    }
}

#[test]
fn a_refused_directed_smp_fails_at_once_and_the_first_record_stays() {
    let subnet = &mut active(LinkKind::OmniPath, 0x1_0001);
    let mut body = [0; 152];
    body[8..16].fill(0xff);
    for pkey_index in [0, 3] {
        let smp = opa_query(Class::SUBNET_DIRECTED, u32::MAX, pkey_index, 0x11, &body);
        assert_eq!(subnet.send(smp), Err(Unsendable));
    }
    assert_eq!(refusals(subnet, 0x1_0001), (*b"\x80\0\x80\x01\xff\xff\xff\xff", 2));
}

#[test]
fn from_afar_an_opa_port_wants_the_full_key() {
    let subnet = &mut active(LinkKind::OmniPath, 0x1_0001);
    let smp = |index| opa_query(Class::SUBNET, 0x1_0002, index, attribute::NODE_INFO, &[0; 16]);
    assert_eq!(status(ask(subnet, smp(2))), 0);
    assert_eq!(ask(subnet, smp(1)), None);
    assert_eq!(ask(subnet, opa_query(Class::PERFORMANCE, 0x1_0002, 1, 0x01, &[0; 16])), None);
    assert_eq!(refusals(subnet, 0x1_0002), (*b"\x80\0\x7f\xff\0\x01\0\x01", 1));
    assert_eq!(subnet.endpoint(B).pkeys[..4], [0x8001, 0x7fff, 0xffff, 0].map(PKey));
}

#[test]
fn each_kind_of_port_takes_only_its_own_smps() {
    let opa = &mut active(LinkKind::OmniPath, 1);
    assert_eq!(data(ask(opa, directed(&[], attribute::NODE_INFO, 0, &[])))[0], 0x80);
    let refused = ask(opa, directed(&[], attribute::PORT_INFO, 0, &[]));
    assert_eq!(status(refused), Status::BadAttribute as u16);

    let smp = opa_query(Class::SUBNET, 2, 0, attribute::NODE_INFO, &[0; 232]);
    assert_eq!(ask(&mut active(LinkKind::InfiniBand, 1), smp), None);
}

#[test]
fn a_host_is_found_by_any_of_its_names() {
    let text = b"Hca 1 \"a\" # \"rack1 HCA-1\"\nHca 1 \"b\" # \"rack1 HCA-2\"\n\
                 Hca 1 \"c\" # \"rack2 HCA-1\"\nSwitch 1 \"s\"";
    let subnet = Subnet::new(Topology::parse(text, LinkKind::InfiniBand).unwrap());
    for name in ["c", "rack2 HCA-1", "rack2", "0x100004", "0000:0000:0010:0005"] {
        assert_eq!(subnet.find_host(name), Ok(NodeId(2)), "{name}");
    }
    assert_eq!(subnet.find_host("rack1").unwrap_err(), r#""rack1" could be "a" or "b""#);
    assert!(subnet.find_host("s").unwrap_err().contains("not a host"));
    assert!(subnet.find_host("x").unwrap_err().contains("no node has"));
}
