//! rdma-core's examples and perftest, unmodified, on one host.

use crate::harness::{Host, Output, conda, free_port, pair, wait_until};
use crate::lifecycle::daemon_of;

/// Runs `line` as the server, and again as its client.
#[track_caller]
fn with_itself(host: &Host, line: &str) -> Output {
    let port = free_port();
    let line = format!("{line} -p {port}");
    let (server, client) = pair(host.run(&line), port, host.run(&format!("{line} 127.0.0.1")));
    for output in [&server, &client] {
        assert!(!output.stderr.contains("softhca"), "a clean run is silent");
        assert!(!output.stdout.contains("invalid data"));
    }
    client
}

#[test]
fn the_device_is_listed_and_described() {
    let host = Host::isolated();
    assert!(host.run("ibv_devices").succeeds().stdout.contains("softhca0"));
    let description = host.run("ibv_devinfo -v").succeeds().stdout;
    let gids = ["::ffff:192.0.2.1", "2001:db8::1"].map(|ip| format!("{ip}, RoCE v2"));
    for fact in gids.iter().map(String::as_str).chain(["PORT_ACTIVE", "Ethernet", "ATOMIC_HCA"]) {
        assert!(description.contains(fact), "{fact}");
    }
}

#[test]
fn loopback_gids_show_only_on_a_host_with_no_other_address() {
    let host = Host::isolated();
    let loopback_gids = |options| {
        let description = host.run_with(options, "ibv_devinfo -v").succeeds().stdout;
        wait_until("the fabric has ended", || daemon_of(&host).is_none());
        ["\t::ffff:127.0.0.1,", "\t::1,"].map(|gid| description.contains(gid))
    };
    assert_eq!([loopback_gids(""), loopback_gids("--netdev eth0")], [[false; 2]; 2]);
    host.administer("ip link delete eth0");
    assert_eq!(loopback_gids(""), [true; 2]);
    for address in ["127.0.0.1", "::1"] {
        let rping = |role| host.run(&format!("rping {role} -a {address} -C 3 -V"));
        host.rdma_pair(rping("-s"), rping("-c"));
    }
}

#[test]
fn an_open_device_opens_no_network_port() {
    let host = Host::isolated();
    let server = host.run("ibv_ud_pingpong -g 0 -p 4000").start();
    server.wait_for_listener(4000);
    let sockets = host.administer("ss --no-header --all --numeric --tcp --udp --raw");
    assert!(sockets.lines().all(|socket| socket.contains(":4000")), "{sockets}");
}

#[test]
fn pingpongs() {
    let host = Host::new();
    for kind in ["rc", "uc", "ud", "srq"] {
        for options in ["-g 0", "-g 1 -e"] {
            let client = with_itself(&host, &format!("ibv_{kind}_pingpong -c {options}"));
            assert!(client.stdout.contains("1000 iters"));
        }
    }
}

#[test]
fn programs_in_different_pid_namespaces_reach_each_other() {
    let host = Host::new();
    for line in ["ibv_rc_pingpong -c -g 0", "ib_write_bw -F -n 100", "ib_read_bw -F -n 100"] {
        let port = free_port();
        let line = format!("{line} -p {port}");
        let apart = format!("unshare --map-current-user --pid --kill-child {line} 127.0.0.1");
        let (server, client) = pair(host.run(&line), port, host.run(&apart));
        assert!(!(server.stdout + &client.stdout).contains("invalid data"));
    }
}

#[test]
fn pingpongs_with_modern_verbs() {
    let host = Host::new();
    for directory in ["/usr/bin".into(), conda().join("bin")] {
        let directory = directory.display();
        for option in ["", "-N", "-t", "-o", "-j", "-o -O -P"] {
            let client = with_itself(&host, &format!("{directory}/ibv_rc_pingpong -g 0 {option}"));
            assert!(client.stdout.contains("1000 iters"));
        }
        with_itself(&host, &format!("{directory}/ibv_xsrq_pingpong -g 0"));
    }
}

/// Returns the message sizes that have a line of results.
#[track_caller]
fn perftest(host: &Host, line: &str) -> Vec<u32> {
    let report = with_itself(host, &format!("{line} -F")).stdout;
    let first_words = report.lines().filter_map(|line| line.split_whitespace().next());
    let sizes: Vec<_> = first_words.filter_map(|word| word.parse().ok()).collect();
    assert!(!sizes.is_empty());
    sizes
}

macro_rules! perftests {
    ($($operation:ident)*) => {$(
        #[test]
        fn $operation() {
            super::perftest_variants(stringify!($operation));
        }
    )*};
}

mod perftest {
    perftests!(send write read atomic);
}

fn perftest_variants(operation: &str) {
    let host = Host::new();
    perftest(&host, &format!("ib_{operation}_lat"));
    for options in ["", "-b", "-q 4 -n 1000", "-l 16 -n 1024"] {
        perftest(&host, &format!("ib_{operation}_bw {options}"));
    }
    if operation != "atomic" {
        for kind in ["lat", "bw"] {
            let sizes = perftest(&host, &format!("ib_{operation}_{kind} -a -n 20"));
            assert_eq!(sizes.last(), Some(&(8 << 20)));
        }
    }
}

#[test]
fn the_built_in_benchmark_needs_nothing_else() {
    let report = Host::new().command("softhca bench").succeeds().stdout;
    for row in ["send latency", "send rate", "write bandwidth", "read bandwidth", "verified"] {
        assert!(report.contains(row), "{row}");
    }
}
