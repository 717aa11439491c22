//! The Debian package, unpacked and run far from the checkout.

use crate::harness::{Host, checkout, free_port, pair, prepare};
use std::fs;
use std::process::Command;

#[test]
fn the_debian_package_runs_the_main_job() {
    let host = Host::new();
    let mut build = Command::new(checkout("scripts/package"));
    let package = prepare(build.arg(env!("CARGO_BIN_EXE_softhca")).arg(host.path("")));
    let package = package.trim_end();
    let plan =
        host.command(&format!("apt-get install --simulate --reinstall {package}")).succeeds();
    assert!(plan.stdout.contains("Inst softhca"));

    host.command(&format!("dpkg-deb --extract {package} root")).succeeds();
    fs::rename(host.path("root/usr/bin/softhca"), host.path("bin/softhca")).unwrap();
    let port = free_port();
    let program = format!("ib_write_bw -F -n 100 -p {port}");
    let (_, client) = pair(host.run(&program), port, host.run(&format!("{program} localhost")));
    assert!(client.stdout.contains("softhca0"));

    let page = host.command("man -M root/usr/share/man softhca").succeeds();
    assert!(page.stdout.contains("SOFTHCA RUN"));
    for file in ["bash-completion/completions/softhca", "doc/softhca/docs/debugging.md"] {
        assert!(host.path("root/usr/share").join(file).is_file(), "{file}");
    }
}
