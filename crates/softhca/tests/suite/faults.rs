//! `--fault` and `softhca fault`: programs see what hardware would show them.

use crate::harness::{Host, Output, Running, wait_until};
use crate::network::{PORT, hosts, transfer};
use rustix::process::Signal;
use std::fs;

const OWN: &str = "192.0.2.1";

/// Which of 200 numbered datagrams arrive, in order, and how many milliseconds that takes.
fn arrivals(host: &Host, options: &str, awaited: u32) -> (Vec<u32>, u32) {
    host.compile("numbered", "cc numbered.c -libverbs");
    let program = host.run_with(options, &format!("numbered 200 {awaited}"));
    let output = program.start().quietly().succeeds();
    let mut numbers: Vec<_> = output.stdout.lines().map(|line| line.parse().unwrap()).collect();
    let milliseconds = numbers.pop().unwrap();
    (numbers, milliseconds)
}

#[test]
fn the_same_seed_repeats_the_same_faults() {
    let host = Host::new();
    let run = |seed| {
        arrivals(&host, &format!("--fault drop=25% --fault duplicate=10% --seed {seed}"), 0).0
    };
    assert!((130..195).contains(&run(1).len()));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn each_packet_fault_does_what_it_says() {
    let host = Host::new();
    let all = Vec::from_iter(0..200);
    assert_eq!(arrivals(&host, "--fault drop-after=50", 0).0, all[..50]);
    let doubled = Vec::from_iter(all.iter().flat_map(|&number| [number; 2]));
    assert_eq!(arrivals(&host, "--fault duplicate=100%", 400).0, doubled);

    let (mut shuffled, _) = arrivals(&host, "--fault reorder=50%", 200);
    assert_ne!(shuffled, all);
    shuffled.sort();
    assert_eq!(shuffled, all);

    let (late, milliseconds) = arrivals(&host, "--fault delay=150ms", 200);
    assert!(late == all && milliseconds >= 150);

    host.command("softhca up --fault corrupt=30% --fault drop=100%@150").succeeds();
    let intact = arrivals(&host, "", 0).0.len() as u64;
    assert!((70..140).contains(&intact));
    assert_eq!([host.counter("drop_bad_icrc"), host.counter("drop_injected")], [150 - intact, 50]);
    host.command("softhca fault clear").succeeds();
    assert_eq!(arrivals(&host, "", 0).0, all);
}

/// A server, and its client, which has stopped itself after the first round.
fn paused(server: (&Host, &str), client: (&Host, &str), options: &str) -> (Running, Running) {
    let first = transfer(server.0, options, server.1, "").start();
    first.wait_for_listener(PORT);
    let second = transfer(client.0, &format!("{options} -p"), client.1, server.1).start();
    let state = || fs::read_to_string(format!("/proc/{}/status", second.pid().as_raw_nonzero()));
    second.wait_until("it has paused", || state().is_ok_and(|state| state.contains("(stopped)")));
    (first, second)
}

fn resume(program: Running) -> Output {
    program.signal(Signal::CONT);
    program.wait()
}

#[test]
fn reliable_connections_ride_out_bad_weather_on_both_paths() {
    let (near, far) = hosts(1500);
    for client in [(&near, "192.0.2.1"), (&far, "192.0.2.2")] {
        let before = client.0.counter("retransmissions");
        let (server, program) = paused((&near, "192.0.2.1"), client, "-q 4 -n 6");
        for host in [&near, &far] {
            host.command("softhca fault drop=2% corrupt=1% duplicate=2% reorder=2% delay=100us")
                .succeeds();
        }
        assert!(resume(program).stdout.contains("verified"));
        assert!(server.succeeds().stdout.contains("verified"));
        assert!(client.0.counter("retransmissions") > before);
    }
}

/// What a client prints when faults strike its running transfer. `fault` is given the client's
/// process id and QP number.
fn struck(fault: impl Fn(i32, &str) -> String) -> Output {
    let host = Host::isolated();
    let (_server, client) = paused((&host, OWN), (&host, OWN), "-n 1000000 -s 100");
    let qpn = client.stdout().split(' ').nth(1).unwrap().to_owned();
    host.command(&format!("softhca fault {}", fault(client.pid().as_raw_pid(), &qpn))).succeeds();
    let output = resume(client);
    assert!(!output.status.success());
    output
}

#[test]
fn a_chosen_qp_fails_with_a_chosen_status() {
    let output = struck(|_, qpn| format!("qp={qpn}:REM_ACCESS_ERR"));
    assert!(output.stdout.contains("completion: remote access error"));
    assert!(output.stderr.contains("a fault was injected"));
    let broken = struck(|_, qpn| format!("qp={qpn}")).stdout;
    assert!(
        broken.contains("Flushed") && broken.contains("event: local work queue catastrophic error")
    );
}

#[test]
fn a_completion_queue_or_the_whole_device_breaks() {
    let output = struck(|_, qpn| format!("cq-error={qpn}@3")).stdout;
    assert!(output.contains("event: CQ error"));
    let output = struck(|pid, _| format!("--pid {pid} fatal")).stdout;
    assert!(output.contains("Flushed") && output.contains("event: local catastrophic error"));
}

#[test]
fn total_loss_or_a_downed_port_exhausts_the_retries() {
    assert!(struck(|_, _| "drop-after=20".into()).stdout.contains("retry counter exceeded"));
    let output = struck(|_, _| "port=down".into());
    assert!(
        output.stdout.contains("retry counter exceeded")
            && output.stdout.contains("event: port error")
    );
    assert!(output.stderr.contains("the port is down"));
}

#[test]
fn a_port_goes_down_and_comes_back() {
    for link in ["roce", "ib", "opa"] {
        let host = Host::new();
        host.command(&format!("softhca up --link {link} --fault port=down")).succeeds();
        assert!(host.run("ibv_devinfo").succeeds().stdout.contains("PORT_DOWN"));
        let watcher = host.run("stdbuf -oL ibv_asyncwatch").start();
        watcher.wait_for_output("async event FD");
        for (state, event) in [("up", "IBV_EVENT_PORT_ACTIVE"), ("down", "IBV_EVENT_PORT_ERR")] {
            host.command(&format!("softhca fault port={state}")).succeeds();
            watcher.wait_for_output(event);
        }
    }
}

#[test]
fn a_cable_is_pulled_from_a_switch() {
    let host = Host::new();
    let topology = "Switch 2 \"s\"\n[1] \"a\"[1]\n[2] \"b\"[1]\n\n\
                    Hca 1 \"a\"\n[1] \"s\"[1]\n\nHca 1 \"b\"\n[1] \"s\"[2]\n";
    fs::write(host.path("two.net"), topology).unwrap();
    host.command("softhca up --link opa --topology two.net").succeeds();
    let is_active = |node| {
        host.run_with(&format!("--node {node}"), "ibv_devinfo")
            .succeeds()
            .stdout
            .contains("PORT_ACTIVE")
    };
    host.command("softhca fault link=s/2:down").succeeds();
    assert!(is_active("a") && !is_active("b"));
    host.command("softhca fault --node b port=up").succeeds();
    wait_until("the port is back", || is_active("b"));
}

#[test]
fn the_nth_call_of_a_verb_fails() {
    let host = Host::isolated();
    let output =
        host.run_with("--fault call=ibv_create_qp:3:EPERM", "ibv_srq_pingpong -g 0").fails();
    assert!(output.stderr.contains("Couldn't create QP[2]"));
    assert!(output.stderr.contains("ibv_create_qp: a fault was injected"));
    let output = host.run_with("--fault call=ibv_open_device:1", "ibv_devinfo").fails();
    assert!(output.stderr.contains("Failed to open device"));
    let output = struck(|pid, _| format!("--pid {pid} call=ibv_post_send:9:EIO")).stdout;
    assert!(output.contains("ibv_post_send") && output.contains("Input/output error"));
}

#[test]
fn a_fault_that_cannot_be_is_refused() {
    let host = Host::new();
    assert!(host.command("softhca fault fatal").fails().stderr.contains("is not running"));
    let message = host.run_with("--fault loss=1%", "true").fails().stderr;
    assert!(message.contains("The accepted forms are:\n  drop=P%"), "{message}");
    host.command("softhca up").succeeds();
    for (spec, cause) in [("qp=0x4001:GENERAL_ERR", "no process"), ("link=s/1:down", "no topology")]
    {
        assert!(host.command(&format!("softhca fault {spec}")).fails().stderr.contains(cause));
    }
}
