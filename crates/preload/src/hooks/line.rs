//! Requests to the daemon from any thread, without a lock that `fork` could copy while held.

use super::table::identify;
use os::control::Connection;
use protocol::files::FileId;
use protocol::{Reply, Request};
use rustix::fd::{AsFd, AsRawFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, getpid};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A connection that no thread is using. A thread that finds none makes its own.
static SPARE: AtomicPtr<Line> = AtomicPtr::new(null_mut());

struct Line {
    connection: Connection,
    identity: FileId,
    process: Pid,
}

impl Line {
    fn take() -> Result<Box<Self>> {
        match exchange(None) {
            Some(line) if line.process == getpid() => Ok(line),
            _ => {
                let connection = Connection::to_fabric()?;
                let identity = identify(connection.as_fd().as_raw_fd())?;
                Ok(Box::new(Self { connection, identity, process: getpid() }))
            }
        }
    }
}

/// Swaps the spare line. One whose descriptor the program has closed is no longer ours to close.
fn exchange(line: Option<Box<Line>>) -> Option<Box<Line>> {
    let old = match line {
        Some(line) => SPARE.swap(Box::into_raw(line), AcqRel),
        None => SPARE.swap(null_mut(), Acquire),
    };
    // SAFETY: the pointer came from `Box::into_raw`, and the swap made us its only holder.
    let old = (!old.is_null()).then(|| unsafe { Box::from_raw(old) })?;
    if identify(old.connection.as_fd().as_raw_fd()) == Ok(old.identity) {
        return Some(old);
    }
    std::mem::forget(old.connection);
    None
}

/// One round trip. A refusal becomes its errno, and a dead daemon `NODEV`.
pub fn call(request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
    let line = Line::take()?;
    let answer = line.connection.call(request, &[]).map_err(gone_is_no_device)?;
    // A daemon that is out of descriptors hangs up after saying so.
    if !matches!(answer.0, Reply::Refused { errno: libc::EMFILE, .. }) {
        exchange(Some(line));
    }
    match answer {
        (Reply::Refused { errno, .. }, _) => Err(Errno::from_raw_os_error(errno)),
        answer => Ok(answer),
    }
}

pub fn gone_is_no_device(errno: Errno) -> Errno {
    if errno == Errno::CONNRESET { Errno::NODEV } else { errno }
}

pub fn refresh_counters() {
    let request = || Request::RefreshCounters { node: os::control::node() };
    let _ = super::shielded(|| call(&request()).map(drop));
}
