//! Topology files and the options that go with them.

use super::{Lab, TWO_SWITCHES, assert_has, fat_tree, field};
use crate::harness::Host;
use std::fs::{self, File};

#[test]
fn node_takes_an_id_a_description_or_a_guid() {
    let lab = Lab::new("", &TWO_SWITCHES.replace('\n', "\r\n"));
    for name in ["c", "host c", "0x100004"] {
        let status = lab.on(name, "ibstat").succeeds().stdout;
        assert_has(&status, &["Node GUID: 0x0000000000100004", "State: Initializing", "lid: 3"]);
    }
    assert_has(&lab.on("e", "true").fails().stderr, &["no node has the id, description or GUID"]);
    assert_has(&lab.on("left", "true").fails().stderr, &["\"left\" is not a host"]);
}

#[test]
fn wrong_files_and_options_are_refused_with_the_cause() {
    let host = Host::new();
    fs::write(host.path("typo.net"), TWO_SWITCHES.replace("\"d\"[1]", "\"e\"[1]")).unwrap();
    File::create(host.path("huge.net")).unwrap().set_len(1 << 40).unwrap();
    let crowd: String = (0..50_000).map(|number| format!("Hca 1 \"h{number}\"\n")).collect();
    fs::write(host.path("crowd.net"), crowd).unwrap();
    for (options, cause) in [
        ("--topology typo.net", "typo.net, line 10: no node is called \"e\""),
        ("--topology huge.net", "huge.net: a topology may have at most 64 MiB"),
        ("--topology crowd.net", "line 49152: a topology may have at most 49151 nodes"),
        ("--topology .", "Is a directory"),
        ("--link ib --lid 0x10001", "do not fit between 0x1 and 0xbfff"),
        ("--link opa --netdev lo", "--netdev needs --link roce"),
    ] {
        assert_has(&host.run_with(options, "true").fails().stderr, &[cause]);
    }
}

#[test]
fn twenty_thousand_hosts_take_less_than_a_gibibyte() {
    let lab = Lab::new("", &fat_tree(20_000));
    let far = lab.on("host19999", "smpquery -t 5000 -D nodedesc 0,1,33,33,1,1,1").succeeds();
    assert_eq!(field(&far.stdout, "Node Description"), "host0");

    let status = lab.host.status();
    let memory = fs::read_to_string(format!("/proc/{}/status", status["daemon_pid"])).unwrap();
    let kibibytes: u64 = field(&memory, "VmHWM").trim_end_matches(" kB").parse().unwrap();
    assert!(kibibytes < 1 << 20, "{kibibytes} KiB");
}
