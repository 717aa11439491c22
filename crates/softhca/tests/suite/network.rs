//! RoCEv2 between two hosts, which are network namespaces joined by a veth pair.

use crate::behaviour::{Side, check, every_group};
use crate::harness::{Host, Output, Program, checkout, pair, python, wait_until};
use crate::stacks::{OVER_OFI, OVER_UCX};
use rustix::process::Signal;
use std::collections::BTreeSet;
use std::fs;
use wire::Qpn;
use wire::roce::source_port;

const IPV4: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];
/// The pingpongs' and perftest's own, which `transfer` uses too.
pub const PORT: u16 = 18515;

/// Two hosts whose fabrics are up on `eth0`.
pub fn hosts(mtu: u32) -> (Host, Host) {
    up(Host::linked(mtu))
}

fn up((near, far): (Host, Host)) -> (Host, Host) {
    for host in [&near, &far] {
        host.command("softhca up --netdev eth0").succeeds();
    }
    (near, far)
}

/// `tests/c/transfer.c`, as a server or, given one, as its client.
pub fn transfer(host: &Host, options: &str, own: &str, server: &str) -> Program {
    host.compile("transfer", "cc -O2 transfer.c -libverbs");
    host.run(&format!("transfer {options} {own} {PORT} {server}"))
}

#[track_caller]
fn verified(near: &Host, far: &Host, [server, client]: [&str; 2], options: &str) -> Output {
    let (_, output) =
        pair(transfer(near, options, server, ""), PORT, transfer(far, options, client, server));
    assert!(output.stdout.contains("verified"));
    output
}

/// Runs `line` as a server on `near`, and with `near`'s address on `far`. Packets must cross.
#[track_caller]
fn across(near: &Host, far: &Host, line: &str, port: Option<u16>) -> Output {
    let sent = || far.status()["nodes"][0]["ports"][0]["traffic"]["sent_packets"].as_u64();
    let (before, server, client) =
        (sent(), near.run(line), far.run(&format!("{line} {}", IPV4[0])));
    let (server, client) = match port {
        Some(port) => pair(server, port, client),
        None => near.rdma_pair(server, client),
    };
    assert!(sent() > before && !(server.stdout + &client.stdout).contains("invalid data"));
    assert!(!server.stderr.contains("softhca") && !client.stderr.contains("softhca"));
    client
}

/// Makes the link carry single packets, as a wire does.
fn without_offloads(hosts: [&Host; 2]) {
    for host in hosts {
        host.administer("ethtool -K eth0 tx off");
    }
}

mod behaviour {
    use super::*;

    fn run(mtu: u32, [a, b]: [&str; 2], cases: &str) {
        let (near, far) = hosts(mtu);
        check(Side::at(&near, a), Side::at(&far, b), cases);
    }

    every_group!(|group| run(4200, IPV4, group));

    #[test]
    fn over_ipv6() {
        for group in ["datagrams.", "messages."] {
            run(4200, IPV6, group);
        }
    }
}

#[test]
fn pingpongs() {
    let (near, far) = hosts(4200);
    for kind in ["rc", "uc", "ud", "srq"] {
        for options in ["-g 1", "-g 2 -e"] {
            let line = format!("ibv_{kind}_pingpong -c -n 200 {options}");
            assert!(across(&near, &far, &line, Some(PORT)).stdout.contains("200 iters"));
        }
    }
    for mtu in [256, 512, 1024, 2048, 4096] {
        across(&near, &far, &format!("ibv_rc_pingpong -c -g 1 -n 20 -s 9999 -m {mtu}"), Some(PORT));
    }
}

#[test]
fn link_local_addresses_work_as_gid_0() {
    let (near, far) = Host::linked(1500);
    for (host, number) in [(&near, 1), (&far, 2)] {
        host.administer(&format!("ip address add fe80::{number}/64 dev eth0 nodad"));
        host.command("softhca up --netdev eth0").succeeds();
    }
    across(&near, &far, "ibv_rc_pingpong -c -g 0 -n 20", Some(PORT));
}

