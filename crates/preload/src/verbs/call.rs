//! How a verb ends: no panic crosses into C, and a failure is told in one of libibverbs' three ways.

use super::interruption;
use super::process::Process;
use device::{Error, Result};
use libc::c_int;
use rustix::io::Errno;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Gives what `work` does, or else sets `errno` and gives that.
#[inline(always)]
pub fn attempt<T>(verb: &str, work: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    let work = || {
        // Only an open device knows of faults, so that verb asks for itself.
        if verb != "ibv_open_device" {
            runtime::check_call(verb)?;
        }
        work()
    };
    let shielded = || catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(fail_device()));
    let outcome = interruption::run_alone(shielded).unwrap_or_else(|| Err(would_deadlock()));
    outcome.map_err(|error| refuse(verb, error))
}

/// For a verb that a signal handler may call. If it is postponed, it counts as having succeeded.
pub fn clear_up(verb: &'static str, work: impl FnOnce() -> Result + 'static) -> c_int {
    if !interruption::is_interrupting() {
        return or_errno(verb, work);
    }
    interruption::postpone(move || _ = or_errno(verb, work));
    0
}

#[cold]
fn fail_device() -> Error {
    if let Some(adapter) = Process::current().open_adapter() {
        adapter.note_panic();
    }
    Error::new(Errno::IO, "this is a bug in softhca")
}

#[cold]
fn would_deadlock() -> Error {
    Error::new(Errno::DEADLK, "a signal handler that has interrupted a verb can only clear up")
}

#[cold]
fn refuse(verb: &str, error: Error) -> c_int {
    let errno = error.errno();
    if !super::routine::is_routine(&error) {
        runtime::report(verb, &error);
    }
    drop(error);
    set_errno(errno)
}

#[inline(always)]
pub fn or_errno(verb: &str, work: impl FnOnce() -> Result) -> c_int {
    attempt(verb, work).err().unwrap_or(0)
}

#[inline(always)]
pub fn or_minus_one(verb: &str, work: impl FnOnce() -> Result<c_int>) -> c_int {
    attempt(verb, work).unwrap_or(-1)
}

pub fn or_null<T>(verb: &str, work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    attempt(verb, work).unwrap_or_default()
}

pub fn set_errno(errno: Errno) -> c_int {
    crate::hooks::fail::<c_int>(errno);
    errno.raw_os_error()
}

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(Errno::INVAL, cause)
}

/// Refuses a mask or set of flags that has more than the `known` bits.
pub fn known_bits(name: &str, bits: impl Into<u64>, known: impl Into<u64>, errno: Errno) -> Result {
    match bits.into() & !known.into() {
        0 => Ok(()),
        other => {
            Err(Error::new(errno, format!("the device does not support {other:#x} in {name}")))
        }
    }
}

/// A C array. An empty one may be null.
///
/// # Safety
/// `start` must point at `count` elements that last for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Fills a struct that was `size` bytes long when the caller was compiled.
///
/// # Safety
/// `to` must be valid for `size` bytes.
pub unsafe fn fill_sized<T: Copy>(to: *mut T, size: usize, value: T) {
    // SAFETY: neither write passes `size`, and the read stays within `value`.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
}
