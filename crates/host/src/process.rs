//! Turning a process into a daemon.
#![allow(unsafe_code)]

use rustix::process::{Resource, Rlimit, chdir, getrlimit, setrlimit, setsid};
use std::io;

/// Leaves the parent, its session and its descriptors behind, all but the standard three.
///
/// Call it first in `main`, before there is a second thread or an open file.
pub fn detach() -> io::Result<()> {
    let inherited: Vec<libc::c_int> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    // SAFETY: nothing in this process owns those descriptors, and it has one thread.
    unsafe {
        for descriptor in inherited.into_iter().filter(|&descriptor| descriptor > 2) {
            libc::close(descriptor);
        }
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            _ => libc::_exit(0),
        }
    }
    setsid()?;
    chdir("/")?;
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}
