//! rdma-core's own test suite. It skips what a device lacks, so the passes are pinned.

use crate::harness::{Host, checkout};
use std::collections::BTreeSet;

const PASSES: &str = include_str!("pyverbs-passes.txt");

#[test]
fn nothing_fails_and_no_pass_becomes_a_skip() {
    let host = Host::isolated();
    host.install(checkout("scripts/pyverbs-run"));
    let run = host.run("pyverbs-run outcomes.tsv --dev softhca0").timeout(900).start().wait();
    let outcomes = std::fs::read_to_string(host.path("outcomes.tsv")).unwrap();
    println!("{outcomes}");
    assert!(run.status.success());

    let passed: BTreeSet<_> =
        outcomes.lines().filter_map(|line| line.strip_suffix("\tpass\t")).collect();
    let lost: Vec<_> = PASSES.lines().filter(|test| !passed.contains(test)).collect();
    assert!(lost.is_empty(), "{lost:#?}");
}
