//! InfiniBand and Omni-Path fabrics, under the stock subnet manager and tools.

mod files;
mod management;
mod omni_path;
mod traffic;

use crate::harness::{Host, Output, Program, Running, checkout, prepare};
use std::fs;
use std::process::Command;

/// Two switches joined by their ports 3 and 5, with two hosts on each.
const TWO_SWITCHES: &str = r#"
Switch 8 "left" # lid 11
[1] "a"[1]
[2] "b"[1]
[3] "right"[3]
[5] "right"[5]

Switch 8 "right" # lid 12
[1] "c"[1]
[2] "d"[1]

Hca 1 "a" # lid 1
Hca 1 "b" # lid 2
Hca 1 "c" # "host c" lid 3
Hca 1 "d" # lid 4
"#;

/// A fabric that stays up for one test.
struct Lab {
    manager: Option<Running>,
    host: Host,
}

impl Lab {
    fn new(options: &str, topology: &str) -> Self {
        let host = Host::new();
        fs::write(host.path("fabric.net"), topology).unwrap();
        host.command(&format!("softhca up --topology fabric.net {options}")).succeeds();
        Self { manager: None, host }
    }

    /// With OpenSM running on the first host.
    fn managed(topology: &str) -> Self {
        let mut lab = Self::new("", topology);
        lab.start_manager("");
        lab
    }

    fn start_manager(&mut self, options: &str) {
        // A loaded machine can take longer to answer than hardware does.
        let line = format!("opensm --timeout 5000 -d 2 --log_file opensm.log {options}");
        let manager = self.host.run(&line).env("OSM_CACHE_DIR", ".").env("OSM_TMP_DIR", ".");
        self.manager = Some(manager.timeout(180).start());
        self.wait_for_manager("the subnet was up", || self.log().contains("SUBNET UP"));
    }

    #[track_caller]
    fn wait_for_manager(&self, what: &str, condition: impl FnMut() -> bool) {
        self.manager.as_ref().unwrap().wait_until(what, condition);
    }

    fn log(&self) -> String {
        fs::read_to_string(self.host.path("opensm.log")).unwrap_or_default()
    }

    fn on(&self, node: &str, line: &str) -> Program {
        self.host.run_with(&format!("--node '{node}'"), line)
    }

    /// What a tool prints on the first host.
    #[track_caller]
    fn ask(&self, line: &str) -> String {
        self.host.run(line).succeeds().stdout
    }

    /// Starts `tests/c/echo.c` on two hosts, and gives the one that sends first and then the other.
    fn start_echo(&self, arguments: &str, first: &str, second: &str) -> [Running; 2] {
        self.host.compile("echo-peer", "cc echo.c -libverbs");
        [(first, "one two first"), (second, "two one")]
            .map(|(node, role)| self.on(node, &format!("echo-peer {arguments} {role}")).start())
    }

    #[track_caller]
    fn rping(&self, server: &str, client: &str) {
        let line = |role| format!("rping {role} -a 127.0.0.1 -C 10 -S 60000 -V");
        self.host.rdma_pair(self.on(server, &line("-s")), self.on(client, &line("-c")));
    }

    #[track_caller]
    fn echo(&self, arguments: &str, first: &str, second: &str) -> [Output; 2] {
        self.start_echo(arguments, first, second).map(Running::succeeds)
    }
}

fn fat_tree(hosts: u32) -> String {
    prepare(Command::new(checkout("scripts/fat-tree")).arg(hosts.to_string()))
}

/// What follows `name` on its line, past the punctuation with which the tools pad.
#[track_caller]
fn field<'a>(report: &'a str, name: &str) -> &'a str {
    let (_, rest) = report.split_once(name).unwrap_or_else(|| panic!("no {name} in:\n{report}"));
    rest.lines().next().unwrap().trim_start_matches([':', '.', ' ', '\t']).trim_end()
}

#[track_caller]
fn assert_has(report: &str, parts: &[&str]) {
    let squeezed = report.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "no {part:?} in:\n{report}");
    }
}
