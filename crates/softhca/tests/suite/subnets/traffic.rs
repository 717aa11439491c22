//! Verbs traffic on InfiniBand.

use super::{Lab, TWO_SWITCHES, assert_has, field};
use crate::behaviour::{self, Side};
use crate::harness::{Host, free_port, pair};
use rustix::process::Signal;
use std::fs;

impl Lab {
    /// A port's counter, with data in bytes.
    fn counter(&self, lid: u32, port: u8, name: &str) -> u64 {
        let report = self.ask(&format!("perfquery -t 5000 -x {lid} {port}"));
        field(&report, name).parse::<u64>().unwrap() * if name.ends_with("Data") { 4 } else { 1 }
    }

    /// Runs a program that meets its peer over TCP, with a on the sending side.
    fn pair(&self, program: &str) {
        let port = free_port();
        let line = format!("{program} -p {port}");
        pair(self.on("c", &line), port, self.on("a", &format!("{line} localhost")));
    }

    /// The port by which the left switch sends to c.
    fn exit_towards_c(&self) -> u8 {
        field(&self.ask("ibroute -t 5000 -n 11 3 3"), "0x0003").parse().unwrap()
    }
}

#[test]
fn one_host_is_active_without_a_manager() {
    let host = Host::new().with_options("--link ib --lid 7");
    let info = host.run("ibv_devinfo").succeeds().stdout;
    assert_has(&info, &["PORT_ACTIVE", "port_lid: 7", "link_layer: InfiniBand"]);
    for program in ["ibv_rc_pingpong -c -n 20", "ibv_ud_pingpong -n 20"] {
        let port = free_port();
        let line = format!("{program} -p {port}");
        pair(host.run(&line), port, host.run(&format!("{line} localhost")));
    }
    for (server, client) in
        [("ucmatose", "ucmatose -s 127.0.0.1"), ("udaddy", "udaddy -s 127.0.0.1")]
    {
        host.rdma_pair(host.run(server), host.run(client));
    }
}

#[test]
fn nothing_flows_before_a_manager_has_run() {
    let lab = Lab::new("", TWO_SWITCHES);
    let [sender, _receiver] = lab.start_echo("rc -1 0", "a", "c");
    let sender = sender.wait();
    assert_has(&sender.stdout, &["retry counter exceeded"]);
    assert_has(&sender.stderr, &["no subnet manager has made port 1 of \"a\" active"]);
}

#[test]
fn data_crosses_the_subnet_and_shows_in_the_counters_on_its_way() {
    let lab = Lab::managed(TWO_SWITCHES);
    lab.pair("ibv_rc_pingpong -c -n 20");
    assert_has(&lab.echo("rc -1 0", "a", "c")[1].stdout, &["port lid 0x3, source lid 0x1"]);
    assert_has(&lab.echo("ud -1 0", "a", "c")[0].stdout, &["source lid 0x3, source gid none"]);
    assert_has(&lab.echo("ud 0 0", "a", "c")[0].stdout, &["source gid fe80::10:5"]);

    let exit = lab.exit_towards_c();
    let (out, into) = ("PortXmitData", "PortRcvData");
    let on_route = [(1, 1, out), (11, exit, out), (12, exit, into), (12, 1, out), (3, 1, into)];
    let elsewhere = [(11, 8 - exit, out), (2, 1, into), (3, 1, out)];
    for (program, reverse) in [("ib_write_bw", false), ("ib_read_bw", true)] {
        let places = match reverse {
            false => [&on_route[..], &elsewhere].concat(),
            true => vec![(3, 1, out), (12, 1, into), (1, 1, into)],
        };
        let read = || places.iter().map(|&(lid, port, name)| lab.counter(lid, port, name));
        let before: Vec<_> = read().collect();
        lab.pair(&format!("{program} -s 65536 -n 500"));
        for ((after, before), place) in read().zip(before).zip(&places) {
            let sent = if !reverse && elsewhere.contains(place) { 0 } else { 500 * 65536 };
            // Headers and management traffic add a little.
            assert!(
                (sent..sent + 400_000).contains(&(after - before)),
                "{place:?} {before} {after}"
            );
        }
    }
}

#[test]
fn hosts_in_different_partitions_cannot_talk() {
    let mut lab = Lab::new("", TWO_SWITCHES);
    let partitions = "Default=0x7fff : ALL=limited, SELF=full;\n\
                      red=0x11 : 0x100003=full, 0x100005=full;\nblue=0x22 : 0x100007=full;\n";
    fs::write(lab.host.path("partitions.conf"), partitions).unwrap();
    lab.start_manager("--Pconfig partitions.conf");
    let keys = |node| lab.on(node, "sh -c 'cat /sys/class/infiniband/*/ports/1/pkeys/[01]'");
    assert_eq!(keys("b").succeeds().stdout, "0x7fff\n0x8011\n");
    assert_eq!(keys("d").succeeds().stdout, "0x7fff\n0x8022\n");

    lab.echo("rc -1 1", "b", "c");
    lab.echo("rc -1 0", "a", "d");
    for (index, peer) in [(1, "d"), (0, "c")] {
        let [sender, receiver] = lab.start_echo(&format!("rc -1 {index}"), "b", peer);
        assert_has(&sender.wait().stdout, &["retry counter exceeded"]);
        assert!(!receiver.has_ended());
    }
    let port = free_port();
    let write = format!("ib_write_bw --pkey_index=1 -u 10 -n 20 -p {port}");
    let target = lab.on("d", &write).start();
    target.wait_for_listener(port);
    assert_has(&lab.on("b", &format!("{write} localhost")).fails().stderr, &["Failed status 12"]);

    lab.on("b", "perfquery -t 50 4").fails();
    lab.wait_for_manager("a trap told of the wrong key", || lab.log().contains("num:257"));
}

