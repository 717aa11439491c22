//! What the dynamic loader sees of the library.

use crate::harness::{Host, prepare};
use std::process::Command;

const LIBRARY: &str = env!("SOFTHCA_LIBRARY");

#[test]
fn the_library_answers_to_the_stock_name_and_never_unloads() {
    let dynamic = prepare(Command::new("readelf").args(["--dynamic", LIBRARY]));
    assert!(dynamic.contains("Library soname: [libibverbs.so.1]"), "{dynamic}");
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
}

#[test]
fn programs_run_without_privilege_or_locked_memory() {
    let (near, far) = Host::linked(1500);
    for host in [Host::new(), Host::isolated(), near, far] {
        let output = host.command("sh -c 'ulimit -l; grep CapEff /proc/self/status'").succeeds();
        assert_eq!(output.stdout, "64\nCapEff:\t0000000000000000\n");
    }
}
