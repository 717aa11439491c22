//! Finding, starting and ending a fabric.

use crate::options::{FabricArguments, FabricName};
use anyhow::{Context, Result, anyhow, bail, ensure};
use os::control::{Connection, Listener};
use protocol::{FabricOptions, NodeId, Reply, Request};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::Errno;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// How long to keep trying while other commands start and end the same fabric.
const PATIENCE: Duration = Duration::from_secs(10);

/// A place on a fabric, which lives at least as long as the connection.
pub struct Attachment {
    pub connection: Connection,
    pub node: NodeId,
    pub root: PathBuf,
}

/// Connects to a fabric if it is running.
pub fn find(name: &FabricName) -> Result<Option<Connection>> {
    match Connection::to(&name.socket()) {
        Ok(connection) => Ok(Some(connection)),
        Err(Errno::CONNREFUSED) => Ok(None),
        Err(Errno::ACCESS) => {
            bail!("another user holds the name of fabric {name}; choose another with --fabric")
        }
        Err(errno) => Err(errno).with_context(|| format!("cannot reach fabric {name}")),
    }
}

/// Joins a fabric, starting it if need be.
pub fn attach(
    fabric: &FabricArguments,
    node: Option<&str>,
    pidfds: &[BorrowedFd],
) -> Result<Attachment> {
    let options = fabric.options()?;
    let request = Request::Attach { options: options.clone(), node: node.map(String::from) };
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let found = find(&fabric.name)?;
        let Some(connection) =
            found.map_or_else(|| start(&fabric.name, &options), |c| Ok(Some(c)))?
        else {
            std::thread::sleep(Duration::from_millis(1));
            continue;
        };
        match connection.call(&request, pidfds) {
            Ok((Reply::Attached { node, root }, _)) => {
                return Ok(Attachment { connection, node, root });
            }
            Ok((reply, _)) => return Err(refusal(reply)),
            // Its last user left just now.
            Err(Errno::CONNRESET) => {}
            Err(errno) => return Err(errno).context("cannot talk to the fabric's daemon"),
        }
    }
    bail!("fabric {} neither answers nor gives up its name", fabric.name)
}

/// The error to report for a reply that was not the one hoped for.
pub fn refusal(reply: Reply) -> anyhow::Error {
    match reply {
        Reply::Refused { cause, .. } => anyhow!(cause),
        reply => anyhow!("the fabric's daemon answered {reply:?}"),
    }
}

/// Starts a daemon and connects to it, unless another command has just taken the name.
fn start(name: &FabricName, options: &FabricOptions) -> Result<Option<Connection>> {
    let listener = match Listener::bind(&name.socket()) {
        Err(Errno::ADDRINUSE) => return Ok(None),
        result => result.context("cannot make the fabric's socket")?,
    };
    // A daemon that finds nobody waiting leaves at once.
    let connection = find(name)?;
    let mut daemon = Command::new(std::env::current_exe()?)
        .arg0("softhca")
        .args(["daemon", "--", &name.to_string(), &serde_json::to_string(options)?])
        .env_remove("LD_PRELOAD")
        .stdin(listener.as_fd().try_clone_to_owned()?)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the fabric's daemon")?;
    let mut complaint = String::new();
    if let Some(mut stderr) = daemon.stderr.take() {
        stderr.read_to_string(&mut complaint)?;
    }
    // This fails only if our caller ignores SIGCHLD, and then there is nothing to reap.
    let _ = daemon.wait();
    ensure!(complaint.is_empty(), "{}", complaint.trim_end());
    Ok(connection)
}

pub fn up(fabric: &FabricArguments) -> Result<()> {
    match attach(fabric, None, &[])?.connection.call(&Request::Up, &[])? {
        (Reply::Done, _) => Ok(()),
        (reply, _) => Err(refusal(reply)),
    }
}

pub fn down(name: &FabricName) -> Result<()> {
    match find(name)?.map(|connection| connection.call(&Request::Down, &[])) {
        None | Some(Err(Errno::CONNRESET)) => Ok(()),
        Some(result) => Err(refusal(result?.0)),
    }
}
