//! `--capture`: tshark reads the file with no setting.

use crate::harness::{Host, checkout, python};
use crate::network::{PORT, transfer};
use rustix::process::{Signal, kill_process};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

/// The given fields of each packet that passes `filter`. All must decode as InfiniBand or
/// Omni-Path, without complaint.
#[track_caller]
pub fn decode(host: &Host, file: &str, filter: &str, fields: &str) -> Vec<Vec<String>> {
    let fields = format!("frame.protocols {fields}").replace(' ', " -e ");
    let line = format!("tshark -r {file} -Y '{filter}' -T fields -e {fields}");
    let output = host.command(&line).start().quietly().succeeds();
    let packets = output.stdout.lines().map(|line| {
        let (protocols, fields) = line.split_once('\t').unwrap();
        assert!(protocols.contains("infiniband") || protocols.contains("opa"), "{line}");
        assert!(!protocols.contains("malformed"), "{line}");
        fields.split('\t').map(String::from).collect()
    });
    packets.collect()
}

/// `packets` has the summary line of each packet of an `rping`.
#[track_caller]
pub fn assert_whole_connection(packets: &[Vec<String>]) {
    let mut summaries = packets.iter().map(|packet| &packet[0]);
    for step in [
        "ConnectRequest",
        "ConnectReply",
        "Send Only",
        "RDMA Read Request",
        "RDMA Read Response",
        "RDMA Write",
        "DisconnectRequest",
    ] {
        assert!(summaries.any(|summary| summary.contains(step)), "no {step} in {packets:?}");
    }
}

fn rping(options: &str, address: &str) -> Host {
    let host = Host::new();
    host.command(&format!("softhca up --capture all.pcapng {options}")).succeeds();
    let rping = format!("rping -a {address} -C 5 -S 9000 -V");
    host.rdma_pair(host.run(&format!("{rping} -s")), host.run(&format!("{rping} -c")));
    let packets = decode(&host, "all.pcapng", "", "_ws.col.Info");
    assert_whole_connection(&packets);
    assert_eq!(host.status()["nodes"][0]["ports"][0]["traffic"]["sent_packets"], packets.len());
    host
}

#[test]
fn a_local_rping_is_all_there() {
    for address in ["127.0.0.1", "::1"] {
        let host = rping("", address);
        host.install(checkout("crates/softhca/tests/python/check_icrcs.py"));
        let confirmed =
            host.command(&format!("{} bin/check_icrcs.py all.pcapng", python().display()));
        assert!(confirmed.succeeds().stdout.trim().parse::<u32>().unwrap() > 50);
    }
}

#[test]
fn infiniband_and_its_mads_decode() {
    let host = rping("--link ib --lid 7", "127.0.0.1");
    host.run("sh -c 'smpquery nodeinfo 7 && perfquery'").succeeds();
    let packets = decode(&host, "all.pcapng", "", "infiniband.lrh.dlid _ws.col.Info");
    for summary in ["SubnGet(NodeInfo)", "SubnGetResp(NodeInfo)", "PERF (PortCounters)"] {
        assert!(
            packets.iter().any(|packet| packet[0] == "7" && packet[1].contains(summary)),
            "{packets:?}"
        );
    }
}

#[test]
fn omni_path_decodes_and_keeps_its_whole_lids() {
    let host = Host::new().with_options("--link opa --lid 0x10001 --capture all.pcapng");
    host.rdma_pair(host.run("rping -s -C 1"), host.run("rping -c -a 127.0.0.1 -C 1"));
    let packets = decode(&host, "all.pcapng", "", "frame.comment");
    assert!(packets.len() > 10 && packets.iter().all(|packet| packet[0].ends_with("DLID 0x10001")));
    host.run("opainfo").succeeds();
    let summaries = decode(&host, "all.pcapng", "", "_ws.col.Info").concat();
    assert!(summaries.iter().any(|summary| summary.contains("PerfGetResp(PortStatus)")));
}

#[test]
fn both_directions_of_the_network_are_there() {
    let (near, far) = Host::linked(1500);
    near.command("softhca up --netdev eth0 --capture all.pcapng").succeeds();
    let rping = "rping -a 192.0.2.1 -C 5 -S 9000 -V";
    near.rdma_pair(
        near.run(&format!("{rping} -s")),
        far.run_with("--netdev eth0", &format!("{rping} -c")),
    );
    assert_whole_connection(&decode(&near, "all.pcapng", "", "_ws.col.Info"));
}

#[test]
fn the_file_is_private_and_survives_a_crash() {
    let host = Host::isolated().with_options("--capture all.pcapng");
    host.command("sh -c 'echo old >all.pcapng'").succeeds();
    fs::set_permissions(host.path("all.pcapng"), Permissions::from_mode(0o666)).unwrap();
    let server = transfer(&host, "-s 5000", "192.0.2.1", "").start();
    server.wait_for_listener(PORT);
    let client = transfer(&host, "-s 5000 -p", "192.0.2.1", "192.0.2.1").start();
    client.wait_for_output("under way");
    let message = host.run_with("--fabric second-$$", "true").fails().stderr;
    assert!(message.contains("another fabric is writing it"), "{message}");

    kill_process(crate::lifecycle::daemon_of(&host).unwrap(), Signal::KILL).unwrap();
    drop((server, client));
    assert_eq!(host.path("all.pcapng").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let opcodes = decode(&host, "all.pcapng", "", "infiniband.bth.opcode").concat().join(" ");
    // A write, a read, two atomics and a send, each with its answer.
    assert!(opcodes.starts_with("6 8 17") || opcodes.starts_with("6 17 8 17"), "{opcodes}");
    assert!(opcodes.contains("12 13 15 20 18 19 18 0"), "{opcodes}");
}

#[test]
fn a_file_that_cannot_be_written_is_refused() {
    let host = Host::new();
    for (file, cause) in [("missing/all.pcapng", "No such file"), ("/dev/null", "not a plain file")]
    {
        let message = host.run_with(&format!("--capture {file}"), "true").fails().stderr;
        assert!(message.contains(cause), "{message}");
    }
}
