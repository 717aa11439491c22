//! OpenSM and infiniband-diags.

use super::{Lab, TWO_SWITCHES, assert_has, fat_tree, field};
use crate::harness::Host;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

const IBSIM_EXAMPLES: &str = "/usr/share/doc/ibsim-utils/net-examples";
/// Gives a loaded machine time to answer.
const DISCOVER: &str = "ibnetdiscover -t 5000";

type Cable = [(String, u8); 2];

/// The cables in a topology, by their nodes' descriptions, read without softhca's parser.
fn cables(topology: &str) -> BTreeSet<Cable> {
    let mut descriptions = BTreeMap::new();
    let mut by_id = Vec::new();
    let mut node = "";
    for line in topology.lines().filter(|line| !line.starts_with('#') && line.contains('"')) {
        let parts: Vec<_> = line.split('"').collect();
        let port = |part: &str| part[1..].split(']').next().unwrap().parse::<u8>().unwrap();
        if line.starts_with('[') {
            by_id.push([(node, port(parts[0])), (parts[1], port(parts[2]))]);
        } else {
            node = parts[1];
            descriptions.insert(node, *parts.get(3).unwrap_or(&node));
        }
    }
    let described = by_id.into_iter().map(|ends| {
        let mut ends = ends.map(|(id, port)| (descriptions[id].to_owned(), port));
        ends.sort();
        ends
    });
    described.collect()
}

/// `ibnetdiscover`'s records, whatever their order and date.
fn records(discovered: &str) -> BTreeSet<&str> {
    discovered.split("\n\n").skip(1).map(str::trim).collect()
}

/// Checks what every tool says of a whole subnet against its file.
fn agrees_with(topology: &str, sm_host: &str) -> Lab {
    let lab = Lab::managed(topology);
    let expected = cables(topology);
    let discovered = lab.ask(DISCOVER);
    assert!(!expected.is_empty() && cables(&discovered) == expected);

    let links = lab.ask("iblinkinfo -t 5000 --line");
    assert_eq!(links.matches("Active/  LinkUp").count(), 2 * expected.len());
    let lids = records(&discovered).into_iter().map(|record| record.matches(" lmc ").count());
    let known = lab.ask("saquery -t 20000 NodeRecord");
    assert_eq!(known.matches("NodeRecord dump").count(), lids.sum::<usize>());
    let guid = field(&lab.on(sm_host, "ibstat").succeeds().stdout, "Port GUID").to_owned();
    let guid = guid.trim_start_matches(['0', 'x']);
    assert_has(&lab.ask("sminfo -t 5000"), &[&format!("sm guid 0x{guid},"), "SMINFO_MASTER"]);
    assert!(!lab.log().contains("ERR"), "{}", lab.log());

    let again = Lab::new("", &discovered).on(sm_host, DISCOVER).succeeds().stdout;
    assert!(records(&again) == records(&discovered));
    lab
}

#[test]
fn opensm_brings_up_each_of_ibsims_examples() {
    let files = fs::read_dir(IBSIM_EXAMPLES).expect("ibsim-utils is installed, with its examples");
    let files =
        files.flatten().filter(|file| file.file_name().to_string_lossy().starts_with("net"));
    let topologies: Vec<_> = files.map(|file| fs::read_to_string(file.path()).unwrap()).collect();
    assert!(topologies.len() >= 5);
    for topology in topologies {
        agrees_with(&topology, "Hca1");
    }
}

#[test]
fn opensm_brings_up_a_fat_tree_of_2048_hosts() {
    let lab = agrees_with(&fat_tree(2048), "host0");
    let status = lab.on("host2047", "ibstat").succeeds().stdout;
    assert_has(&status, &["State: Active", "SM lid: 1"]);
    let lid = field(&status, "Base lid");
    let trace = lab.ask(&format!("ibtracert -t 5000 1 {lid}"));
    assert_has(&trace, &["\"leaf0\"", "\"spine", "\"leaf63\"", "\"host2047\""]);
    let routes = lab.ask("ibroute -t 5000 -n -D 0,1");
    assert_has(&routes, &[&format!("{} valid lids", 2048 + 64 + 32)]);
}

