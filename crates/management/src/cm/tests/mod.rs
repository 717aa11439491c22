//! Two hosts on a virtual clock, joined by a link that can lose and repeat MADs.

mod bench;
mod one_address;

use super::rdma::EventKind::*;
use super::ucma::{abi, command};
use super::*;
use bench::{Bench, CLIENT, SERVER, address, parameters};
use std::time::Duration;
use wire::cm::Message;
use zerocopy::{FromBytes, FromZeros};

const RTR: u32 = 2;
const RTS: u32 = 3;

#[test]
fn both_queue_pairs_get_matching_attributes() {
    let mut bench = Bench::new();
    bench.listen("10.0.0.2:7471", 0);
    let active = bench.route("10.0.0.2:7471");
    let offer = abi::Parameters {
        responder_resources: 4,
        initiator_depth: 16,
        retry_count: 10,
        ..parameters(17, b"hi")
    };
    bench.connect(active, offer).unwrap();

    let (passive, request) = bench.expect(SERVER, ConnectRequest);
    assert_eq!((request.responder_resources, request.initiator_depth), (16, 4));
    assert_eq!((request.private_data_length, &request.private_data[..3]), (56, &b"hi\0"[..]));
    let answer = abi::Parameters {
        responder_resources: 8,
        initiator_depth: 4,
        rnr_retry_count: 3,
        ..parameters(18, b"ho")
    };
    bench.accept(SERVER, passive, answer).unwrap();
    let (_, reply) = bench.expect(CLIENT, ConnectResponse);
    assert_eq!((reply.private_data_length, &reply.private_data[..3]), (196, &b"ho\0"[..]));

    let [near, far] = [(CLIENT, active), (SERVER, passive)]
        .map(|(side, id)| [RTR, RTS].map(|state| bench.qp_attributes(side, id, state).unwrap()));
    assert_eq!((near[0].destination_qpn, far[0].destination_qpn), (18, 17));
    assert_eq!((near[0].receive_psn, near[1].send_psn), (far[1].send_psn, far[0].receive_psn));
    assert_eq!((near[0].max_dest_rd_atomic, near[1].max_rd_atomic), (4, 8));
    assert_eq!((far[0].max_dest_rd_atomic, far[1].max_rd_atomic), (8, 4));
    assert_eq!((near[1].retry_count, far[1].retry_count, near[1].rnr_retry_count), (7, 7, 3));
    assert_eq!((near[1].timeout, far[1].timeout), (17, 17));
    assert_eq!({ near[0].address.flow_label }, { far[0].address.flow_label });
    assert_eq!((near[0].mask, near[1].mask), (0x12_9181, 0x1_2e01));
}

#[test]
fn the_flow_label_comes_from_the_ports() {
    let mut bench = Bench::new();
    let id = bench.create(CLIENT, PortSpace::Tcp);
    bench.bind(CLIENT, id, "10.0.0.1:40000").unwrap();
    bench.resolve(id, "10.0.0.2:7471");
    bench.connect(id, parameters(17, b"")).unwrap();
    assert!(matches!(&bench.sent[0], Message::Request(request) if request.flow_label == 0x3_08ef));
}

#[test]
fn a_request_without_a_listener_is_rejected_at_once() {
    let mut bench = Bench::new();
    bench.listen("10.0.0.2:1", 0);
    let id = bench.route("10.0.0.2:2");
    bench.connect(id, parameters(17, b"")).unwrap();
    assert_eq!(bench.outcome(CLIENT), Some((Rejected as u32, 8)));
    assert!(bench.is_at_rest());
}