#[test]
fn perftest() {
    let (near, far) = hosts(1500);
    for verb in ["send", "write", "read", "atomic"] {
        for kind in ["lat", "bw"] {
            for (options, port) in [("-x 1", Some(PORT)), ("-R", None)] {
                let line = format!("ib_{verb}_{kind} -F -n 200 {options}");
                assert!(across(&near, &far, &line, port).stdout.contains(" 200 "));
            }
        }
    }
}

#[test]
fn rping() {
    let (near, far) = hosts(1500);
    for address in [IPV4[0], IPV6[0]] {
        let rping = format!("rping -a {address} -C 20 -S 4000 -V");
        let (_, client) =
            near.rdma_pair(near.run(&format!("{rping} -s")), far.run(&format!("{rping} -c -v")));
        assert!(client.stdout.contains("rdma-ping-19"));
        assert!(far.run(&format!("{rping} -c")).fails().stderr.contains("RDMA_CM_EVENT_REJECTED"));
    }
}

#[test]
fn multicast_reaches_both_hosts() {
    let (near, far) = hosts(1500);
    for (addresses, group) in [(IPV4, "239.1.2.3"), (IPV6, "ff05::1234")] {
        let mckey = |own: &str| format!("stdbuf -oL mckey -b {own} -m {group} -C 50");
        let members = [(&near, addresses[0]), (&near, addresses[0]), (&far, addresses[1])];
        let receivers = members.map(|(host, own)| host.run(&mckey(own)).start());
        receivers.iter().for_each(|receiver| receiver.wait_for_output("receiving data"));
        far.run(&format!("{} -s", mckey(addresses[1]))).succeeds();
        for receiver in receivers {
            assert!(receiver.succeeds().stdout.contains("data transfers complete"));
        }
    }
}

#[test]
fn ucx() {
    let (near, far) = hosts(1500);
    for transports in ["rc_verbs,ud_verbs", "ud_verbs"] {
        for test in ["tag_bw", "ucp_put_bw", "ucp_get"] {
            let line =
                format!("env UCX_TLS={transports} ucx_perftest -t {test} -s 65536 -n 50 -w 5");
            assert!(across(&near, &far, &line, Some(13337)).stdout.contains("Final:"));
        }
    }
}

/// Private addresses, as in most clusters. Programs rank them below loopback.
const PRIVATE: [&str; 2] = ["10.0.0.1", "10.0.0.2"];

fn private_hosts() -> (Host, Host) {
    let (near, far) = Host::linked_in("10.0.0", 4200);
    for host in [&near, &far] {
        host.administer("ip -6 address flush dev eth0");
    }
    up((near, far))
}

#[test]
fn mpirun_on_two_hosts_over_ucx() {
    mpirun_on_two_hosts(OVER_UCX);
}

#[test]
fn mpirun_on_two_hosts_over_ofi() {
    mpirun_on_two_hosts(OVER_OFI);
}

fn mpirun_on_two_hosts(transport: &str) {
    let (near, far) = private_hosts();
    // In place of ssh, the far host runs the one command that comes through a pipe.
    far.command("mkfifo commands").succeeds();
    let agent = format!("shift; echo \"$*\" >{}", far.path("commands").display());
    fs::write(near.path("agent"), agent).unwrap();
    let _far_shell = far.command("sh commands").start();
    let program = near.compile("collectives", "mpicc collectives.c").path("bin/collectives");
    let line = format!(
        "mpirun --mca plm_rsh_agent 'sh agent' --leave-session-attached \
         --mca orte_launch_agent 'softhca run --netdev eth0 -- orted' --host {}:2,{}:2 -np 4 \
         --bind-to none --mca mpi_yield_when_idle 1 --mca btl self {} {}",
        PRIVATE[0],
        PRIVATE[1],
        transport,
        program.display()
    );
    let output = near.run(&line).succeeds();
    let bytes: u64 = output.stdout.trim().strip_prefix("checked ").unwrap().parse().unwrap();
    assert!(near.bytes_sent() >= bytes / 2 && far.bytes_sent() >= bytes / 2);
}

