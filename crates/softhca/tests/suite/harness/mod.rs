//! Runs programs as a user would: through the built command, without privilege, and with almost
//! no lockable memory.

mod compile;
mod control_group;
mod host;
mod network;
mod program;
mod status;

pub use control_group::ControlGroup;
pub use host::Host;
pub use program::{Output, Program, Running, pair};

use std::net::{Ipv6Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, process, thread};

/// How long anything may take unless its test says otherwise. Only a hang should reach it.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, condition), "gave up waiting until {what}");
}

fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), limit / 2000));
    }
    true
}

/// A TCP port that is free now, that no other test gets, and that lies below the ephemeral range.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || process::id() % 64 * 300 + TAKEN.fetch_add(1, Ordering::Relaxed);
    std::iter::repeat_with(|| 10_000 + (next() % 20_000) as u16)
        .take(1000)
        .find(|&port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).is_ok())
        .expect("a free port")
}

/// Where `scripts/test` put conda-forge's rdma-core and UCX.
pub fn conda() -> PathBuf {
    let prefix = env::var_os("SOFTHCA_CONDA").map_or_else(|| cache().join("conda"), PathBuf::from);
    assert!(prefix.join("bin").is_dir(), "{} is missing: run scripts/test", prefix.display());
    prefix
}

/// Where it put rdma-core 28, which is Ubuntu 20.04's version.
pub fn old_conda() -> PathBuf {
    cache().join("old_conda")
}

/// The Python that has the packages which `scripts/test` took from PyPI.
pub fn python() -> PathBuf {
    cache().join("python/bin/python")
}

/// Root's own cache would be closed to the user that runs the programs.
fn cache() -> PathBuf {
    if is_root() {
        return "/var/cache/softhca".into();
    }
    env::home_dir().expect("a home directory").join(".cache/softhca")
}

/// A path in the checkout, given from its top.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Fails a test that could check nothing without root.
#[track_caller]
pub fn require_root(purpose: &str) {
    assert!(is_root(), "this test needs root, {purpose}: run scripts/test as root");
}

/// Runs a step of the test's own preparation, as whoever runs the tests.
#[track_caller]
pub fn prepare(command: &mut process::Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
