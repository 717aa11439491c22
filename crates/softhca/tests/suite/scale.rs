//! Many processes in one fabric, under the limits that an ordinary login has.

use crate::harness::{Host, Output, Program, wait_until};
use crate::lifecycle::daemon_of;
use crate::stacks::{OVER_UCX, collectives};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// `tests/c/ranks.c` under `prlimit`'s options, which bind a daemon that it starts too.
fn ranks(host: &Host, limits: &str, arguments: &str) -> Program {
    host.compile("ranks", "cc -O2 ranks.c -libverbs");
    host.command(&format!("prlimit {limits} softhca run -- ranks {arguments}")).timeout(180)
}

fn participants(output: &Output) -> u32 {
    let last = output.stdout.lines().last().unwrap();
    last.strip_suffix(" ranks took part").unwrap().parse().unwrap()
}

#[track_caller]
fn all_take_part(limits: &str, pattern: &str, count: u32, bytes: u32) {
    let output = ranks(&Host::new(), limits, &format!("{pattern} {count} {bytes}")).succeeds();
    assert_eq!((participants(&output), output.stderr.as_str()), (count, ""));
}

#[test]
fn an_all_to_all_of_256_ranks_fits_in_1024_descriptors() {
    all_take_part("--nofile=1024:1024", "all-to-all", 256, 3000);
}

#[test]
fn an_all_to_all_of_24_ranks_fits_in_100_descriptors() {
    all_take_part("--nofile=100:100", "all-to-all", 24, 200_000);
}

#[test]
fn a_thousand_processes_talk_to_one_server() {
    all_take_part("--nofile=1024:1024", "star", 1001, 5000);
}

#[test]
fn forty_ranks_with_long_messages_fit_in_4_gib_of_addresses() {
    all_take_part(&format!("--as={}", 4u64 << 30), "all-to-all", 40, 1 << 20);
}

#[test]
fn sixty_four_mpi_ranks_run_collectives_and_exit() {
    collectives(OVER_UCX, 64);
}

#[test]
fn a_daemon_without_descriptors_says_so_and_serves_those_that_it_has() {
    const COUNT: u32 = 80;
    let host = Host::new();
    host.command("prlimit --nofile=64:64 softhca up").succeeds();
    // A round of messages comes before each command.
    let arguments = format!("star {COUNT} 5000 'softhca status' 'softhca down'");
    let output = ranks(&host, "", &arguments).timeout(60).succeeds();
    let admitted = participants(&output);
    assert!((2..COUNT).contains(&admitted));
    let blames_the_daemon =
        |line: &&str| line.contains("the fabric's daemon") && line.contains("descriptors");
    assert!(output.stderr.lines().filter(blames_the_daemon).count() as u32 >= COUNT - admitted);
    wait_until("the daemon has left", || daemon_of(&host).is_none());
}

/// The daemon's descriptor for the fabric's shared memory.
fn shared_memory(host: &Host) -> PathBuf {
    let daemon = daemon_of(host).unwrap().as_raw_nonzero();
    let is_it = |link: &PathBuf| {
        fs::read_link(link)
            .is_ok_and(|file| file.to_string_lossy().contains("memfd:softhca-fabric"))
    };
    let descriptors = fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().flatten();
    descriptors.map(|entry| entry.path()).find(is_it).expect("the daemon holds softhca-fabric")
}

#[test]
fn shared_memory_is_given_back_when_members_leave() {
    let host = Host::new();
    host.command("softhca up").succeeds();
    ranks(&host, "", "all-to-all 2 8").succeeds();
    let memory = shared_memory(&host);
    let blocks = || memory.metadata().unwrap().blocks();
    wait_until("the first members have left", || host.status()["processes"][0].is_null());
    let idle = blocks();

    // What each round left behind would add up.
    for bytes in [100_000, 2000, 1 << 20] {
        let arguments = format!("all-to-all 20 {bytes} 'stat -L -c %b {}'", memory.display());
        let printed = ranks(&host, "", &arguments).succeeds().stdout;
        let in_use: u64 = printed.lines().next().unwrap().parse().unwrap();
        assert!(in_use > idle);
        wait_until("the memory is back", || blocks() <= idle + (in_use - idle) / 4);
    }
}
