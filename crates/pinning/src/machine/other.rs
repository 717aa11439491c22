//! A processor for which there are no hooks.
#![allow(unsafe_code)]

use crate::obstacle::Obstacle;
use libc::c_long;
use std::ffi::CStr;

pub type Handler = unsafe extern "C" fn(*mut [u64; 7]) -> bool;
pub const FUNCTIONS: [&CStr; 1] = [c"munmap"];
pub const IN_LIBC: usize = 1;

/// # Safety
/// That of the call.
pub unsafe fn system_call(number: c_long, [a, b, c, d, e, f]: [u64; 6]) -> c_long {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => -c_long::from(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
        result => result,
    }
}

pub unsafe fn divert(_: usize, _: u64, _: Handler) -> Result<(), Obstacle> {
    Err(Obstacle::Processor)
}

pub fn makes_system_calls(_: &[u8]) -> bool {
    true
}

pub fn is_under_valgrind() -> bool {
    false
}
