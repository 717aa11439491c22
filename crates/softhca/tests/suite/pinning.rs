//! A region keeps its pages: under stress, beside other hooks and tools, and where the hooks fail.
//!
//! The ways of losing pages are tried over every path, as the behaviour cases' group `pages`.

use crate::behaviour::{self, Side, finish, newest_verbs, on_one_host, start};
use crate::harness::{Host, conda, free_port, pair};
use crate::reliability::{both_sides, rounds};
use std::fs;

const STRESS: &str = "unmapping.no_byte_strays";
/// What a program with some cases of its own needs besides.
pub const SOURCES: &str = "behaviour/*.c behaviour/cases/pages.c";

#[track_caller]
fn check(host: &Host, program: &str, cases: &str) {
    let side = Side::local(host);
    finish(start(program, side, side, cases));
}

#[test]
fn in_a_busy_program() {
    on_one_host(&format!("{} --except unmapping.under_ unmapping.", rounds(30)));
}

#[test]
fn under_traffic_on_each_other_path() {
    let host = Host::new();
    for program in [
        "behaviour --shared-memory",
        "behaviour --refuse-process-vm",
        "env SOFTHCA_ACCELERATIONS=all=on behaviour",
        "env SOFTHCA_ACCELERATIONS=all=on,shortcuts=off behaviour",
    ] {
        check(&host, program, &format!("{} {STRESS}", rounds(10)));
    }
}

#[test]
fn under_traffic_between_hosts() {
    let (a, b) = crate::network::hosts(1500);
    behaviour::check(Side::at(&a, "192.0.2.1"), Side::at(&b, "192.0.2.2"), STRESS);
}

/// Before Linux 6.11 there is no query for a mapping, and before 5.7 no way to move its pages.
#[test]
fn on_an_older_kernel() {
    let host = Host::new();
    let refusing = |call| {
        format!(
            "strace -f -o /dev/null --seccomp-bpf -e trace={call} -e inject={call}:error=EINVAL behaviour"
        )
    };
    check(&host, &refusing("ioctl"), "pages.");
    check(&host, &refusing("mremap"), "unmapping.under_another_allocator");
}

#[test]
fn a_file_that_lacks_pages_is_refused_and_kills_nobody() {
    let host = Host::new();
    let script =
        format!("mount -t tmpfs -o size=1m none /dev/shm && {}", both_sides("short_files."));
    let line = format!("unshare --map-root-user --mount bash -o pipefail -c '{script}'");
    let output = behaviour::install(&host).command(&line).succeeds();
    assert!(output.stderr.contains("its file system is full"));
}

#[test]
fn beside_the_hooks_of_ucx_open_mpi_and_libfabric() {
    let host = Host::isolated();
    host.compile(
        "neighbours",
        &format!("cc -O1 {SOURCES} behaviour/apart/neighbours.c -lfabric -libverbs"),
    );
    let newest = conda().join("lib/libucs.so.0").display().to_string();
    check(&host, "env UCS=libucs.so.0 neighbours", "neighbours.");
    check(&host, &format!("env UCS={newest} neighbours"), "neighbours.ucx");
}

#[test]
fn under_jemalloc_and_tcmalloc() {
    let host = Host::new();
    for (library, setting) in [
        ("libjemalloc.so.2", "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0"),
        ("libtcmalloc_minimal.so.4", "TCMALLOC_AGGRESSIVE_DECOMMIT=t"),
    ] {
        let program = format!(
            r#"sh -c 'LD_PRELOAD="$LD_PRELOAD {library}" {setting} exec behaviour "$@"' sh"#
        );
        check(&host, &program, "unmapping.under_another_allocator");
        check(&host, &program, STRESS);
    }
}

#[test]
fn under_valgrind_and_gdb() {
    let host = Host::new();
    check(
        &host,
        "valgrind --quiet --error-exitcode=1 --fair-sched=yes behaviour",
        "unmapping.under_a_tool",
    );
    // It follows the case's process, whose end it then reports.
    let gdb = "gdb -batch -return-child-result -ex 'set follow-fork-mode child' -ex 'catch syscall remap_file_pages' -ex run --args";
    check(&host, &format!("{gdb} behaviour"), "unmapping.under_a_tool");
}

#[test]
fn under_the_sanitizers() {
    let host = Host::new();
    for sanitizer in ["address", "undefined", "thread"] {
        let build = format!(
            "cc -fsanitize={sanitizer} {SOURCES} behaviour/cases/unmapping.c {}",
            newest_verbs()
        );
        host.compile(sanitizer, &build);
        // To ThreadSanitizer, the adapter's copies race with the program.
        check(
            &host,
            &format!("env TSAN_OPTIONS=report_bugs=0 {sanitizer}"),
            "unmapping.under_a_tool",
        );
    }
}

#[test]
fn memory_that_an_inline_system_call_takes_away_is_probed_for() {
    let host = Host::new();
    host.compile(
        "inline",
        &format!("cc -O1 -DINLINE_CALLS {SOURCES} behaviour/apart/unhooked.c -libverbs"),
    );
    check(&host, "inline", "unhooked.");
}

#[test]
fn without_the_hooks_memory_is_probed_for_and_doctor_says_so() {
    let host = Host::new();
    host.compile("no_writable_code", "cc no_writable_code.c");
    host.compile("unhooked", &format!("cc -O1 {SOURCES} behaviour/apart/unhooked.c -libverbs"));
    check(&host, "no_writable_code unhooked", "unhooked.");

    let doctor = |prefix| host.command(&format!("{prefix} softhca doctor")).succeeds().stdout;
    assert!(doctor("").contains("ok      pinned pages"));
    let report = doctor("no_writable_code");
    assert!(
        report.contains("limits  pinned pages") && report.contains("cannot be made writable"),
        "{report}"
    );
}

#[test]
fn with_the_hooks_nothing_is_probed() {
    let (host, port) = (Host::new(), free_port());
    let atomics = format!("ib_atomic_lat -F -n 2000 -p {port}");
    let traced = format!("strace -f --seccomp-bpf -e trace=ioctl,madvise -o calls {atomics}");
    pair(host.run(&traced), port, host.run(&format!("{atomics} 127.0.0.1")));
    let calls = fs::read_to_string(host.path("calls")).unwrap();
    assert!((1..100).contains(&calls.lines().count()), "{calls}");
}