#[test]
fn a_request_waits_a_second_for_a_program_that_has_bound_the_port() {
    let mut bench = Bench::new();
    let late = bench.create(SERVER, PortSpace::Tcp);
    bench.bind(SERVER, late, "10.0.0.2:7471").unwrap();
    for qpn in [17, 18] {
        let id = bench.route("10.0.0.2:7471");
        bench.connect(id, parameters(qpn, b"")).unwrap();
        bench.wait(Duration::from_millis(600));
    }
    assert_eq!([CLIENT; 2].map(|side| bench.outcome(side)), [Some((Rejected as u32, 8)), None]);
    bench.write(SERVER, command::LISTEN, abi::WithValue { id: late, value: 0 }).unwrap();
    assert_eq!({ bench.expect(SERVER, ConnectRequest).1.qpn }, 18);
}

#[test]
fn a_request_waits_for_a_server_that_listens_again() {
    let mut bench = Bench::new();
    bench.establish(17, 18);
    bench.ask::<u32>(SERVER, command::DESTROY_ID, abi::DestroyId { response: 0, id: 0 }).unwrap();
    let id = bench.route("10.0.0.2:7471");
    bench.connect(id, parameters(19, b"")).unwrap();
    bench.listen("10.0.0.2:7471", 0);
    bench.expect(SERVER, ConnectRequest);
}

#[test]
fn a_silent_peer_is_asked_sixteen_times() {
    let mut bench = Bench::new();
    bench.loss = 1.0;
    let id = bench.route("10.0.0.2:7471");
    bench.connect(id, parameters(17, b"")).unwrap();
    bench.wait(Duration::from_secs(68));
    assert_eq!((bench.outcome(CLIENT), bench.sent.len()), (None, 16));
    bench.wait(Duration::from_secs(1));
    assert_eq!(bench.outcome(CLIENT), Some((Unreachable as u32, -libc::ETIMEDOUT)));
}

#[test]
fn a_receipt_keeps_the_requester_waiting_for_a_slow_program() {
    let mut bench = Bench::new();
    bench.listen("10.0.0.2:7471", 0);
    let active = bench.route("10.0.0.2:7471");
    bench.connect(active, parameters(17, b"")).unwrap();
    let (passive, _) = bench.expect(SERVER, ConnectRequest);
    bench.wait(Duration::from_secs(200));
    assert!(matches!(
        bench.sent[..3],
        [Message::Request(_), Message::Request(_), Message::Receipt(_)]
    ));
    assert_eq!((bench.outcome(SERVER), bench.outcome(CLIENT)), (None, None));
    bench.accept(SERVER, passive, parameters(18, b"")).unwrap();
    bench.expect(CLIENT, ConnectResponse);
}

#[test]
fn every_event_comes_once_over_a_bad_link() {
    for seed in 0..200 {
        let mut bench = Bench::new();
        (bench.random, bench.loss, bench.duplication) = (fastrand::Rng::with_seed(seed), 0.2, 0.3);
        let (active, passive) = bench.establish(17, 18);
        bench.disconnect(CLIENT, active);
        bench.expect(SERVER, Disconnected);
        bench.disconnect(SERVER, passive);
        bench.expect(CLIENT, Disconnected);
        bench.wait(Duration::from_secs(100));
        for side in [CLIENT, SERVER] {
            assert_eq!(bench.outcome(side), Some((TimeWaitExit as u32, 0)), "seed {seed}");
            assert_eq!(bench.outcome(side), None, "seed {seed}");
        }
        assert!(bench.is_at_rest(), "seed {seed}");
    }
}

#[test]
fn disconnections_that_cross_end_both_sides() {
    let mut bench = Bench::new();
    let (active, passive) = bench.establish(17, 18);
    bench.loss = 1.0;
    bench.disconnect(CLIENT, active);
    bench.loss = 0.0;
    bench.disconnect(SERVER, passive);
    assert_eq!(
        [CLIENT, SERVER].map(|side| bench.outcome(side)),
        [Some((Disconnected as u32, 0)); 2]
    );
}

