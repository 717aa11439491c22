//! Against the Linux kernel's Soft-RoCE, in a QEMU guest at the other end of a tap.

use crate::harness::{Host, Program, Running, wait_until};
use crate::network::PORT;

/// The addresses that `scripts/rxe-guest` gives its two ends. Their GID indexes are 1 and 2.
const OURS: [&str; 2] = ["10.99.0.1", "fd99::1"];
const LINUXS: [&str; 2] = ["10.99.0.2", "fd99::2"];
/// Where the guest runs a shell for each connection.
const SHELL_PORT: u16 = 2323;

struct Bench {
    host: Host,
    _guest: Running,
}

impl Bench {
    fn boot() -> Self {
        let host = Host::isolated();
        host.compile("transfer", "cc -O2 transfer.c -libverbs");
        let shell =
            format!("sh -c 'echo booted; exec busybox nc -ll -p {SHELL_PORT} -e /bin/bash'");
        let guest = host.guest(&shell).start();
        guest.wait_for_output("booted");
        host.command("softhca up --netdev rxetap0").succeeds();
        let bench = Self { host, _guest: guest };
        wait_until("the guest answers", || bench.linux("true").start().wait().status.success());
        bench
    }

    /// A command in the guest, whose working directory is the host's.
    fn linux(&self, line: &str) -> Program {
        let script = format!(
            "exec 3<>/dev/tcp/{}/{SHELL_PORT}; echo \"PATH=bin:\\$PATH; {{ {line}; }} 2>&1 </dev/null && echo succeeded; exit\" >&3
             said=$(cat <&3); echo \"$said\" >&2; [[ $said == *succeeded ]]",
            LINUXS[0]
        );
        self.host.command(&format!("bash -ec '{script}'"))
    }

    /// Runs a server and its client with softhca as each in turn. The commands are made from the
    /// IP version's index, the program's own address and the server's.
    fn in_both_roles(
        &self,
        through_cm: bool,
        command: impl Fn(usize, &str, Option<&str>) -> String,
    ) {
        for version in 0..2 {
            let (ours, linuxs) = (OURS[version], LINUXS[version]);
            let server = self.host.run(&command(version, ours, None)).start();
            if through_cm {
                self.host.wait_for_rdma_listener(&server)
            } else {
                server.wait_for_listener(PORT)
            }
            let linux = self.linux(&command(version, linuxs, Some(ours))).succeeds();
            assert!(!(server.succeeds().stdout + &linux.stderr).contains("invalid data"));

            let server = self.linux(&command(version, linuxs, None)).start();
            let listeners = if through_cm {
                "rdma resource show cm_id".into()
            } else {
                format!("ss -l -t sport {PORT}")
            };
            self.linux(&format!("until {listeners} | grep LISTEN; do sleep 0.1; done")).succeeds();
            let client = self.host.run(&command(version, ours, Some(linuxs))).succeeds();
            assert!(!(server.succeeds().stderr + &client.stdout).contains("invalid data"));
        }
    }
}

/// One test, because the guest takes a while to boot.
#[test]
fn softhca_and_linux_serve_each_other() {
    let bench = Bench::boot();
    for kind in ["rc", "uc", "ud", "srq"] {
        bench.in_both_roles(false, |version, own, server| {
            // These programs meet over IPv4, whichever GIDs they use.
            let server =
                server.map_or("", |_| if OURS.contains(&own) { LINUXS[0] } else { OURS[0] });
            format!("ibv_{kind}_pingpong -c -e -n 50 -g {} {server}", version + 1)
        });
    }
    bench.in_both_roles(false, |_, own, server| {
        format!("transfer -q 3 -n 3 {own} {PORT} {}", server.unwrap_or_default())
    });
    bench.in_both_roles(true, |_, own, server| {
        let role = if server.is_some() { "-c" } else { "-s" };
        format!("rping {role} -a {} -C 10 -S 3000 -V", server.unwrap_or(own))
    });
    // What these cases expect is what Linux does.
    let sources = format!("{} behaviour/cases/linux.c", crate::pinning::SOURCES);
    bench.host.compile("on_linux", &format!("cc -O1 {sources} -libverbs"));
    for (memory, group) in [("", "linux."), ("", "pages."), ("--shared-memory", "pages.")] {
        let side = |name| format!("on_linux {memory} {name} /tmp/meeting {} {group}", LINUXS[0]);
        let (b, a) = (side("b"), side("a"));
        bench.linux(&format!("rm -f /tmp/meeting; {b} & until test -S /tmp/meeting; do sleep 0.1; done; {a} && wait \\$!")).succeeds();
    }
    let server = bench.linux("rping -s -a 127.0.0.1 -C 3 -V").start();
    bench.linux("until rdma resource show cm_id | grep LISTEN; do sleep 0.1; done").succeeds();
    bench.host.run(&format!("rping -c -a {} -C 3 -V", LINUXS[0])).succeeds();
    server.succeeds();
    assert_eq!(bench.host.counter("drop_bad_icrc") + bench.host.counter("drop_malformed"), 0);
}