#[test]
fn opensm_routes_round_a_disabled_link() {
    let mut lab = Lab::new("", TWO_SWITCHES);
    lab.start_manager("--sweep 0");
    let exit = lab.exit_towards_c();
    lab.ask(&format!("ibportstate 11 {exit} disable"));
    lab.wait_for_manager("it swept again", || lab.log().matches("SUBNET UP").count() > 1);
    assert_has(&lab.log(), &["num:128 (Link state change)"]);
    assert_eq!(lab.exit_towards_c(), 8 - exit);
    assert_has(&lab.ask("iblinkinfo"), &["Down/Disabled"]);

    let before = lab.counter(11, 8 - exit, "PortXmitData");
    lab.echo("rc -1 0", "a", "c");
    assert!(lab.counter(11, 8 - exit, "PortXmitData") > before + (1 << 20));

    lab.ask(&format!("ibportstate 11 {exit} enable"));
    let state = || lab.ask(&format!("smpquery portinfo 11 {exit}"));
    lab.wait_for_manager("the link was active", || field(&state(), "\nLinkState") == "Active");
}

#[test]
fn a_connection_outlives_the_link_that_it_was_using() {
    let lab = Lab::managed(TWO_SWITCHES);
    let exit = lab.exit_towards_c();
    let port = free_port();
    // Events keep the two from spinning, and the count outlasts the test.
    let line = format!("ibv_rc_pingpong --events --chk --iters 100000000 -p {port}");
    let server = lab.on("c", &line).start();
    server.wait_for_listener(port);
    let client = lab.on("a", &format!("{line} localhost")).start();
    let flows_by = |exit| {
        let enough = lab.counter(11, exit, "PortXmitData") + 1_000_000;
        client.wait_until("data flowed", || lab.counter(11, exit, "PortXmitData") > enough);
    };
    flows_by(exit);
    // Stopped, it cannot use up its retries before a slow manager has acted.
    server.signal(Signal::STOP);
    client.signal(Signal::STOP);
    lab.host.command(&format!("softhca fault link=left/{exit}:down")).succeeds();
    lab.wait_for_manager("it swept again", || lab.log().matches("SUBNET UP").count() > 1);
    server.signal(Signal::CONT);
    client.signal(Signal::CONT);
    flows_by(8 - exit);
}

#[test]
fn a_request_fails_once_the_way_back_has_gone() {
    for memory in ["", "--shared-memory"] {
        let mut lab = Lab::new("", TWO_SWITCHES);
        lab.start_manager("--sweep 0");
        lab.host.compile("unroute", "cc unroute.c -libumad");
        let on = |options| Side { host: &lab.host, options, address: "lid" };
        let case = format!("{memory} staged.the_way_back_is_removed");
        let sides = behaviour::start("behaviour", on("--node a"), on("--node c"), &case);
        // The right switch forgets a.
        behaviour::step_in(&lab.host, &sides[0], |_| drop(lab.ask("unroute 1 1 3")));
        behaviour::finish(sides);
    }
}

#[test]
fn programs_hear_what_the_manager_does_to_their_port() {
    let mut lab = Lab::new("", &TWO_SWITCHES.replace("# lid 2\n", "\n"));
    let watcher = lab.on("b", "stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_for_output("async event FD");
    lab.start_manager("");
    for event in ["LID_CHANGE", "SM_CHANGE", "CLIENT_REREGISTER", "PORT_ACTIVE"] {
        watcher.wait_for_output(event);
    }
    lab.ask("ibportstate -D 0,1 2 disable");
    watcher.wait_for_output("PORT_ERR");
    assert_has(&lab.on("b", "ibstat").succeeds().stdout, &["State: Down", "Polling"]);
}

#[test]
fn rdma_cm_connects_to_the_node_that_listens() {
    let lab = Lab::managed(TWO_SWITCHES);
    let before = lab.counter(4, 1, "PortRcvData");
    lab.rping("d", "b");
    assert!(lab.counter(4, 1, "PortRcvData") > before + 10 * 60_000);
}

#[test]
fn a_multicast_reaches_another_node() {
    let lab = Lab::managed(TWO_SWITCHES);
    let line = "stdbuf -oL mckey -m 239.1.2.3 -b 127.0.0.1 -C 5";
    let receiver = lab.on("c", line).start();
    receiver.wait_for_output("receiving data transfers");
    lab.on("a", &format!("{line} -s")).succeeds();
    receiver.succeeds();
    assert_eq!(lab.counter(1, 1, "PortMulticastXmitPkts"), 5);
}

mod between_nodes {
    use super::*;

    behaviour::every_group!(|group| {
        let lab = Lab::managed(TWO_SWITCHES);
        let on = |options| Side { host: &lab.host, options, address: "lid" };
        behaviour::check(on("--node a"), on("--node c"), group);
    });
}
