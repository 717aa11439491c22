//! A program under test: bounded in time, killed with its test, and quoted when that fails.

use super::{PATIENCE, holds_within};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

#[must_use]
pub struct Program {
    command: Command,
    line: String,
    timeout: Duration,
}

impl Program {
    pub(super) fn new(command: Command, line: &str) -> Self {
        Self { command, line: line.into(), timeout: PATIENCE }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn timeout(mut self, seconds: u64) -> Self {
        self.timeout = Duration::from_secs(seconds);
        self
    }

    pub fn start(mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = (self.command.process_group(0).stdin(Stdio::null()))
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .expect("util-linux is installed");
        Running { child, line: self.line, timeout: self.timeout, stdout, stderr, quoted: true }
    }

    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.start().succeeds()
    }

    #[track_caller]
    pub fn fails(self) -> Output {
        let output = self.start().wait();
        assert!(!output.status.success(), "it should have failed");
        output
    }
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Dropping it kills the program's process group.
pub struct Running {
    child: Child,
    line: String,
    timeout: Duration,
    stdout: File,
    stderr: File,
    quoted: bool,
}

impl Running {
    /// Leaves a program that a test runs again and again out of the test's own output.
    pub fn quietly(mut self) -> Self {
        self.quoted = false;
        self
    }

    /// The program's own id: everything that starts it ends in `exec`.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Leaves the process unreaped, so that its id stays ours to signal.
    pub fn has_ended(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), peek).map_or(true, |status| status.is_some())
    }

    /// Waits for something that the program must bring about before it ends.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let mut met = false;
        holds_within(self.timeout, || {
            let ended = self.has_ended();
            met = condition();
            met || ended
        });
        assert!(met, "`{}` never got so far that {what}", self.line);
    }

    /// C programs need `stdbuf -oL` in front for this, unless they flush.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        let printed = || self.stdout().contains(text) || self.stderr().contains(text);
        self.wait_until(&format!("it printed {text:?}"), printed);
    }

    #[track_caller]
    pub fn wait_for_listener(&self, tcp_port: u16) {
        const LISTEN: &str = "0A";
        let suffix = format!(":{tcp_port:04X}");
        let listens = |table| {
            let sockets = fs::read_to_string(format!("/proc/{}/net/{table}", self.child.id()));
            sockets.unwrap_or_default().lines().any(|socket| {
                let fields: Vec<_> = socket.split_whitespace().collect();
                fields[1].ends_with(&suffix) && fields[3] == LISTEN
            })
        };
        self.wait_until(&format!("it listened on {tcp_port}"), || {
            listens("tcp") || listens("tcp6")
        });
    }

    /// Whether the program ended in time.
    pub(super) fn finish(&self) -> bool {
        holds_within(self.timeout, || self.has_ended())
    }

    #[track_caller]
    pub fn wait(mut self) -> Output {
        assert!(self.finish(), "`{}` still runs after {:?}", self.line, self.timeout);
        Output { status: self.child.wait().unwrap(), stdout: self.stdout(), stderr: self.stderr() }
    }

    #[track_caller]
    pub fn succeeds(self) -> Output {
        let line = self.line.clone();
        let output = self.wait();
        assert!(output.status.success(), "`{line}`: {}", output.status);
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
            let _ = self.child.wait();
        }
        // The test runner shows this only if the test fails.
        let cut = if thread::panicking() { " (cut short)" } else { "" };
        if self.quoted {
            println!("$ {}{cut}\n{}{}", self.line, self.stdout(), self.stderr());
        }
    }
}

/// Opens the file afresh, to leave the program's offset alone.
fn contents(file: &File) -> String {
    let bytes = fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Starts `server`, and `client` once `tcp_port` is listening. Both must succeed.
#[track_caller]
pub fn pair(server: Program, tcp_port: u16, client: Program) -> (Output, Output) {
    let server = server.start();
    server.wait_for_listener(tcp_port);
    let client = client.succeeds();
    (server.succeeds(), client)
}
