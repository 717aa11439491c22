//! The two-process cases of `tests/c/behaviour`, over each way that bytes can travel on one host.
//!
//! Other modules run the same cases between hosts and between nodes, with [`every_group`].

use crate::harness::{Host, Running, conda};

/// Where one of the two processes runs.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub host: &'a Host,
    /// For `softhca run`, such as `--node NAME`.
    pub options: &'a str,
    /// The IP address of the GID to use, `local` for any of the host's, or `lid`.
    pub address: &'a str,
}

impl<'a> Side<'a> {
    pub fn at(host: &'a Host, address: &'a str) -> Self {
        Self { host, options: "", address }
    }

    pub fn local(host: &'a Host) -> Self {
        Self::at(host, "local")
    }
}

/// The compiler's flags for rdma-core 65's headers and library.
pub fn newest_verbs() -> String {
    let prefix = conda().display().to_string();
    format!("-I'{prefix}/include' -L'{prefix}/lib' -Wl,--allow-shlib-undefined -libverbs")
}

pub fn install(host: &Host) -> &Host {
    let sources = "behaviour/*.c behaviour/cases/*.c";
    host.compile("behaviour", &format!("cc -O1 {sources} {}", newest_verbs()))
}

/// Starts sides A and B of `program`, which is `behaviour` or a command that ends in it.
pub fn start(program: &str, a: Side, b: Side, cases: &str) -> [Running; 2] {
    let socket = b.host.path("rendezvous");
    let start = |side: Side, name: &str| {
        let line = format!("{program} {name} {} {} {cases}", socket.display(), side.address);
        // Each case has a time limit of its own.
        install(side.host).run_with(side.options, &line).timeout(86_400).start()
    };
    let b = start(b, "b");
    b.wait_for_output("listening");
    [start(a, "a"), b]
}

/// Runs the cases whose names begin with `cases`, which may come after the program's flags.
#[track_caller]
pub fn check(a: Side, b: Side, cases: &str) {
    finish(start("behaviour", a, b, cases));
}

#[track_caller]
pub fn finish(sides: [Running; 2]) {
    for output in sides.map(Running::wait) {
        assert!(output.status.success());
    }
}

/// Does `step` once `side` has called `await_test`, with the id of the process that waits.
#[track_caller]
pub fn step_in(host: &Host, side: &Running, step: impl FnOnce(&str)) {
    const WAITING: &str = " awaits the test";
    side.wait_for_output(WAITING);
    step(side.stdout().lines().find_map(|line| line.strip_suffix(WAITING)).unwrap());
    std::fs::write(host.path("go"), "").unwrap();
}

/// Names the groups of cases about traffic once, for the constant and the macro.
macro_rules! groups_about_traffic {
    ($($group:ident)*) => {
        /// Their names, between white space.
        pub const GROUPS: &str = stringify!($($group)*);

        /// Defines a test for each of them. `$run` takes the group's name.
        macro_rules! every_group {
            ($run:expr) => {
                $crate::behaviour::these_groups!($run; $($group)*);
            };
        }
        pub(crate) use every_group;
    };
}
groups_about_traffic! {
    atomics datagrams dma_handles errors extended linux memory messages mlx5 pages queues regions states windows xrc
}

macro_rules! these_groups {
    ($run:expr; $($group:ident)*) => {$(
        #[test]
        fn $group() {
            $run(concat!(stringify!($group), "."));
        }
    )*};
}
pub(crate) use these_groups;

#[track_caller]
pub fn on_one_host(cases: &str) {
    let host = Host::new();
    let side = Side::local(&host);
    check(side, side, cases);
}

mod private_memory {
    every_group!(super::on_one_host);
    these_groups!(super::on_one_host; bulk device limits);
}

mod shared_memory {
    every_group!(|group| super::on_one_host(&format!("--shared-memory {group}")));
}

mod process_vm_refused {
    fn run(group: &str) {
        super::on_one_host(&format!("--refuse-process-vm {group}"));
    }

    every_group!(run);
    these_groups!(run; device limits);
}

#[test]
fn the_fence_read_of_ucx_is_served_and_counted() {
    let host = Host::new();
    host.command("softhca up").succeeds();
    let side = Side::local(&host);
    check(side, side, "staged.ucx_fences");
    assert_eq!(host.counter("quirk_fence_reads"), 1);
}

#[test]
fn datagrams_over_ipv6() {
    let host = Host::isolated();
    let side = Side::at(&host, "2001:db8::1");
    check(side, side, "datagrams.");
}
