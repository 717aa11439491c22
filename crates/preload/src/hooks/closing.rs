//! Wrappers that keep a program from closing the library's descriptors.

use super::{fail, next};
use libc::{c_int, c_long, c_uint, c_void};
use os::kept;
use rustix::io::Errno;

/// The linker exports this as `close`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn softhca_close(descriptor: c_int) -> c_int {
    // SAFETY: the descriptor is the program's.
    if kept::is_kept(descriptor) { fail(Errno::BADF) } else { unsafe { next::close()(descriptor) } }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn close_range(mut first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: the descriptors are the program's.
    let close = |first, last| unsafe { next::close_range()(first, last, flags) };
    for ours in kept::between(first, last) {
        if first < ours && close(first, ours - 1) < 0 {
            return -1;
        } else if ours == last {
            return 0;
        }
        first = ours + 1;
    }
    close(first, last)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn closefrom(first: c_int) {
    let first = first.max(0);
    let rest = kept::between(first as u32, u32::MAX).last().map_or(first, |ours| ours as c_int + 1);
    // SAFETY: the descriptors are the program's.
    unsafe {
        (first..rest)
            .filter(|&other| !kept::is_kept(other))
            .for_each(|other| _ = __wrap_close(other));
        next::closefrom()(rest);
    }
}

// The linker sends the library's own calls to these two, those in Rust's `std` included. libc's
// are cancellation points, and cancellation must not unwind a verb.

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_close(descriptor: c_int) -> c_int {
    kept::release(descriptor);
    // SAFETY: the caller owns the descriptor.
    unsafe { libc::syscall(libc::SYS_close, descriptor) as c_int }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __wrap_getrandom(
    buffer: *mut c_void,
    length: usize,
    flags: c_uint,
) -> c_long {
    // SAFETY: the buffer is the caller's.
    unsafe { libc::syscall(libc::SYS_getrandom, buffer, length, flags) }
}
