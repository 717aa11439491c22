//! `softhca status` and `softhca top`: asking a fabric and its processes how they are.

mod sections;
mod table;
mod top;

pub use table::printable;
pub use top::{TopOptions, top};

use crate::lifecycle::{find, refusal};
use crate::options::FabricName;
use anyhow::{Context, Result};
use clap::Args;
use os::control::Connection;
use protocol::status::{FabricStatus, ProcessStatus};
use protocol::{Reply, Request};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::AsFd;
use rustix::io::Errno;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

/// How long the processes together have to describe their objects.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many are asked at a time, each through a descriptor.
const BATCH: usize = 128;

#[derive(Args)]
pub struct Options {
    /// Print one JSON object, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fabric: FabricName,
}

pub fn show(options: &Options) -> Result<()> {
    let name = &options.fabric;
    let status = fetch(name, true, PATIENCE, |_| true)?.with_context(|| {
        format!("fabric {name} is not running; `softhca run` and `softhca up` start it")
    })?;
    let text = if options.json {
        serde_json::to_string_pretty(&status)? + "\n"
    } else {
        sections::report(&name.to_string(), &status)
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

/// `None` if the fabric is not running. Looking at it does not keep it alive.
///
/// Only the processes that are `worth_asking` get their objects.
fn fetch(
    name: &FabricName,
    idle_nodes: bool,
    patience: Duration,
    worth_asking: impl Fn(&ProcessStatus) -> bool,
) -> Result<Option<FabricStatus>> {
    let Some(daemon) = find(name)? else { return Ok(None) };
    let mut status = match daemon.call(&Request::Status { idle_nodes }, &[]) {
        Ok((Reply::Status(status), _)) => *status,
        Ok((reply, _)) => return Err(refusal(reply)),
        Err(Errno::CONNRESET) => return Ok(None),
        Err(errno) => return Err(errno).context("cannot talk to the fabric's daemon"),
    };
    let mut asked: Vec<_> = status.processes.iter_mut().filter(|each| worth_asking(each)).collect();
    for batch in asked.chunks_mut(BATCH) {
        inspect(&daemon, batch, Instant::now() + patience)?;
    }
    Ok(Some(status))
}

fn inspect(
    daemon: &Connection,
    processes: &mut [&mut ProcessStatus],
    deadline: Instant,
) -> Result<()> {
    let mut sockets = Vec::new();
    for process in processes.iter() {
        let (ours, theirs) = Connection::pair()?;
        // If the process or the fabric has just gone, nobody holds the other end for long.
        let _ = daemon.call(&Request::Inspect { member: process.member }, &[theirs.as_fd()]);
        sockets.push(ours);
    }
    for (process, socket) in processes.iter_mut().zip(sockets) {
        let wait = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        let mut readable = [PollFd::new(&socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut readable, Some(&wait)))?;
        process.objects = socket.try_receive().ok().map(|(objects, _)| objects);
    }
    Ok(())
}
