//! A control group that lasts as long as its test, for freezing a process as `docker pause` does.

use super::host::NOBODY;
use super::{PATIENCE, holds_within, prepare};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct ControlGroup {
    path: PathBuf,
}

impl ControlGroup {
    /// Takes root. The test's programs may then freeze and thaw it.
    pub fn new() -> Self {
        let mounts = prepare(Command::new("findmnt").args(["-nt", "cgroup2", "-o", "TARGET"]));
        let top = mounts.lines().next().expect("cgroup2 is mounted");
        let directory = tempfile::Builder::new().prefix("softhca-test-").tempdir_in(top);
        let group = Self { path: directory.expect("cgroup2 is writable").keep() };
        fs::set_permissions(&group.path, Permissions::from_mode(0o755)).unwrap();
        chown(group.path.join("cgroup.freeze"), Some(NOBODY), None).unwrap();
        group
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn add(&self, pid: &str) {
        fs::write(self.path.join("cgroup.procs"), pid).unwrap();
    }
}

impl Drop for ControlGroup {
    fn drop(&mut self) {
        // A process that was killed takes a moment to leave.
        holds_within(PATIENCE, || fs::remove_dir(&self.path).is_ok());
    }
}
