//! The connection manager, under the stock librdmacm: our own cases, then its example programs.

use crate::harness::{Host, Output, Running, conda, wait_until};
use rustix::process::Signal;
use std::fs;

const BUILD: &str = "rdma_cm/cm.c -lrdmacm -libverbs";

fn start(host: &Host, options: &str, name: &str) -> Running {
    host.compile("cm_cases", &format!("cc rdma_cm/cases.c {BUILD}"));
    host.run_with(options, &format!("cm_cases {name}")).start()
}

#[track_caller]
fn case(options: &str, name: &str) -> Output {
    start(&Host::isolated(), options, name).succeeds()
}

/// Each case runs on RoCE and on InfiniBand. It prints the given cause, or with none, nothing.
macro_rules! cases {
    ($($name:ident: $cause:literal,)*) => {$(
        #[test]
        fn $name() {
            for link in ["--link roce", "--link ib"] {
                let printed = case(link, stringify!($name)).stderr;
                assert!(printed.contains($cause) && printed.is_empty() == $cause.is_empty());
            }
        }
    )*};
}

cases! {
    private_data: "57 bytes of private data do not fit: this message holds 56",
    read_depths: "",
    disconnection: "",
    no_listener: "127.0.0.1:7471 is rejected with reason 8: nothing listens there",
    foreign_address: "cannot resolve 192.0.2.200:7471",
    wildcard: "",
    options: "192.0.2.1:7471 is in use",
    loopback: "192.0.2.1:7471 overlaps 127.0.0.1:7471",
    flush_rights: "",
    completions_come_before_a_disconnection: "",
    a_readable_channel_has_its_event: "",
    polled_channel: "",
    blocking_channel: "",
    channel_closed_under_a_waiter: "",
    migration: "",
    killed_peer: "",
    malformed_commands: "the command is cut short",
    infiniband_addresses: "",
    datagram_lookup: "",
    multicast: "",
}

#[test]
fn a_request_that_waits_for_its_listener_is_counted() {
    let host = Host::new();
    host.command("softhca up").succeeds();
    start(&host, "", "late_listener").succeeds();
    assert_eq!(host.counter("quirk_listener_waits"), 1);
}

#[test]
fn a_host_that_does_not_exist_is_an_address_error_after_the_timeout() {
    assert!(case("--netdev eth0", "absent_host").stderr.contains("cannot resolve 192.0.2.99"));
}

#[track_caller]
fn disturbed(name: &str, disturb: impl FnOnce(&Host)) {
    let host = Host::isolated();
    let program = start(&host, "--netdev eth0", name);
    program.wait_for_output("ready");
    disturb(&host);
    program.succeeds();
}

#[test]
fn a_new_hardware_address_is_an_address_change() {
    disturbed("address_change", |host| _ = host.administer("ip link set eth0 address 2:0:0:0:0:7"));
}

#[test]
fn the_device_is_removed_with_its_interface_its_fabric_or_a_fatal_fault() {
    disturbed("device_removal", |host| _ = host.administer("ip link delete eth0"));
    for line in ["softhca down", "softhca fault fatal"] {
        disturbed("device_removal", |host| _ = host.command(line).succeeds());
    }
}

/// Runs a server and its client, neither of which may draw a complaint from softhca.
#[track_caller]
fn clean_pair(host: &Host, server: &str, client: &str) -> (Output, Output) {
    let (server, client) = host.rdma_pair(host.run(server), host.run(client));
    assert!(!server.stderr.contains("softhca") && !client.stderr.contains("softhca"));
    (server, client)
}

#[test]
fn rping_on_every_kind_of_address() {
    let host = Host::isolated();
    for address in ["127.0.0.1", "::1", "192.0.2.1", "2001:db8::1"] {
        let rping = format!("rping -a {address} -C 20 -S 4000 -V");
        let (_, client) = clean_pair(&host, &format!("{rping} -s"), &format!("{rping} -c -v"));
        assert!(client.stdout.contains("rdma-ping-19"));
    }
}

#[test]
fn rping_with_a_persistent_server() {
    // Debian's mixes up requests that arrive together.
    for (rping, at_once) in [("rping".into(), 1), (conda().join("bin/rping"), 3)] {
        let (host, rping) = (Host::new(), rping.display());
        let server = host.run(&format!("{rping} -s -P -V")).start();
        host.wait_for_rdma_listener(&server);
        for _ in 0..4 {
            let start = |_| host.run("rping -c -a 127.0.0.1 -C 10 -V -v").start();
            for client in Vec::from_iter((0..at_once).map(start)) {
                assert!(client.succeeds().stdout.contains("rdma-ping-9"));
            }
        }
        assert!(!server.has_ended());
    }
}

/// Not the newest `rping`: as a client it can wait for ever, at exit, for an event that it has
/// discarded itself.
#[test]
fn ucmatose_from_the_newest_rdma_core() {
    let program = format!("{}/bin/ucmatose -c 4", conda().display());
    let (_, client) = clean_pair(&Host::new(), &program, &format!("{program} -s 127.0.0.1"));
    assert!(client.stdout.contains("data transfers complete"));
}

#[test]
fn rping_on_omni_path_with_an_extended_lid() {
    let host = Host::new().with_options("--link opa --lid 0x10001");
    let (_, client) = clean_pair(&host, "rping -s -C 10 -V", "rping -c -a 127.0.0.1 -C 10 -V -v");
    assert!(client.stdout.contains("rdma-ping-9"));
}

