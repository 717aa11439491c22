//! A machine as one test sees it: a fabric, a directory and perhaps a network, all its own.

use super::network::Namespace;
use super::{Program, checkout, compile, is_root, prepare};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub const PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";

const DOCUMENTATION: &str = "192.0.2";

/// Who runs the programs when root runs the tests.
pub(super) const NOBODY: u32 = 65534;

pub struct Host {
    /// The programs' home and working directory. Its `bin` comes first in their `PATH`.
    directory: TempDir,
    options: String,
    network: Option<Namespace>,
}

impl Host {
    /// A host in the machine's own network, where tests may use only loopback addresses.
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("softhca-test-").tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        if is_root() {
            chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let host = Self { directory, options: String::new(), network: None };
        host.install(env!("CARGO_BIN_EXE_softhca"));
        host
    }

    /// A host with a network of its own, where `eth0` has 192.0.2.1 and 2001:db8::1.
    pub fn isolated() -> Self {
        let host = Self::inside(Namespace::new(None));
        host.administer("ip link add eth0 type veth peer name stub0; ip link set stub0 up");
        host.configure_interface(DOCUMENTATION, 1, 1500);
        host
    }

    /// Two hosts whose `eth0` are joined: 192.0.2.1 and 2001:db8::1, and the same ending in 2.
    pub fn linked(mtu: u32) -> (Self, Self) {
        Self::linked_in(DOCUMENTATION, mtu)
    }

    /// The same with other first three bytes for the IPv4 addresses.
    pub fn linked_in(subnet: &str, mtu: u32) -> (Self, Self) {
        let near = Namespace::new(None);
        let far = Namespace::new(Some(&near));
        near.administer(&format!("ip link add eth0 type veth peer name eth0 netns {}", far.pid()));
        let hosts = (Self::inside(near), Self::inside(far));
        hosts.0.configure_interface(subnet, 1, mtu);
        hosts.1.configure_interface(subnet, 2, mtu);
        [&hosts.0, &hosts.1].into_iter().for_each(Self::wait_for_link);
        hosts
    }

    /// Two hosts at 10.1.0.1 and 10.2.0.1, or 2001:db8:1::1 and 2001:db8:2::1, and their router.
    pub fn routed() -> ([Self; 2], Self) {
        let router = Self::inside(Namespace::new(None));
        router.administer("sysctl -q net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1");
        let hosts = [1, 2].map(|net| {
            let network = Namespace::new(Some(router.own_network()));
            router.administer(&format!(
                "ip link add to{net} type veth peer name eth0 netns {}
                 sysctl -q net.ipv6.conf.to{net}.accept_dad=0
                 ip address add 10.{net}.0.254/24 dev to{net}
                 ip address add 2001:db8:{net}::ff/64 dev to{net} nodad
                 ip link set to{net} up",
                network.pid()
            ));
            network.administer(&format!(
                "ip link set eth0 addrgenmode none up
                 ip address add 10.{net}.0.1/24 dev eth0
                 ip address add 2001:db8:{net}::1/64 dev eth0 nodad
                 ip route add default via 10.{net}.0.254
                 ip route add default via 2001:db8:{net}::ff"
            ));
            Self::inside(network)
        });
        hosts.iter().for_each(Self::wait_for_link);
        (hosts, router)
    }

    fn wait_for_link(&self) {
        let is_up = || self.administer("ip link show eth0").contains("state UP");
        super::wait_until("the link is up", is_up);
    }

    fn inside(network: Namespace) -> Self {
        let mut host = Self::new();
        host.network = Some(network);
        host
    }

    fn configure_interface(&self, subnet: &str, number: u8, mtu: u32) {
        self.administer(&format!(
            "ip link set eth0 mtu {mtu} addrgenmode none
             ip address add {subnet}.{number}/24 dev eth0
             ip address add 2001:db8::{number}/64 dev eth0 nodad
             ip link set eth0 up"
        ));
    }

    /// Gives every later [`run`](Self::run) these options, such as `--netdev eth0`.
    pub fn with_options(mut self, options: &str) -> Self {
        self.options = options.into();
        self
    }

    /// `softhca run -- LINE`, where `line` is in the shell's syntax.
    pub fn run(&self, line: &str) -> Program {
        self.run_with("", line)
    }

    /// `softhca run OPTIONS -- LINE`.
    pub fn run_with(&self, options: &str, line: &str) -> Program {
        self.command(&format!("softhca run {} {options} -- {line}", self.options))
    }

    /// One command without `softhca run`, such as `softhca status`.
    pub fn command(&self, line: &str) -> Program {
        self.command_as(NOBODY, line)
    }

    /// The same as another user, which takes root.
    pub fn command_as(&self, user: u32, line: &str) -> Program {
        let mut words = self.network.as_ref().map_or_else(Vec::new, Namespace::as_administrator);
        let unprivileged = if is_root() {
            format!("setpriv --reuid={user} --regid={user} --clear-groups")
        } else if self.network.is_some() {
            format!("unshare --map-user={}", rustix::process::getuid().as_raw())
        } else {
            String::new()
        };
        words.extend(unprivileged.split_whitespace().map(String::from));
        self.program(words, line)
    }

    /// One command with every right over the host's own network, such as a packet capture.
    pub fn privileged(&self, line: &str) -> Program {
        self.program(self.own_network().as_administrator(), line)
    }

    /// One command in a Linux guest, whose link is `rxetap0` in the host's own network.
    pub fn guest(&self, line: &str) -> Program {
        let script = checkout("scripts/rxe-guest");
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rxe-guest");
        // The kernel cannot be fetched from inside that network.
        prepare(Command::new(&script).arg("--fetch").env("RXE_GUEST_CACHE", &cache));
        let line = format!("{} --here -- {line}", script.display());
        self.privileged(&line).env("RXE_GUEST_CACHE", cache).timeout(600)
    }

    /// Runs a script that changes the host's own network, and returns what it printed.
    #[track_caller]
    pub fn administer(&self, script: &str) -> String {
        self.own_network().administer(script)
    }

    fn own_network(&self) -> &Namespace {
        self.network.as_ref().expect("a host from `isolated` or `linked`")
    }

    fn program(&self, wrappers: Vec<String>, line: &str) -> Program {
        let home = self.directory.path();
        let mut command = Command::new("prlimit");
        command
            .args(["--memlock=65536", "--core=0"])
            .args(wrappers)
            .args(["sh", "-c", &format!("exec {line}")])
            .current_dir(home)
            .env_clear()
            .env("PATH", format!("{}/bin:{PATH}", home.display()))
            .env("HOME", home)
            .env("TMPDIR", home)
            .env("SOFTHCA_FABRIC", home.file_name().unwrap());
        Program::new(command, line)
    }

    /// A path in the programs' working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Puts a program on the host's `PATH`, since its user may be unable to read the checkout.
    pub fn install(&self, program: impl AsRef<Path>) -> &Self {
        // Were this process to write the file, a fork by another test could make it "text busy".
        prepare(Command::new("install").arg("-Dt").arg(self.path("bin")).arg(program.as_ref()));
        self
    }

    /// Builds and installs `name`. `command` runs in `tests/c`: `cc hello.c -libverbs`, say.
    pub fn compile(&self, name: &str, command: &str) -> &Self {
        self.install(compile::once(name, command))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.command("softhca down").start().finish();
    }
}