#[test]
fn the_diagnostic_tools_agree_with_the_file() {
    let lab = Lab::managed(TWO_SWITCHES);
    let on_c = |line| lab.on("c", line).succeeds().stdout;
    assert_has(&on_c("ibstat"), &["State: Active", "Base lid: 3", "SM lid: 1", "Rate: 100"]);
    assert_has(&on_c("ibstatus"), &["base lid: 0x3", "4: ACTIVE", "(4X EDR)", "InfiniBand"]);
    assert_has(&on_c("sminfo"), &["sm lid 1 sm guid 0x100001", "SMINFO_MASTER"]);
    for (query, name) in [("nd 3", "host c"), ("-D nd 0,1,5,2", "b"), ("-c nd 11 0,2", "b")] {
        let answer = lab.on("d", &format!("smpquery {query}")).succeeds().stdout;
        assert_eq!(field(&answer, "Node Description"), name);
    }
    assert_eq!(field(&on_c("smpquery nodeinfo 11"), "NumPorts"), "8");
    assert_eq!(field(&on_c("smpquery portinfo 11 4"), "PhysLinkState"), "Polling");
    assert_eq!(field(&on_c("saquery --src-to-dst 3:2"), "dgid"), "fe80::10:3");
    assert_has(&on_c("ibroute 12"), &["0x0003 001 :", "0x0004 002 :", "6 valid lids"]);
    assert_has(&on_c("ibtracert 3 2"), &["lid 12-12 \"right\"", "[2] -> ca port", "lid 2-2 \"b\""]);
    assert_has(&on_c("perfquery 11 3"), &["Lid 11 port 3", "PortRcvErrors:...................0"]);

    let server = lab.on("b", "ibping --Server").start();
    server.wait_until("it answered", || {
        lab.on("c", "ibping -f -c 3 2").start().wait().stdout.contains("3 received")
    });
}

#[test]
fn rates_and_identities_survive_discovery() {
    let rates = ["1xSDR", "4xDDR", "4xQDR", "4xFDR10", "8xFDR", "12xEDR", "2xHDR", "4xNDR"];
    let mut topology = String::from("vendid=0x2c9\ndevid=0xc738\nswitchguid=0xabc0(abc1)\n");
    topology += "Switch 8 \"core\" # \"core; 1\" enhanced port 0 lid 40 lmc 0\n";
    for (port, rate) in (1..).zip(rates) {
        topology += &format!("[{port}] \"h{port}\"[1] # {rate}\n");
    }
    for (host, rate) in (1..).zip(rates) {
        topology += &format!("devid=0x1003\nHca 1 \"h{host}\"\n[1] \"core\"[{host}] # {rate}\n");
    }
    let discovered = agrees_with(&topology, "h1").ask(DISCOVER);
    assert_has(&discovered, &rates);
    assert_has(&discovered, &["switchguid=0xabc0(abc1)", "enhanced port 0 lid 40", "devid=0xc738"]);
}

#[test]
fn a_second_manager_finds_the_first_and_stands_by() {
    let lab = Lab::managed(TWO_SWITCHES);
    let second = lab.on("d", "stdbuf -oL opensm --timeout 5000 --log_file second.log");
    let second = second.env("OSM_CACHE_DIR", "second").env("OSM_TMP_DIR", ".").start();
    second.wait_for_output("Entering STANDBY state");
    lab.wait_for_manager("a trap told of it", || lab.log().contains("num:144"));
    assert_has(&lab.ask("sminfo 4"), &["SMINFO_STANDBY"]);
}

#[test]
fn ports_keep_the_lid_ranges_and_lane_tables_that_they_are_given() {
    let mut lab = Lab::new("", TWO_SWITCHES);
    lab.start_manager("--lmc 2 --qos");
    assert!(!lab.log().contains("ERR"), "{}", lab.log());
    let base: u16 = field(&lab.on("c", "ibstat").succeeds().stdout, "Base lid").parse().unwrap();
    assert_has(&lab.ask(&format!("smpquery nd {}", base + 3)), &["host c"]);
    assert_has(&lab.ask(&format!("smpquery vlarb {base}")), &["WEIGHT: |0x0 |0x4 |0x4"]);
}

#[test]
fn opensm_can_take_over_a_single_host() {
    let mut lab = Lab { manager: None, host: Host::new().with_options("--link ib --lid 9") };
    lab.start_manager("");
    assert_has(&lab.ask("saquery"), &["lid.....................9", "Switch", "Channel Adapter"]);
}

#[test]
fn the_management_files_keep_to_the_kernels_abi() {
    Host::new().compile("umad", "cc umad.c").run_with("--link ib", "umad").succeeds();
}
