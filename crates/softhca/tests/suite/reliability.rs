//! Kills and stops, life in other people's programs, closed doors, and the long run.
//!
//! These are the short forms. `SOFTHCA_ROUNDS` sets the number of kills and stops, and the long
//! run's seconds.

use crate::behaviour::{self, Side, finish, newest_verbs, on_one_host, start};
use crate::harness::{Host, require_root, wait_until};
use crate::lifecycle::daemon_of;
use rustix::process::{Signal, kill_process};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};

pub fn rounds(by_default: u32) -> String {
    format!("--rounds {}", std::env::var("SOFTHCA_ROUNDS").unwrap_or(by_default.to_string()))
}

fn local(host: &Host) -> Side<'_> {
    Side::local(host)
}

/// Runs the cases, and sees that the fabric then goes without a trace.
fn check_and_clear(a: Side, b: Side, cases: &str) {
    let sides = start("behaviour", a, b, cases);
    let roots = [a, b].map(|side| side.host.run("printenv SOFTHCA_ROOT").succeeds().stdout);
    finish(sides);
    for (side, root) in [a, b].iter().zip(roots) {
        wait_until("the daemon has left", || daemon_of(side.host).is_none());
        assert!(!fs::exists(root.trim_end()).unwrap());
    }
}

fn over_the_wire(options: &str, cases: &str) {
    let hosts = <[Host; 2]>::from(Host::linked(4200));
    let [near, far] = hosts.map(|host| host.with_options(&format!("--netdev eth0 {options}")));
    check_and_clear(Side::at(&near, "192.0.2.1"), Side::at(&far, "192.0.2.2"), cases);
    for host in [near, far] {
        assert_eq!(host.administer("ss --no-header --all --udp"), "");
    }
}

mod kills_and_stops {
    use super::*;

    fn with(flag: &str) {
        let host = Host::new();
        check_and_clear(local(&host), local(&host), &format!("{flag} {} kills.", rounds(60)));
    }

    #[test]
    fn with_private_memory() {
        with("");
    }

    #[test]
    fn with_shared_memory() {
        with("--shared-memory");
    }

    #[test]
    fn with_long_messages() {
        with("--long-messages");
    }

    #[test]
    fn with_process_vm_refused() {
        with("--refuse-process-vm");
    }

    #[test]
    fn between_hosts() {
        over_the_wire("", &format!("{} kills.", rounds(60)));
    }
}

#[test]
fn a_program_that_ran_exec_gets_nobodys_data() {
    on_one_host("heirs.after_exec");
}

/// Both sides of the cases, as one command for the shell.
pub fn both_sides(cases: &str) -> String {
    let side = |name| format!("softhca run -- behaviour {name} rendezvous local {cases}");
    format!("{} | {{ read listening; {} && cat; }}", side("b"), side("a"))
}

#[test]
fn a_reused_process_id_gets_nobodys_data() {
    let host = Host::new();
    let alone = "unshare --map-root-user --pid --fork --kill-child --mount-proc";
    let line = format!("{alone} bash -o pipefail -c '{}'", both_sides("heirs.after_reuse"));
    behaviour::install(&host).command(&line).succeeds();
}

#[test]
fn the_daemons_death_is_a_fatal_event_and_the_next_run_works() {
    let host = Host::new();
    let sides = start("behaviour", local(&host), local(&host), "staged.the_daemon_dies");
    sides[0].wait_for_output("ready");
    kill_process(daemon_of(&host).unwrap(), Signal::KILL).unwrap();
    sides[0].wait_for_output("daemon has gone");
    finish(sides);
    behaviour::check(local(&host), local(&host), "staged.the_fast_path_is_open");
}

#[test]
fn a_good_guest() {
    on_one_host("guest.");
}

#[test]
fn a_verb_that_fails_changes_nothing() {
    on_one_host("refusals.");
    over_the_wire("", "refusals.a_transition_without_spare_descriptors");
}

#[test]
fn the_library_can_be_unloaded() {
    let host = Host::new();
    host.compile("unload", "cc unload.c").run("env -u LD_PRELOAD unload").succeeds();
}

#[test]
fn neither_dev_shm_nor_a_home_is_needed() {
    let host = Host::new();
    let script =
        format!("mount -t tmpfs -o ro none /dev/shm && {}", both_sides("messages.every_size"));
    let line = format!("unshare --map-root-user --mount bash -o pipefail -c '{script}'");
    behaviour::install(&host).command(&line).env("HOME", "/nonexistent").succeeds();
}

fn under(tool: &str) {
    let host = Host::new();
    for cases in ["messages.requests_take_effect", "atomics.a_burst", "device.objects_in_use"] {
        finish(start(tool, local(&host), local(&host), cases));
    }
}

#[test]
fn under_strace() {
    under("strace -f -o /dev/null behaviour");
}

