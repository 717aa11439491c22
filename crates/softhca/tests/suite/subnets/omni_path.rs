//! Omni-Path fabrics, with LIDs that need more than 16 bits.

use super::{Lab, assert_has, field};
use crate::harness::{Host, free_port, pair};

/// The LIDs of a, b and c have the same low 16 bits.
const EXTENDED: &str = r#"
Switch 48 "edge"
[1] "a"[1]
[2] "b"[1]
[3] "c"[1]

Hca 1 "a" # lid 0x10001
Hca 1 "b" # lid 0x20001
Hca 1 "c" # lid 1
"#;

#[test]
fn the_tools_show_a_port_with_an_extended_lid() {
    let host = Host::new().with_options("--link opa --lid 0x10001");
    let ask = |line| host.run(line).succeeds().stdout;
    assert_has(
        &ask("opainfo"),
        &["PortState: Active", "LID: 0x00010001", "Act: 25Gb", "5 (Excellent)"],
    );
    assert_has(&ask("opasmaquery"), &["Type: FI", "BaseVersion: 128", "PartitionCap: 16"]);
    assert_has(&ask("opasmaquery -o portinfo"), &["LID: 0x00010001", "NeighborNodeType: Switch"]);
    assert_has(&ask("opasmaquery -o pkey"), &["0x8001 0x7fff 0xffff 0x0000"]);
    assert_has(&ask("opapmaquery"), &["Port Number 1", "Rcv Constraint 0"]);
    assert_has(&ask("ibv_devinfo"), &["PORT_ACTIVE", "sm_lid: 0 port_lid: 0"]);
    assert_eq!(ask("cat /sys/class/infiniband/softhca0/ports/1/lid"), "0x10001\n");
}

#[test]
fn the_tools_reach_other_nodes() {
    let lab = Lab::new("--link opa --lid 0x30000", EXTENDED);
    for (target, name) in [("-l 0x20001", "b"), ("-l 1", "c"), ("-l 0x30000", "edge"), ("1 2", "b")]
    {
        assert_eq!(lab.ask(&format!("opasmaquery -o desc {target}")).trim(), name);
    }
    assert_has(&lab.ask("opasmaquery -o swaggr -l 0x30000"), &["Type: SW", "Top: 0x00030000"]);
    assert_has(&lab.ask("opasmaquery -o linfdb -l 0x30000 -f 0x20001"), &["0x00020001 -> Port 2"]);
    for record in ["getdatacounters", "geterrorcounters", "geterrorinfo"] {
        let report = lab.ask(&format!("opapmaquery -o {record} -l 0x30000 -n 0xc"));
        assert_has(&report, &["Port Number 2", "Port Number 3"]);
    }
    lab.ask("opaportconfig -l 0x30000 -m 2 disable");
    assert_has(&lab.on("b", "opainfo").succeeds().stdout, &["PhysicalState: Polling"]);
}

#[test]
fn a_wrong_key_is_recorded_with_the_whole_lid() {
    let lab = Lab::new("--link opa", EXTENDED);
    lab.host.compile("umad", "cc umad.c");
    for management_key in [1, 2] {
        let answered = lab.host.run(&format!("umad 0x10001 {management_key}")).succeeds();
        assert_eq!(answered.stdout, "80 bytes from LID 0x1, GID 00066a0000010001\n");
        assert_eq!(answered.stderr, "");
    }
    let refusals = || field(&lab.ask("opapmaquery"), "Rcv Constraint").to_owned();
    let record = || lab.ask("opapmaquery -o geterrorinfo");
    assert_eq!(lab.ask("umad 0x10001 16"), "Connection timed out\n");
    assert!(refusals() == "0" && !record().contains("SLID"));

    assert_eq!(lab.ask("umad 0x10001 0"), "Connection timed out\n");
    assert_has(&record(), &["P_Key 0x0000008001", "SLID 0x0000010001"]);
    assert_eq!(refusals(), "1");
    lab.ask("opapmaquery -o clearerrorinfo");
    lab.ask("opapmaquery -o clearportstatus");
    assert!(refusals() == "0" && !record().contains("SLID"));
}

#[test]
fn data_flows_between_lids_that_share_their_low_bits() {
    let lab = Lab::new("--link opa", EXTENDED);
    let received = |lid| {
        let status = lab.ask(&format!("opapmaquery -l {lid} -m 1"));
        let (_, flits) = field(&status, "Rcv Data").split_once('(').unwrap();
        flits.split(' ').next().unwrap().parse::<u64>().unwrap() * 8
    };
    let [a, b] = lab.echo("ud 1 0", "a", "b");
    assert_eq!(a.stdout, "port lid 0, source lid 0x1, source gid fe80::6:6a00:2:1\n");
    assert_eq!(b.stdout, "port lid 0, source lid 0x1, source gid fe80::6:6a00:1:1\n");
    assert_eq!(a.stderr + &b.stderr, "");
    assert_has(&lab.echo("rc 1 0", "a", "b")[1].stdout, &["source lid 0x1,"]);
    assert!(received(0x2_0001) > 1 << 20 && received(1) < 4096);

    lab.echo("ud 1 0", "c", "b");
    let port = free_port();
    let line = format!("ib_write_bw -x 1 -n 20 -p {port}");
    pair(lab.on("b", &line), port, lab.on("a", &format!("{line} localhost")));
}

#[test]
fn rdma_cm_connects_extended_lids() {
    let lab = Lab::new("--link opa", EXTENDED);
    lab.rping("b", "a");
    lab.rping("c", "b");
}