#[test]
fn mooncakes_transfer_engine_on_two_hosts() {
    let (near, far) = private_hosts();
    let engine = |host: &Host, arguments: &str| {
        host.install(checkout("crates/softhca/tests/python/mooncake_transfer.py"));
        host.run(&format!("{} bin/mooncake_transfer.py {arguments}", python().display()))
    };
    let target = engine(&near, PRIVATE[0]).start();
    target.wait_until("it has named its buffer", || target.stdout().ends_with('\n'));
    let output = engine(&far, &format!("{} {}", PRIVATE[1], target.stdout().trim())).succeeds();
    let bytes: u64 = output.stdout.trim().strip_prefix("compared ").unwrap().parse().unwrap();
    assert!(target.succeeds().stdout.ends_with(&format!("compared {bytes}\n")));
    assert!(near.bytes_sent() >= bytes && far.bytes_sent() >= bytes);
}

#[test]
fn connections_cross_a_router_with_the_hop_limit_of_their_route() {
    let ([near, far], _router) = Host::routed();
    near.administer("ip route replace default via 10.1.0.254 hoplimit 9");
    let (near, far) = up((near, far));
    for index in [1, 2] {
        let line = format!("ibv_rc_pingpong -c -n 20 -g {index}");
        pair(near.run(&line), PORT, far.run(&format!("{line} 10.1.0.1")));
    }
    for address in ["10.1.0.1", "2001:db8:1::1"] {
        let rping = format!("rping -a {address} -C 5 -V");
        near.rdma_pair(near.run(&format!("{rping} -s")), far.run(&format!("{rping} -c")));
    }
    far.administer(
        "nft 'add table ip seen
              add chain ip seen input { type filter hook input priority 0; }
              add rule ip seen input udp dport 4791 ip ttl != 8 drop'",
    );
    let line = "ibv_rc_pingpong -c -n 20 -g 1";
    pair(near.run(line), PORT, far.run(&format!("{line} 10.1.0.1")));
}

#[test]
fn a_listener_on_loopback_serves_other_hosts_as_on_linux() {
    let (near, far) = hosts(1500);
    let client = far.run(&format!("rping -c -a {} -C 3 -V", IPV4[0]));
    near.rdma_pair(near.run("rping -s -a 127.0.0.1 -C 3 -V"), client);
}

#[test]
fn data_stays_intact_when_one_packet_in_twenty_is_lost() {
    let (near, far) = hosts(1500);
    without_offloads([&near, &far]);
    for host in [&near, &far] {
        host.administer(
            "nft 'add table inet lossy
                  add chain inet lossy input { type filter hook input priority 0; }
                  add rule inet lossy input udp dport 4791 numgen random mod 20 == 0 drop'",
        );
    }
    verified(&near, &far, IPV4, "-q 8 -n 5");
    verified(&near, &far, IPV6, "-n 2 -s 1000000");
    assert!(far.counter("retransmissions") > 100 && near.counter("out_of_sequence") > 100);
}

#[test]
fn many_queue_pairs_into_a_slow_link_all_get_through() {
    let (near, far) = hosts(1500);
    without_offloads([&near, &far]);
    far.administer("tc qdisc add dev eth0 root tbf rate 400mbit burst 16k limit 64k");
    verified(&near, &far, IPV4, "-q 1000 -n 1 -s 16384");
    let packets = 2 * 1000 * 16;
    assert!(far.counter("retransmissions") < packets / 4);
}

#[test]
fn processes_share_the_port_as_they_come_and_go() {
    let (near, far) = hosts(1500);
    let lasting = transfer(&near, "-n 1000000 -s 100", IPV4[0], "").start();
    lasting.wait_for_listener(PORT);
    let client = transfer(&far, "-n 1000000 -s 100", IPV4[1], IPV4[0]).start();
    client.wait_for_output("under way");
    for _ in 0..3 {
        let run = |host: &Host, port, server| {
            host.run(&format!("ibv_uc_pingpong -c -e -g 1 -n 50 -p {port} {server}")).start()
        };
        let servers = [5001, 5002, 5003].map(|port| (port, run(&near, port, "")));
        let clients = servers.each_ref().map(|(port, server)| {
            server.wait_for_listener(*port);
            run(&far, *port, IPV4[0])
        });
        for program in clients.into_iter().chain(servers.map(|(_, server)| server)) {
            program.succeeds();
        }
    }
    assert!(!lasting.has_ended() && !client.has_ended());
    assert_eq!(near.counter("drop_unknown_qp") + far.counter("drop_unknown_qp"), 0);
}