#[test]
fn the_port_tells_which_node_of_a_subnet_listens() {
    let host = Host::new();
    let topology = "Switch 2 \"s\"\n[1] \"a\"[1]\n[2] \"b\"[1]\n\n\
                    Hca 1 \"a\"\n[1] \"s\"[1]\n\nHca 1 \"b\"\n[1] \"s\"[2]\n";
    fs::write(host.path("two.net"), topology).unwrap();
    host.command("softhca up --link opa --lid 0xbfff --topology two.net").succeeds();
    let server = host.run_with("--node b", "rping -s -C 10 -S 1000 -V");
    host.rdma_pair(server, host.run_with("--node a", "rping -c -a 127.0.0.1 -C 10 -S 1000 -V"));
    for node in host.status()["nodes"].as_array().unwrap() {
        assert!(node["ports"][0]["traffic"]["sent_bytes"].as_u64().unwrap() >= 10_000, "{node}");
    }
}

#[test]
fn ucmatose() {
    for options in ["-c 16 -C 20", "-c 4 -m", "-t 32 -a 18"] {
        let program = format!("ucmatose {options}");
        let (_, client) = clean_pair(&Host::new(), &program, &format!("{program} -s 127.0.0.1"));
        assert!(client.stdout.contains("data transfers complete"));
    }
}

#[test]
fn udaddy() {
    let (_, client) = clean_pair(&Host::new(), "udaddy -c 4", "udaddy -c 4 -s 127.0.0.1");
    assert!(client.stdout.contains("data transfers complete"));
}

#[test]
fn mckey() {
    let host = Host::isolated();
    for (own, group) in [("192.0.2.1", "239.1.2.3"), ("2001:db8::1", "ff05::1234")] {
        let mckey = format!("stdbuf -oL mckey -b {own} -m {group} -C 50");
        let receivers = [(); 2].map(|()| host.run(&mckey).start());
        receivers.iter().for_each(|receiver| receiver.wait_for_output("joined dgid"));
        host.run(&format!("{mckey} -s")).succeeds();
        for receiver in receivers {
            assert!(receiver.succeeds().stdout.contains("data transfers complete"));
        }
    }
}

#[test]
fn rdma_server_and_client() {
    let (server, client) = clean_pair(&Host::new(), "rdma_server", "rdma_client");
    assert!(server.stdout.contains("end 0") && client.stdout.contains("end 0"));
}

#[test]
fn rdma_xclient_sends_inline_without_asking_for_room() {
    let (server, _) = clean_pair(&Host::new(), "rdma_xserver -c r", "rdma_xclient -c r");
    assert!(server.stdout.contains("end 0"));
}

#[test]
fn rsockets_stream_with_verified_data() {
    for program in ["rstream -T v", "rstream -T v -T b", "rstream -T v -T n", "riostream -T v"] {
        let program = format!("{program} -S 100000 -C 20 -I 3");
        let (_, client) = clean_pair(&Host::new(), &program, &format!("{program} -s 127.0.0.1"));
        assert!(client.stdout.contains("custom") && !client.stdout.contains("failed"));
    }
}

#[test]
fn rcopy_leaves_a_file_intact() {
    let host = Host::new();
    host.command("dd if=/dev/urandom of=original bs=9999991 count=1 iflag=fullblock").succeeds();
    let server = host.run("stdbuf -oL rcopy").start();
    host.wait_for_rdma_listener(&server);
    host.run("rcopy original 127.0.0.1:copy").succeeds();
    server.wait_for_output("closing...done");
    host.command("cmp original copy").succeeds();
}

#[test]
fn perftest_through_rdma_cm() {
    let host = Host::new();
    for verb in ["send", "write", "read", "atomic"] {
        for kind in ["lat", "bw"] {
            let program = format!("ib_{verb}_{kind} -R -F -n 200");
            let (_, client) = clean_pair(&host, &program, &format!("{program} 127.0.0.1"));
            assert!(client.stdout.contains(" 200 "));
        }
    }
}

/// The descriptors, mappings and resident kilobytes of both programs and of the daemon, once the
/// client has stopped itself after its `batch` and nothing is left of its connections.
fn holdings(host: &Host, cycles: &Running, batch: usize) -> Vec<[usize; 3]> {
    let read = |pid: &str, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    cycles.wait_until("the batch ended", || cycles.stdout().lines().count() == batch);
    let report = cycles.stdout();
    let words: Vec<_> = report.split_whitespace().collect();
    let (client, server) = (words[3], words[5]);
    wait_until("the client has stopped", || read(client, "status").contains("T (stopped)"));
    let mut status = serde_json::Value::Null;
    wait_until("the server has closed its end", || {
        status = host.status();
        status["connections"][0].is_null()
    });
    let holding = |pid: &str| {
        let memory = read(pid, "statm");
        let pages: usize = memory.split(' ').nth(1).unwrap().parse().unwrap();
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        [descriptors, read(pid, "maps").lines().count(), pages * rustix::param::page_size() / 1024]
    };
    [client, server, &status["daemon_pid"].to_string()].map(holding).into()
}

#[test]
fn ten_thousand_connections_leave_nothing_behind() {
    let host = Host::new();
    host.compile("cm_cycles", &format!("cc -O2 rdma_cm/cycles.c {BUILD}"));
    let cycles = host.run("cm_cycles 2000 10000 1").timeout(300).start();
    let before = holdings(&host, &cycles, 1);
    cycles.signal(Signal::CONT);
    let after = holdings(&host, &cycles, 2);
    cycles.signal(Signal::CONT);
    assert_eq!(cycles.succeeds().stderr, "");
    for (before, after) in before.iter().zip(&after) {
        assert!(after[0] <= before[0] && after[1] <= before[1], "{before:?} became {after:?}");
        assert!(after[2] < before[2] + 1024, "{before:?} became {after:?}");
    }
}
