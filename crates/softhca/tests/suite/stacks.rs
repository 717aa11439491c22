//! UCX, libfabric, Open MPI, qperf and fio, with no setting but those that choose the transport.
//!
//! Each runs in a network of its own, so their well-known ports are free.

use crate::harness::{Host, Output, conda, pair};

/// A host whose counters outlive its programs.
fn host() -> Host {
    let host = Host::isolated();
    host.command("softhca up").succeeds();
    host
}

#[track_caller]
fn assert_clean(output: &Output) {
    for line in output.stdout.lines().chain(output.stderr.lines()) {
        // qperf and fio destroy objects that are still in use, which fails on hardware too.
        let complains = ["softhca:", "WARN", "ERROR"].iter().any(|word| line.contains(word));
        assert!(!complains || line.contains("is still in use by"), "{line}");
    }
}

/// Runs `server`, and `client` once `port` listens. At least `bytes` must cross the device.
#[track_caller]
fn transfer(host: &Host, (server, port): (&str, u16), client: &str, bytes: u64) -> Output {
    let before = host.bytes_sent();
    let (server, client) = pair(host.run(server), port, host.run(client));
    [&server, &client].into_iter().for_each(assert_clean);
    assert!(host.bytes_sent() - before >= bytes);
    client
}

fn ucx_perftest(program: &str, transports: &str) {
    const ROUNDS: u64 = 50;
    let host = host();
    let server = format!("env UCX_TLS={transports} {program}");
    for (test, size) in [
        ("tag_lat", 8),
        ("tag_bw", 200_000),
        ("ucp_put_bw", 65_536),
        ("ucp_get", 65_536),
        ("ucp_fadd", 8),
        ("ucp_cswap", 8),
    ] {
        let client = format!("{server} 127.0.0.1 -t {test} -s {size} -n {ROUNDS} -w 5");
        let output = transfer(&host, (&server, 13337), &client, ROUNDS * size);
        assert!(output.stdout.contains("Final:"));
    }
}

fn newest_ucx_perftest() -> String {
    conda().join("bin/ucx_perftest").display().to_string()
}

#[test]
fn debian_ucx_over_rc() {
    ucx_perftest("ucx_perftest", "rc_verbs,ud_verbs");
}

#[test]
fn debian_ucx_over_ud() {
    ucx_perftest("ucx_perftest", "ud_verbs");
}

#[test]
fn newest_ucx_over_rc() {
    ucx_perftest(&newest_ucx_perftest(), "rc_verbs,ud_verbs");
}

#[test]
fn newest_ucx_over_ud() {
    ucx_perftest(&newest_ucx_perftest(), "ud_verbs");
}

#[test]
fn libfabric_with_checked_data() {
    const ROUNDS: u64 = 20;
    let host = host();
    for (endpoint, size) in [
        ("-p verbs -e msg", 65_536),
        ("-p verbs -e dgram", 1024),
        ("-p 'verbs;ofi_rxm' -e rdm", 512),
        ("-p 'verbs;ofi_rxm' -e rdm", 1 << 20),
    ] {
        let server = format!("fi_pingpong {endpoint} -c -I {ROUNDS} -S {size}");
        transfer(&host, (&server, 47592), &format!("{server} 192.0.2.1"), 2 * ROUNDS * size);
    }
}

#[test]
fn qperf() {
    let through_rdma_cm = "-cm1 rc_bw rc_lat rc_rdma_read_bw rc_rdma_write_poll_lat \
                           ver_rc_compare_swap ver_rc_fetch_add";
    for (link, tests, results) in [("roce", through_rdma_cm, 6), ("ib", "rc_bw uc_lat ud_lat", 3)] {
        let host = Host::isolated().with_options(&format!("--link {link}"));
        let server = host.run("qperf").start();
        server.wait_for_listener(19765);
        let output = host.run(&format!("qperf 127.0.0.1 -t 1 {tests}")).succeeds();
        assert_clean(&output);
        assert_eq!(output.stdout.matches(" = ").count(), results);
    }
}

#[test]
fn fio() {
    let host = host();
    let job = "fio --ioengine=rdma --port=8998 --bs=64k --size=8m";
    for verb in ["write", "read", "send"] {
        let before = host.bytes_sent();
        // fio has neither flow control nor RNR retries, so each send needs a receive from the start.
        let server = host.run(&format!("{job} --name=server --rw=read --iodepth=128"));
        let client = format!("{job} --name=client --rw=write --hostname=127.0.0.1 --verb={verb}");
        let (server, client) = host.rdma_pair(server, host.run(&client));
        [&server, &client].into_iter().for_each(assert_clean);
        assert!(host.bytes_sent() - before >= 8 << 20);
    }
}

pub const OVER_UCX: &str = "--mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self";
pub const OVER_OFI: &str =
    "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'";

#[track_caller]
fn mpirun(host: &Host, transport: &str, ranks: u32, program: &str) -> Output {
    let line = format!("mpirun --oversubscribe -np {ranks} --mca btl self {transport} {program}");
    let output = host.run(&line).timeout(180).succeeds();
    assert_clean(&output);
    output
}

fn netpipe(transport: &str) {
    let host = host();
    let output = mpirun(&host, transport, 2, "NPopenmpi -i -n 5 -p 0 -u 1048576 -o /dev/null");
    let passed = output.stderr.lines().filter(|line| line.ends_with("Integrity check passed"));
    let sizes = passed.map(|line| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap());
    let bytes = sizes.sum::<u64>() * 5;
    assert!(bytes > 10_000_000 && host.bytes_sent() >= bytes);
}

pub fn collectives(transport: &str, ranks: u32) {
    let host = host();
    host.compile("collectives", "mpicc collectives.c");
    let output = mpirun(&host, transport, ranks, "collectives");
    let bytes: u64 = output.stdout.trim().strip_prefix("checked ").unwrap().parse().unwrap();
    assert!(host.bytes_sent() >= bytes);
}

#[test]
fn netpipe_over_ucx() {
    netpipe(OVER_UCX);
}

#[test]
fn netpipe_over_ofi() {
    netpipe(OVER_OFI);
}

#[test]
fn collectives_over_ucx() {
    collectives(OVER_UCX, 8);
}

#[test]
fn collectives_over_ofi() {
    collectives(OVER_OFI, 8);
}
