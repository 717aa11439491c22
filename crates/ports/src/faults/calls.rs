//! Fails the Nth call of a verb.

use device::{Error, Result};
use os::lock::lock;
use rustix::io::Errno;
use rustix::process::{Pid, getpid};
use std::sync::Mutex;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

/// The process that has calls doomed, or 0. A forked child gets its own orders.
static OWNER: AtomicI32 = AtomicI32::new(0);
/// Each verb, how many calls are left until the one that fails, and its errno.
static DOOMED: Mutex<Vec<(String, u64, i32)>> = Mutex::new(Vec::new());

/// Counts a call of the verb with this name in C.
#[inline(always)]
pub fn check_call(verb: &str) -> Result {
    if OWNER.load(Relaxed) == 0 { Ok(()) } else { count(verb) }
}

#[cold]
fn count(verb: &str) -> Result {
    if Pid::from_raw(OWNER.load(Relaxed)) != Some(getpid()) {
        return Ok(());
    }
    let is_due = |(name, left, _): &mut (String, u64, i32)| {
        *left -= u64::from(name == verb);
        *left == 0
    };
    let errno = change(|doomed| doomed.extract_if(.., is_due).last());
    errno.map_or(Ok(()), |(.., errno)| {
        Err(Error::new(Errno::from_raw_os_error(errno), "a fault was injected"))
    })
}

pub fn doom(verb: String, nth: u64, errno: i32) {
    change(|doomed| doomed.push((verb, nth, errno)));
}

pub fn clear() {
    change(Vec::clear);
}

fn change<T>(change: impl FnOnce(&mut Vec<(String, u64, i32)>) -> T) -> T {
    let mut doomed = lock(&DOOMED);
    let pid = getpid().as_raw_pid();
    if OWNER.load(Relaxed) != pid {
        doomed.clear();
    }
    let result = change(&mut doomed);
    OWNER.store(if doomed.is_empty() { 0 } else { pid }, Relaxed);
    result
}
