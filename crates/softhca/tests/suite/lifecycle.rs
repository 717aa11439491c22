//! `run`, `up` and `down`: how a fabric starts, is shared and ends.

use crate::harness::{Host, Program, Running, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

/// Each daemon gives its programs a root of its own.
const PRINT_ROOT: &str = "printenv SOFTHCA_ROOT";

fn root(program: Program) -> PathBuf {
    program.succeeds().stdout.trim_end().into()
}

/// A program that holds its fabric until it is dropped, and that fabric's root.
fn holder(host: &Host) -> (Running, PathBuf) {
    let program = host.run(&format!("sh -c '{PRINT_ROOT}; exec sleep 600'")).start();
    program.wait_for_output("\n");
    let root = program.stdout().trim_end().into();
    (program, root)
}

fn wait_for_removal(root: &Path) {
    wait_until("the fabric's files have gone", || !root.parent().unwrap().exists());
}

/// The daemon of a host's fabric, which has the host's unique name among its arguments.
pub fn daemon_of(host: &Host) -> Option<Pid> {
    let wanted = format!("softhca\0daemon\0--\0{}\0", host.path("").file_name()?.display());
    fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
        fs::read(entry.path().join("cmdline")).ok()?.starts_with(wanted.as_bytes()).then_some(())?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
    })
}

#[test]
fn run_becomes_the_program() {
    let host = Host::new();
    assert_eq!(host.run("sh -c 'exit 42'").fails().status.code(), Some(42));
    assert_eq!(host.run("sh -c 'kill -TERM $$'").fails().status.signal(), Some(15));
    let program = host.run("sh -c 'echo $$'").start();
    let pid = program.pid().as_raw_nonzero();
    assert_eq!(program.succeeds().stdout, format!("{pid}\n"));
    // The daemon is not among its children.
    host.run("perl -e 'exit(wait != -1)'").succeeds();

    let missing = host.run("no-such-program").fails();
    assert_eq!(missing.status.code(), Some(127));
    assert!(missing.stderr.contains("cannot run no-such-program"));
}

#[test]
fn the_users_own_loader_settings_stay() {
    let host = Host::new();
    let program = host.run("printenv LD_PRELOAD LD_LIBRARY_PATH");
    let output = program.env("LD_PRELOAD", "libm.so.6").env("LD_LIBRARY_PATH", "/opt").succeeds();
    let (preload, path) = output.stdout.trim_end().split_once('\n').unwrap();
    let directory = path.strip_suffix(":/opt").unwrap();
    assert_eq!(preload, format!("libm.so.6:{directory}/libibverbs.so.1"));
    assert!(Path::new(directory).join("libibverbs.so").exists());
}

#[test]
fn a_fabric_ends_with_its_last_program_and_leaves_nothing() {
    let host = Host::new();
    let (program, first) = holder(&host);
    assert_eq!(root(host.run(PRINT_ROOT)), first);
    assert_ne!(root(host.run_with("--fabric other-$$", PRINT_ROOT)), first);
    assert!(daemon_of(&host).is_some());
    drop(program);
    wait_for_removal(&first);
    wait_until("the daemon has left", || daemon_of(&host).is_none());
}

#[test]
fn a_fabric_lasts_for_orphans_and_for_programs_that_close_everything() {
    let host = Host::new();
    let orphan = "sh -c '(for i in $(seq 6000); do [ -e go ] && break; sleep .01; done
                   ls /sys/class/infiniband >seen) >/dev/null 2>&1 & echo $SOFTHCA_ROOT'";
    let first = root(host.run(orphan));
    assert_eq!(root(host.run(PRINT_ROOT)), first);
    fs::write(host.path("go"), "").unwrap();
    wait_for_removal(&first);
    assert_eq!(fs::read_to_string(host.path("seen")).unwrap(), "softhca0\n");

    let script = "import os; os.closerange(3, 9999); os.system('softhca run -- printenv SOFTHCA_ROOT'); \
                  print(os.environ['SOFTHCA_ROOT'])";
    let roots = host.run(&format!("python3 -c \"{script}\"")).succeeds().stdout;
    assert!(matches!(roots.lines().collect::<Vec<_>>()[..], [inner, outer] if inner == outer));
}

#[test]
fn up_keeps_a_fabric_until_down() {
    let host = Host::new();
    host.command("softhca up").succeeds();
    let first = root(host.run(PRINT_ROOT));
    assert_eq!(root(host.run_with("--link roce", PRINT_ROOT)), first);
    let refusal = host.run_with("--link ib", "true").fails().stderr;
    assert!(refusal.contains("was not started with this --link"), "{refusal}");
    host.command("softhca down").succeeds();
    assert!(!first.exists());
    host.command("softhca down").succeeds();
}

#[test]
fn fifty_runs_at_once_share_one_daemon() {
    let host = Host::new();
    let line = format!("sh -c '{PRINT_ROOT}; exec sleep 600'");
    let programs: Vec<_> = (0..50).map(|_| host.run(&line).start()).collect();
    for program in &programs {
        program.wait_for_output("\n");
        assert_eq!(program.stdout(), programs[0].stdout());
    }
}

#[test]
fn runs_that_overlap_with_a_fabrics_end_all_succeed() {
    let host = Host::new();
    let lister = "for i in $(seq 20); do softhca run -- ls /sys/class/infiniband; done";
    let output = host.command(&format!("sh -c '{lister} & {lister} & {lister}; wait'")).succeeds();
    assert_eq!((output.stdout, output.stderr), ("softhca0\n".repeat(60), String::new()));
}

#[test]
fn the_next_run_clears_up_after_a_killed_daemon() {
    let host = Host::new();
    let (_program, first) = holder(&host);
    kill_process(daemon_of(&host).unwrap(), Signal::KILL).unwrap();
    wait_until("the daemon has died", || daemon_of(&host).is_none());
    wait_until("its remains have gone", || root(host.run(PRINT_ROOT)) != first && !first.exists());
}

#[test]
fn network_namespaces_have_separate_fabrics() {
    let (near, far) = Host::linked(1500);
    near.command("softhca up --fabric same").succeeds();
    let roots = [&near, &far].map(|host| root(host.run_with("--fabric same", PRINT_ROOT)));
    near.command("softhca down --fabric same").succeeds();
    assert_ne!(roots[0], roots[1]);
}

#[test]
fn a_directory_that_others_can_write_is_passed_over() {
    let host = Host::new();
    let private_directory = || {
        let root = root(host.run(PRINT_ROOT).env("TMPDIR", host.path("")));
        wait_for_removal(&root);
        root.ancestors().nth(2).unwrap().to_owned()
    };
    let first = private_directory();
    assert_eq!(first.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    fs::set_permissions(&first, Permissions::from_mode(0o777)).unwrap();
    assert_ne!(private_directory(), first);
}

#[test]
fn impossible_options_are_refused_with_their_cause() {
    let host = Host::new();
    for (options, cause) in [
        ("--node alpha", "--node needs a fabric with a --topology"),
        ("--link roce --lid 5", "need --link ib or --link opa"),
        ("--topology missing.net", "cannot read missing.net"),
    ] {
        let message = host.run_with(options, "true").fails().stderr;
        assert!(message.contains(cause), "{message}");
    }
    wait_until("the daemon has left", || daemon_of(&host).is_none());
}