#[test]
fn data_establishes_a_connection_whose_confirmation_is_lost() {
    let mut bench = Bench::new();
    let (active, passive) = bench.reply(17, 18);
    bench.loss = 1.0;
    bench.accept(CLIENT, active, FromZeros::new_zeroed()).unwrap();
    let notify = abi::WithValue { id: passive, value: 4 };
    bench.write(SERVER, command::NOTIFY, notify).unwrap();
    assert_eq!(bench.outcome(SERVER), Some((Established as u32, 0)));
    assert_eq!(bench.write(SERVER, command::NOTIFY, notify), Err(Error::AlreadyEstablished));
}

#[test]
fn a_queue_pair_in_use_is_stale_and_its_old_connection_ends() {
    let mut bench = Bench::new();
    bench.establish(17, 18);
    let again = bench.route("10.0.0.2:7471");
    bench.connect(again, parameters(17, b"")).unwrap();
    assert_eq!(bench.outcome(CLIENT), Some((Disconnected as u32, 0)));
    assert_eq!(bench.outcome(CLIENT), Some((Rejected as u32, 10)));
}

#[test]
fn closing_a_channel_tells_every_peer_and_frees_its_ports() {
    let mut bench = Bench::new();
    bench.establish(17, 18);
    let waiting = bench.route("10.0.0.2:7471");
    bench.connect(waiting, parameters(19, b"")).unwrap();
    bench.reopen(SERVER);
    let mut outcomes = [bench.outcome(CLIENT), bench.outcome(CLIENT)];
    outcomes.sort();
    assert_eq!(outcomes, [Some((Rejected as u32, 28)), Some((Disconnected as u32, 0))]);
    bench.listen("10.0.0.2:7471", 0);
}

#[test]
fn a_full_backlog_delays_a_request() {
    let mut bench = Bench::new();
    bench.listen("10.0.0.2:7471", 1);
    for qpn in [17, 18] {
        let id = bench.route("10.0.0.2:7471");
        bench.connect(id, parameters(qpn, b"")).unwrap();
    }
    bench.expect(SERVER, ConnectRequest);
    assert_eq!(bench.outcome(SERVER), None);
    assert_eq!({ bench.expect(SERVER, ConnectRequest).1.qpn }, 18);
}

#[test]
fn the_network_cannot_name_loopback() {
    let mut bench = Bench::new();
    bench.listen("127.0.0.1:7471", 0);
    // The last four bytes of the destination in the request's IP header.
    bench.tamper = |mad| {
        if matches!(Message::parse(mad), Ok((_, Message::Request(_)))) {
            mad[196..200].copy_from_slice(&[127, 0, 0, 1]);
        }
    };
    let id = bench.route("10.0.0.2:7471");
    bench.connect(id, parameters(17, b"")).unwrap();
    assert_eq!(bench.outcome(CLIENT), Some((Rejected as u32, 8)));
}

#[test]
fn no_time_wait_is_reported_after_a_rejection() {
    let mut bench = Bench::new();
    let (active, _) = bench.reply(17, 18);
    let destroy = abi::DestroyId { response: 0, id: active };
    bench.ask::<u32>(CLIENT, command::DESTROY_ID, destroy).unwrap();
    assert_eq!(bench.outcome(SERVER), Some((Rejected as u32, 28)));
    bench.wait(Duration::from_secs(100));
    assert!(bench.is_at_rest() && bench.event(SERVER).is_none());
}

#[test]
fn a_host_that_never_answers_is_given_the_callers_time() {
    let mut bench = Bench::new();
    let (id, destination) = (bench.create(CLIENT, PortSpace::Tcp), address("10.0.0.99:6").0);
    let resolve = abi::ResolveIp { source: [0; _], destination, id, timeout: 2000 };
    bench.write(CLIENT, command::RESOLVE_IP, resolve).unwrap();
    bench.wait(Duration::from_millis(1999));
    assert!(bench.event(CLIENT).is_none());
    bench.wait(Duration::from_millis(1));
    assert_eq!(bench.outcome(CLIENT), Some((AddressError as u32, -libc::ETIMEDOUT)));
    bench.resolve(id, "10.0.0.2:6");
}