/// Runs `work` under a capture of the link, which Scapy and tshark must accept. Returns the given
/// fields of each packet.
fn captured<T>(
    near: &Host,
    far: &Host,
    fields: &str,
    work: impl FnOnce() -> T,
) -> (T, Vec<Vec<String>>) {
    without_offloads([near, far]);
    let capture = near
        .privileged("dumpcap -i eth0 -B 32 -f 'udp port 4791 or udp port 9' -w - >link.pcapng")
        .start();
    let mark = |word: &str| {
        capture.wait_until("the capture has caught up", || {
            far.command(&format!("bash -c 'echo {word} >/dev/udp/{}/9'", IPV4[0]))
                .start()
                .quietly()
                .wait();
            fs::read(near.path("link.pcapng"))
                .is_ok_and(|file| file.windows(word.len()).any(|at| at == word.as_bytes()))
        });
    };
    mark("beginning");
    let result = work();
    mark("conclusion");
    capture.signal(Signal::TERM);
    capture.succeeds();

    let packets = crate::capture::decode(near, "link.pcapng", "udp.dstport == 4791", fields);
    near.install(checkout("crates/softhca/tests/python/check_icrcs.py"));
    let confirmed = near.command(&format!("{} bin/check_icrcs.py link.pcapng", python().display()));
    assert_eq!(confirmed.succeeds().stdout.trim(), packets.len().to_string());
    (result, packets)
}

#[test]
fn each_queue_pair_has_the_source_port_that_linux_would_give_it() {
    let (near, far) = hosts(1500);
    let fields = "infiniband.bth.destqp udp.srcport ip.dsfield ip.ttl";
    let (output, packets) =
        captured(&near, &far, fields, || verified(&near, &far, IPV4, "-q 64 -n 1 -s 3001"));
    let ports: BTreeSet<_> = packets.iter().map(|packet| &packet[1]).collect();
    assert!(ports.len() > 56, "{ports:?}");
    for line in output.stdout.lines().filter(|line| line.starts_with("QP")) {
        let ends: Vec<_> =
            line.split(' ').filter_map(|word| word.parse().ok().map(Qpn::new)).collect();
        let port = source_port(0, ends[0], ends[1]).to_string();
        for end in ends {
            assert!(
                packets.iter().any(|packet| packet[..2] == [end.to_string(), port.clone()]),
                "{line}"
            );
        }
    }
    assert!(packets.iter().all(|packet| packet[2..] == ["0x68", "64"]));
}

#[test]
fn a_flow_label_chooses_the_source_port_unless_that_is_taken() {
    let (near, far) = hosts(1500);
    let script = "import socket, time; s = socket.socket(type=socket.SOCK_DGRAM); \
                  s.bind(('', 58177)); print('bound', flush=True); time.sleep(600)";
    let squatter = far.command(&format!("python3 -c \"{script}\"")).start();
    squatter.wait_for_output("bound");
    let fields = "ipv6.src udp.srcport ipv6.flow ipv6.tclass ipv6.hlim";
    let (_, packets) =
        captured(&near, &far, fields, || verified(&near, &far, IPV6, "-n 1 -s 9001 -f 0x12345"));
    let headers: BTreeSet<_> = packets.iter().map(|packet| packet.join(" ")).collect();
    let expected =
        ["2001:db8::1 58177 0x012345 0x00000068 64", "2001:db8::2 58178 0x012345 0x00000068 64"];
    assert_eq!(Vec::from_iter(headers), expected);
}

#[test]
fn connection_messages_decode_on_the_link() {
    let (near, far) = hosts(1500);
    let rping = "rping -a 192.0.2.1 -C 3 -V";
    let work = || near.rdma_pair(near.run(&format!("{rping} -s")), far.run(&format!("{rping} -c")));
    let (_, packets) = captured(&near, &far, "_ws.col.Info", work);
    crate::capture::assert_whole_connection(&packets);
}

