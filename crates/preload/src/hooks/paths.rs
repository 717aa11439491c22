//! Wrappers for the calls that take a path. glibc's own functions do not call each other through
//! their public names, so each needs one.

use super::device::File;
use super::redirect::{Place, conceal_root, redirected};
use super::table::{self, Kind};
use super::{fail, next, shielded};
use libc::{AT_FDCWD, c_char, c_int, c_void, glob_t, mode_t};
use protocol::files::DeviceFile;
use rustix::io::Errno;
use std::ffi::CStr;
use std::ptr::null_mut;

type Path = *const c_char;
type Opaque = *mut c_void;

/// How long an open of a file that somebody else holds sleeps between tries, in microseconds.
const OPEN_PAUSE: u32 = 20_000;

/// Wraps functions that take `$path`, relative to `$directory`. `$body` sees the real path under
/// that name, and `$call`, which calls libc with it.
macro_rules! wrap {
    (
        |$path:ident, $place:pat_param, $call:ident| $body:expr =>
        $($name:ident($($argument:ident: $type:ty),*) -> $result:ty, in $directory:expr;)*
    ) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the arguments are the program's, under libc's contract.
            unsafe {
                redirected($directory, $path, |$path, $place| {
                    let $call = || next::$name()($($argument),*);
                    $body
                })
            }
        }
    )*};
}
pub(super) use wrap;

wrap! { |path, _, call| call() =>
    opendir(path: Path) -> Opaque, in AT_FDCWD;
    scandir(path: Path, list: Opaque, filter: Opaque, order: Opaque) -> c_int, in AT_FDCWD;
    scandir64(path: Path, list: Opaque, filter: Opaque, order: Opaque) -> c_int, in AT_FDCWD;
    chdir(path: Path) -> c_int, in AT_FDCWD;
    access(path: Path, mode: c_int) -> c_int, in AT_FDCWD;
    eaccess(path: Path, mode: c_int) -> c_int, in AT_FDCWD;
    euidaccess(path: Path, mode: c_int) -> c_int, in AT_FDCWD;
    faccessat(at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int, in at;
    readlink(path: Path, buffer: Opaque, length: usize) -> isize, in AT_FDCWD;
    readlinkat(at: c_int, path: Path, buffer: Opaque, length: usize) -> isize, in at;
    __readlink_chk(path: Path, buffer: Opaque, length: usize, room: usize) -> isize, in AT_FDCWD;
    __readlinkat_chk(at: c_int, path: Path, buffer: Opaque, length: usize, room: usize) -> isize, in at;
    getxattr(path: Path, name: Path, buffer: Opaque, length: usize) -> isize, in AT_FDCWD;
    lgetxattr(path: Path, name: Path, buffer: Opaque, length: usize) -> isize, in AT_FDCWD;
    listxattr(path: Path, buffer: Opaque, length: usize) -> isize, in AT_FDCWD;
    llistxattr(path: Path, buffer: Opaque, length: usize) -> isize, in AT_FDCWD;
}

wrap! { |path, place, call| open_place(path, place, flags, call) =>
    open(path: Path, flags: c_int, mode: mode_t) -> c_int, in AT_FDCWD;
    open64(path: Path, flags: c_int, mode: mode_t) -> c_int, in AT_FDCWD;
    openat(at: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int, in at;
    openat64(at: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int, in at;
    __open_2(path: Path, flags: c_int) -> c_int, in AT_FDCWD;
    __open64_2(path: Path, flags: c_int) -> c_int, in AT_FDCWD;
    __openat_2(at: c_int, path: Path, flags: c_int) -> c_int, in at;
    __openat64_2(at: c_int, path: Path, flags: c_int) -> c_int, in at;
}

wrap! { |path, place, call| open_stream(place, mode, call) =>
    fopen(path: Path, mode: Path) -> Opaque, in AT_FDCWD;
    fopen64(path: Path, mode: Path) -> Opaque, in AT_FDCWD;
}

wrap! { |path, place, call| conceal_matches(place, call(), found) =>
    glob(path: Path, flags: c_int, on_error: Opaque, found: *mut glob_t) -> c_int, in AT_FDCWD;
    glob64(path: Path, flags: c_int, on_error: Opaque, found: *mut glob_t) -> c_int, in AT_FDCWD;
}

wrap! { |path, place, call| conceal(place, call()) =>
    __realpath_chk(path: Path, resolved: *mut c_char, room: usize) -> *mut c_char, in AT_FDCWD;
    canonicalize_file_name(path: Path) -> *mut c_char, in AT_FDCWD;
}

// Before glibc 2.36, `dlsym` finds an old `realpath` that cannot allocate its result.
wrap! { |path, place, call| if resolved.is_null() { conceal(place, next::canonicalize_file_name()(path)) } else { conceal(place, call()) } =>
    realpath(path: Path, resolved: *mut c_char) -> *mut c_char, in AT_FDCWD;
}

/// # Safety
/// `path` must be a C string if `place` is ours.
unsafe fn open_place(path: Path, place: Place, flags: c_int, call: impl Fn() -> c_int) -> c_int {
    let changes = flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != libc::O_RDONLY;
    match place {
        Place::Elsewhere => call(),
        Place::Device(device) if flags & (libc::O_PATH | libc::O_DIRECTORY) == 0 => {
            // SAFETY: the caller's promise.
            let path = unsafe { CStr::from_ptr(path) };
            rustix::fs::stat(path).map_or_else(fail, |_| open_device(device, flags))
        }
        _ if changes => fail(Errno::ACCESS),
        _ => {
            let descriptor = call();
            if place == Place::Counter && descriptor >= 0 {
                let _ = table::mark(descriptor, Kind::Counter);
            }
            descriptor
        }
    }
}

fn open_device(device: DeviceFile, flags: c_int) -> c_int {
    loop {
        match shielded(|| File::open(device, flags)) {
            Ok(descriptor) => return descriptor,
            Err(Errno::AGAIN) if flags & libc::O_NONBLOCK == 0 => {}
            Err(errno) => return fail(errno),
        }
        // SAFETY: it only sleeps, until a signal or cancellation.
        if unsafe { next::usleep()(OPEN_PAUSE) } != 0 {
            return -1;
        }
    }
}

/// # Safety
/// `mode` must be a C string.
unsafe fn open_stream(place: Place, mode: Path, call: impl Fn() -> Opaque) -> Opaque {
    // SAFETY: the caller's promise.
    let changes = || unsafe { CStr::from_ptr(mode) }.to_bytes().iter().any(|b| b"wa+".contains(b));
    if place != Place::Elsewhere && changes() {
        fail::<c_int>(Errno::ACCESS);
        return null_mut();
    }
    call()
}

/// # Safety
/// `path` must be what `realpath` returned.
unsafe fn conceal(place: Place, path: *mut c_char) -> *mut c_char {
    // SAFETY: the caller's promise.
    if place == Place::Elsewhere { path } else { unsafe { conceal_root(path) } }
}

/// # Safety
/// `result` and `found` must be what `glob` gave.
unsafe fn conceal_matches(place: Place, result: c_int, found: *mut glob_t) -> c_int {
    if result == 0 && place != Place::Elsewhere {
        // SAFETY: after success, the list has that many paths behind its reserved slots.
        unsafe {
            for index in 0..(*found).gl_pathc {
                conceal_root(*(*found).gl_pathv.add((*found).gl_offs + index));
            }
        }
    }
    result
}