#[test]
fn a_lookup_names_the_datagram_queue_pair_despite_loss() {
    let mut bench = Bench::new();
    let listener = bench.create(SERVER, PortSpace::Udp);
    bench.bind(SERVER, listener, "0.0.0.0:7471").unwrap();
    bench.write(SERVER, command::LISTEN, abi::WithValue { id: listener, value: 0 }).unwrap();
    let id = bench.create(CLIENT, PortSpace::Udp);
    bench.resolve(id, "10.0.0.2:7471");
    bench.connect(id, parameters(17, &[1; 180])).unwrap();
    let (passive, _) = bench.expect(SERVER, ConnectRequest);
    bench.loss = 1.0;
    bench.accept(SERVER, passive, parameters(18, b"")).unwrap();
    bench.loss = 0.0;
    bench.wait(Duration::from_secs(5));
    let event = bench.event(CLIENT).unwrap();
    let found = abi::DatagramParameters::read_from_bytes(&event.parameters).unwrap();
    assert_eq!((event.kind, found.qpn, found.qkey), (Established as u32, 18, 0x0123_4567));
    assert_eq!(bench.outcome(SERVER), None);
}

#[test]
fn addresses_conflict_as_in_linux() {
    let errno = |first: &str, second: &str| {
        let mut bench = Bench::new();
        let [one, other] = [(); 2].map(|()| bench.create(SERVER, PortSpace::Tcp));
        bench.bind(SERVER, one, first).unwrap();
        bench.bind(SERVER, other, second).err().map(|error| error.errno())
    };
    assert_eq!(errno("10.0.0.2:1", "10.0.0.2:1"), Some(libc::EADDRINUSE));
    assert_eq!(errno("0.0.0.0:1", "10.0.0.2:1"), Some(libc::EADDRNOTAVAIL));
    assert_eq!(errno("0.0.0.0:1", "[::]:1"), Some(libc::EADDRNOTAVAIL));
    assert_eq!(errno("10.0.0.2:1", "10.0.0.9:2"), Some(libc::EADDRNOTAVAIL));
    assert_eq!(errno("10.0.0.2:1", "127.0.0.1:1"), Some(libc::EADDRNOTAVAIL));
    assert_eq!(errno("10.0.0.2:0", "10.0.0.2:0"), None);
}

#[test]
fn the_commands_from_before_af_ib_work_too() {
    let mut bench = Bench::new();
    let id = bench.create(CLIENT, PortSpace::Tcp);
    let bind = abi::BindIp { response: 0, address: address("10.0.0.1:5").0, id };
    bench.write(CLIENT, command::BIND_IP, bind).unwrap();
    let resolve =
        abi::ResolveIp { source: [0; _], destination: address("10.0.0.2:6").0, id, timeout: 0 };
    bench.write(CLIENT, command::RESOLVE_IP, resolve).unwrap();
    bench.write(CLIENT, command::RESOLVE_ROUTE, abi::Plain { id }).unwrap();
    let query = abi::Query { response: 0, id, subject: 0 };
    let route: abi::Route = bench.ask(CLIENT, command::QUERY_ROUTE, query).unwrap();
    assert_eq!((route.path_count, route.source), (1, bind.address));
    assert_eq!(route.paths[0].dgid[10..], [0xff, 0xff, 10, 0, 0, 2]);
}

#[test]
fn random_commands_and_mads_leave_another_channel_alone() {
    let mut bench = Bench::new();
    let (active, _) = bench.establish(17, 18);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        bench.meddle(&mut random);
    }
    assert_eq!(bench.outcome(CLIENT), None);
    bench.disconnect(CLIENT, active);
    assert_eq!(bench.outcome(SERVER), Some((Disconnected as u32, 0)));
}