#[test]
fn a_pause_in_gdb_outlasts_the_peers_retries() {
    let (host, port) = (Host::new(), crate::harness::free_port());
    let pingpong = format!("ibv_rc_pingpong -c -e -g 0 -p {port}");
    let steps = [
        "set breakpoint pending on",
        "tbreak ibv_get_cq_event",
        "run",
        "shell sleep 1",
        "continue",
    ];
    let gdb = format!("gdb -batch -return-child-result -ex '{}' --args", steps.join("' -ex '"));
    let client = host.run(&format!("{gdb} {pingpong} 127.0.0.1"));
    let (_, client) = crate::harness::pair(host.run(&pingpong), port, client);
    assert!(
        client.stdout.contains("Temporary breakpoint 1, ") && client.stdout.contains("1000 iters")
    );
}

#[test]
fn under_valgrind() {
    under("valgrind --quiet --error-exitcode=1 --fair-sched=yes behaviour");
}

#[test]
fn under_address_sanitizer() {
    let host = Host::new();
    let build = "cc -fsanitize=address behaviour/*.c behaviour/cases/messages.c";
    host.compile("sanitized", &format!("{build} {}", newest_verbs()));
    finish(start("sanitized", local(&host), local(&host), "messages.requests_take_effect"));
}

#[test]
fn the_fast_path_works_under_yama() {
    let host = Host::isolated();
    let unprivileged = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let script = format!(
        "set -eo pipefail; echo 1 >/proc/sys/kernel/yama/ptrace_scope; PATH=$PWD/bin:$PATH; cd /tmp
         {unprivileged} bash -o pipefail -c '{}'",
        both_sides("staged.the_fast_path_is_open")
    );
    fs::write(host.path("under-yama"), script).unwrap();
    behaviour::install(&host).guest("bash under-yama").succeeds();
}

const STRANGER: u32 = 65533;

#[test]
fn another_user_can_neither_join_a_fabric_nor_pose_as_its_daemon() {
    require_root("to act as two users");
    let host = Host::new();
    host.command("softhca up").succeeds();
    let socket = host.run("printenv SOFTHCA_SOCKET").succeeds().stdout;
    let open = format!(
        "import socket, time; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); name = b'\\0{}'",
        socket.trim_end()
    );

    let knock = format!("python3 -c \"{open}; s.connect(name); print(s.recv(99))\"");
    assert_eq!(host.command_as(STRANGER, &knock).succeeds().stdout, "b''\n");

    host.command("softhca down").succeeds();
    wait_until("the daemon has left", || daemon_of(&host).is_none());
    let pose = format!(
        "python3 -uc \"{open}; s.bind(name); s.listen(); print('posing'); time.sleep(600)\""
    );
    let impostor = host.command_as(STRANGER, &pose).start();
    impostor.wait_for_output("posing");
    let refusal = host.run("ibv_devices").fails().stderr;
    assert!(refusal.contains("another user"), "{refusal}");
}

#[test]
fn another_user_cannot_plant_the_directory_or_the_library() {
    require_root("to act as two users");
    let host = Host::new();
    let library = || host.run("printenv LD_PRELOAD").succeeds().stdout;
    let first = library();
    wait_until("the daemon has left", || daemon_of(&host).is_none());
    let directory = std::path::Path::new(&first).ancestors().nth(2).unwrap();
    host.command_as(STRANGER, &format!("ls {}", directory.display())).fails();

    // A stranger got there first, with a directory and then with a link to a private one.
    chown(directory, Some(STRANGER), None).unwrap();
    fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
    host.command("mkdir -m 700 elsewhere").succeeds();
    let link = format!("{}-1", directory.display());
    symlink(host.path("elsewhere"), &link).unwrap();
    let second = library();
    assert!(second != first && !second.starts_with(&link), "{second}");
}

#[test]
fn two_versions_keep_apart() {
    let host = Host::new();
    let (ours, theirs) = (env!("SOFTHCA_LIBRARY_HASH"), "0123456789abcdef");
    host.command(&format!("sh -c 'sed s/{ours}/{theirs}/g bin/softhca >newer; chmod +x newer'"))
        .succeeds();
    let port = crate::harness::free_port();
    let pingpong = format!("ibv_rc_pingpong -c -g 0 -p {port}");
    let server = host.run(&pingpong).start();
    server.wait_for_listener(port);

    let roots = ["softhca", "./newer"].map(|command| {
        host.command(&format!("{command} run -- printenv SOFTHCA_ROOT LD_PRELOAD"))
            .succeeds()
            .stdout
    });
    assert!(roots[0].lines().all(|line| !roots[1].contains(line)), "{roots:?}");
    host.command("./newer down").succeeds();
    host.run(&format!("{pingpong} 127.0.0.1")).succeeds();
    server.succeeds();
}

mod long_run {
    use super::*;

    #[test]
    fn on_one_host() {
        super::on_one_host(&format!("{} soak.", rounds(4)));
    }

    #[test]
    fn between_hosts_with_loss() {
        over_the_wire("--fault drop=1%", &format!("{} soak.", rounds(4)));
    }
}