#[test]
fn bad_datagrams_are_counted_and_harm_nothing() {
    let (near, far) = hosts(9000);
    let server = transfer(&near, "-n 300 -s 100", IPV4[0], "").start();
    server.wait_for_listener(PORT);
    let client = transfer(&far, "-n 300 -s 100 -p", IPV4[1], IPV4[0]).start();
    server.wait_for_output("under way");
    let qpn = server.stdout().split(' ').nth(1).unwrap().to_owned();

    far.administer("ip address add 192.0.2.3/24 dev eth0");
    far.install(checkout("crates/softhca/tests/python/bad_datagrams.py"));
    far.command(&format!("bad_datagrams.py 192.0.2.3 {} {qpn}", IPV4[0])).succeeds();
    for kind in [
        "malformed",
        "bad_icrc",
        "wrong_source",
        "unknown_qp",
        "wrong_service",
        "wrong_pkey",
        "wrong_qkey",
    ] {
        wait_until(kind, || near.counter(&format!("drop_{kind}")) >= 10);
    }
    wait_until("the client has finished", || {
        client.signal(Signal::CONT);
        client.has_ended()
    });
    assert!(client.succeeds().stdout.contains("verified"));
    assert!(server.succeeds().stdout.contains("verified"));
}

#[test]
fn a_missing_interface_or_a_taken_port_is_named() {
    let (near, _far) = hosts(1500);
    for (options, cause) in [
        ("--netdev eth7", "there is no network interface eth7; this host has lo, eth0"),
        ("--netdev eth0", "cannot use UDP port 4791 on eth0: it is taken"),
        ("--netdev eth0 --link ib", "--netdev needs --link roce"),
    ] {
        let message = near.run_with(&format!("--fabric second {options}"), "true").fails().stderr;
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_program_that_outlives_its_fabric_frees_the_port() {
    let (near, far) = hosts(1500);
    let survivor = near.run("ibv_rc_pingpong -g 1 -p 4000").start();
    survivor.wait_for_listener(4000);
    near.command("softhca down").succeeds();
    survivor.wait_for_output("daemon has gone");
    near.command("softhca up --netdev eth0").succeeds();
    verified(&near, &far, IPV4, "-n 1");
    assert!(!survivor.has_ended());
}

#[test]
fn the_port_follows_its_interface() {
    let (near, far) = hosts(1500);
    let description = || near.run("ibv_devinfo").succeeds().stdout;
    assert!(description().contains("active_mtu:\t\t1024"));
    let watcher = near.run("stdbuf -oL ibv_asyncwatch").start();
    watcher.wait_for_output("async event FD");
    far.administer("ip link set eth0 down");
    watcher.wait_for_output("IBV_EVENT_PORT_ERR");
    near.administer("ip link set eth0 mtu 4200");
    far.administer("ip link set eth0 up");
    watcher.wait_for_output("IBV_EVENT_PORT_ACTIVE");
    assert!(description().contains("active_mtu:\t\t4096"));
}

#[test]
fn peers_on_one_host_stay_off_the_network() {
    let (near, far) = hosts(1500);
    verified(&near, &near, [IPV4[0]; 2], "");
    for address in ["127.0.0.1", "::1"] {
        let rping = |role| near.run(&format!("rping {role} -a {address} -C 3 -V"));
        near.rdma_pair(rping("-s"), rping("-c"));
    }
    assert_eq!(near.administer("grep ^Udp: /proc/net/snmp | cut -d' ' -f5"), "OutDatagrams\n0\n");
    drop(far);
}

#[test]
fn a_dead_peer_gives_a_retry_error() {
    let (near, far) = hosts(1500);
    let server = near.run("ib_write_bw -x 1 -F -u 12 --run_infinitely").start();
    server.wait_for_listener(PORT);
    let client =
        far.run(&format!("ib_write_bw -x 1 -F -u 12 --run_infinitely {}", IPV4[0])).start();
    client.wait_until("it has sent", || far.bytes_sent() > 0);
    drop(server);
    assert!(client.wait().stderr.contains("IBV_WC_RETRY_EXC_ERR"));
}
