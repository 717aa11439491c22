//! Network namespaces that last as long as their test.

use super::{is_root, prepare};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Held open by a process that ends when the test does, however it ends.
pub struct Namespace {
    holder: Child,
}

impl Namespace {
    /// A namespace whose loopback interface is up. Only one made `beside` another can be linked
    /// to it: a user who is not root needs one user namespace to own them both.
    pub fn new(beside: Option<&Self>) -> Self {
        let mut words = beside.map_or_else(Vec::new, Self::as_administrator);
        words.extend(["unshare".into(), "--net".into()]);
        if beside.is_none() && !is_root() {
            words.push("--map-root-user".into());
        }
        let mut holder = Command::new(&words[0])
            .args(&words[1..])
            .args(["sh", "-c", "echo ready && exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("util-linux is installed");
        let greeting = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let namespace = Self { holder };
        assert!(greeting.is_some(), "this user may not make network namespaces");
        namespace.administer("ip link set lo up");
        namespace
    }

    pub fn pid(&self) -> u32 {
        self.holder.id()
    }

    /// The words that run a command inside, with every right over the namespace.
    pub fn as_administrator(&self) -> Vec<String> {
        let user = if is_root() { "" } else { "--user --preserve-credentials" };
        let line = format!("nsenter --target {} --net {user}", self.pid());
        line.split_whitespace().map(String::from).collect()
    }

    #[track_caller]
    pub fn administer(&self, script: &str) -> String {
        let words = self.as_administrator();
        prepare(
            Command::new(&words[0])
                .args(&words[1..])
                .args(["sh", "-ec", script])
                .env("PATH", super::host::PATH),
        )
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
