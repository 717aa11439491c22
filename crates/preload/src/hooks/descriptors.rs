//! Wrappers for the calls that take a descriptor.

use super::device::File;
use super::table::{self, Kind};
use super::{fail, last_errno, line, next, shielded, ucma, umad};
use libc::{c_int, c_ulong, c_void};
use protocol::files::DeviceFile;
use rustix::io::{Errno, Result};
use std::slice;

/// Repeats `attempt` for as long as it would block and the file allows waiting.
///
/// Peeking at the socket waits as the kernel's driver would: it honours `O_NONBLOCK` and
/// `SA_RESTART`, and is a cancellation point.
fn blocking(file: File, attempt: impl Fn() -> Result<usize> + Copy) -> isize {
    let errno = loop {
        match shielded(attempt) {
            Ok(count) => return count as isize,
            Err(Errno::AGAIN) if file.is_open() => {}
            Err(errno) => break errno,
        }
        let mut token = 0u8;
        // SAFETY: the buffer has that one byte.
        match unsafe { next::recv()(file.descriptor, (&raw mut token).cast(), 1, libc::MSG_PEEK) } {
            1 if file.is_open() => {}
            0 | 1 => break Errno::NODEV,
            _ => break line::gone_is_no_device(last_errno()),
        }
    };
    fail(if errno == Errno::INTR || file.is_open() { errno } else { Errno::BADF })
}

/// Like [`blocking`], for a call that waits for an event.
///
/// In the kernel such a call keeps its file, so it goes on waiting if another thread closes the
/// descriptor. Programs leave their event thread behind like that as they exit.
fn awaiting(file: File, attempt: impl Fn() -> Result<usize> + Copy) -> isize {
    let may_block = file.may_block() == Ok(true);
    match blocking(file, attempt) {
        // SAFETY: it has no preconditions.
        -1 if may_block && last_errno() == Errno::BADF => unsafe { libc::pause() as isize },
        result => result,
    }
}

/// # Safety
/// Unless it is null, `start` must be valid for `length` bytes.
unsafe fn buffer<'a>(start: *mut c_void, length: usize) -> Result<&'a mut [u8]> {
    match (length, start.is_null()) {
        (0, _) => Ok(&mut []),
        (_, true) => Err(Errno::FAULT),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts_mut(start.cast(), length) }),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn write(
    descriptor: c_int,
    start: *const c_void,
    length: usize,
) -> isize {
    // SAFETY: the arguments are the program's, under libc's contract.
    unsafe {
        match File::at(descriptor) {
            None => next::write()(descriptor, start, length),
            Some(_) if start.is_null() => fail(Errno::FAULT),
            Some(file) if file.device == DeviceFile::RdmaCm => {
                let written = slice::from_raw_parts(start.cast(), length);
                if !ucma::asks_for_event(written) {
                    blocking(file, || ucma::write(file, written))
                } else if shielded(|| ucma::puts_event_off(file)) == Ok(true) {
                    fail(Errno::AGAIN)
                } else {
                    awaiting(file, || ucma::write(file, written))
                }
            }
            Some(file @ File { device: DeviceFile::Umad(index), .. }) => blocking(file, || {
                umad::write(file, index + 1, slice::from_raw_parts(start.cast(), length))
            }),
            Some(file) => {
                blocking(file, || file.write(slice::from_raw_parts(start.cast(), length)))
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn read(
    descriptor: c_int,
    start: *mut c_void,
    length: usize,
) -> isize {
    // SAFETY: the arguments are the program's, under libc's contract.
    unsafe {
        match table::look_up(descriptor) {
            Some((Kind::Device(device), id)) => {
                let file = File { descriptor, id, device };
                return awaiting(file, || match device {
                    DeviceFile::Umad(_) => umad::read(file, buffer(start, length)?),
                    _ => file.read(buffer(start, length)?),
                });
            }
            Some((Kind::Counter, _)) => line::refresh_counters(),
            _ => {}
        }
        next::read()(descriptor, start, length)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn __read_chk(
    descriptor: c_int,
    start: *mut c_void,
    length: usize,
    room: usize,
) -> isize {
    // SAFETY: the arguments are the program's, under libc's contract.
    unsafe {
        if length <= room && table::look_up(descriptor).is_some() {
            read(descriptor, start, length)
        } else {
            next::__read_chk()(descriptor, start, length, room)
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ioctl(
    descriptor: c_int,
    request: c_ulong,
    argument: *mut c_void,
) -> c_int {
    let is_for_any_file = [libc::FIONBIO, libc::FIOCLEX, libc::FIONCLEX].contains(&request);
    let length = (request >> 16 & 0x3fff) as usize;
    // SAFETY: the arguments are the program's, and a request's number holds its argument's size.
    unsafe {
        match File::at(descriptor).filter(|_| !is_for_any_file) {
            Some(file) => {
                umad::forget_agents(file);
                blocking(file, || file.ioctl(request as u32, buffer(argument, length)?)) as c_int
            }
            None => next::ioctl()(descriptor, request, argument),
        }
    }
}

macro_rules! duplicating {
    ($($name:ident($($argument:ident: $type:ty),*) if $copies:expr $(, onto $target:expr)?;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(original: c_int, $($argument: $type),*) -> c_int {
            $(if os::kept::is_kept($target) {
                return fail(Errno::BUSY);
            })?
            // SAFETY: the arguments are the program's, under libc's contract.
            let result = unsafe { next::$name()(original, $($argument),*) };
            if result >= 0 && $copies { table::duplicated(original, result) } else { result }
        }
    )*};
}

duplicating! {
    dup() if true;
    dup2(copy: c_int) if true, onto copy;
    dup3(copy: c_int, flags: c_int) if true, onto copy;
    fcntl(command: c_int, argument: usize) if matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC);
    fcntl64(command: c_int, argument: usize) if matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC);
}
