//! Help, the man page, completions, `doctor`, and `run`'s warning about programs it cannot reach.

use crate::harness::{Host, is_root};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

#[test]
fn help_has_examples() {
    let host = Host::new();
    for command in ["", "run", "up", "status"] {
        let help = host.command(&format!("softhca {command} --help")).succeeds().stdout;
        assert!(help.contains("Examples:\n  # "), "{help}");
    }
}

#[test]
fn the_man_page_is_sound_and_covers_the_subcommands() {
    let host = Host::new();
    fs::write(host.path("softhca.1"), host.command("softhca man").succeeds().stdout).unwrap();
    let page = host.command("groff -man -ww -Tascii -P-cbou softhca.1").succeeds();
    assert_eq!(page.stderr, "");
    for text in ["SOFTHCA RUN", "--netdev", "SOFTHCA DOCTOR", "softhca run -- ib_write_bw &"] {
        assert!(page.stdout.contains(text), "{text}");
    }
}

#[test]
fn bash_completes_subcommands_and_values() {
    let script = r#"source <(softhca completions bash)
        complete_last() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _softhca softhca "${@: -1}" "${@: -2:1}"
            echo "${COMPREPLY[@]}"
        }
        complete_last softhca doc
        complete_last softhca up --link o"#;
    assert_eq!(
        Host::new().command(&format!("bash -c '{script}'")).succeeds().stdout,
        "doctor\nopa\n"
    );
}

#[test]
fn doctor_names_each_problem_and_its_cure() {
    let host = Host::isolated();
    let healthy = host.command("softhca doctor").succeeds().stdout;
    assert!(healthy.contains("ok      addresses      loopback and eth0"), "{healthy}");

    let finds = |report: String, finding: &str, cure: &str| {
        let mut lines = report.lines().skip_while(|line| !line.starts_with(finding));
        assert!(lines.nth(1).is_some_and(|line| line.contains(cure)), "{report}");
    };
    let doctor = |prefix: &str| host.command(&format!("{prefix} softhca doctor"));
    finds(doctor("env TMPDIR=/nonexistent").fails().stdout, "BLOCKS  directory", "TMPDIR");
    finds(doctor("prlimit --fsize=100000").fails().stdout, "BLOCKS  shared memory", "ulimit -f");
    finds(doctor("prlimit --nofile=64").succeeds().stdout, "limits  descriptors", "ulimit -Hn");
    let refusing = "strace -o /dev/null -e inject=process_vm_readv:error=EPERM";
    finds(doctor(refusing).succeeds().stdout, "slows   peer memory", "process_vm_readv");

    host.command("softhca up --netdev eth0").succeeds();
    finds(doctor("").succeeds().stdout, "limits  RoCE port", "end the fabric");
    host.administer("ip link set lo down");
    finds(doctor("").succeeds().stdout, "limits  addresses", "ip link set lo up");
}

#[test]
fn run_says_when_a_program_cannot_load_the_library() {
    let host = Host::new();
    let build =
        |name, flags| host.compile(name, &format!("echo 'int main() {{}}' | cc -xc - {flags}"));
    let warning = |line: &str| host.run(line).start().wait().stderr;

    build("static", "-static");
    assert!(warning("static").contains("will see no device: it is statically linked"));
    assert_eq!(host.run_with("--quiet", "static").succeeds().stderr, "");

    fs::write(host.path("script"), format!("#! {} -x\r\n", host.path("bin/static").display()))
        .unwrap();
    fs::set_permissions(host.path("script"), Permissions::from_mode(0o755)).unwrap();
    assert!(warning("./script").contains("bin/static\" cannot load"));

    build("musl", "-Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1");
    assert!(warning("musl").contains("it uses another C library"));

    build("ordinary", "");
    assert_eq!(warning("ordinary"), "");
    // A container may forbid gaining privileges, and then the loader preloads as usual.
    if is_root() && !rustix::thread::no_new_privs().unwrap() {
        assert!(warning("mount --version").contains("it is setuid"));
    }
}
