//! Wrappers for the `stat` family, which make device files look like character devices.

use super::device::File;
use super::next;
use super::paths::wrap;
use super::redirect::{Place, redirected};
use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_char, c_int, c_uint};

type Path = *const c_char;
type Status = libc::stat;

const DEVICE_MODE: u32 = libc::S_IFCHR | 0o666;

wrap! { |path, place, call| disguise(place, call(), status) =>
    stat(path: Path, status: *mut Status) -> c_int, in AT_FDCWD;
    stat64(path: Path, status: *mut Status) -> c_int, in AT_FDCWD;
    lstat(path: Path, status: *mut Status) -> c_int, in AT_FDCWD;
    lstat64(path: Path, status: *mut Status) -> c_int, in AT_FDCWD;
}

wrap! { |path, place, call| disguise(subject(place, at, path, flags), call(), status) =>
    fstatat(at: c_int, path: Path, status: *mut Status, flags: c_int) -> c_int, in at;
    fstatat64(at: c_int, path: Path, status: *mut Status, flags: c_int) -> c_int, in at;
}

wrap! { |path, place, call| disguise_extended(subject(place, at, path, flags), call(), status) =>
    statx(at: c_int, path: Path, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int, in at;
}

macro_rules! by_descriptor {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(descriptor: c_int, status: *mut Status) -> c_int {
            // SAFETY: the arguments are the program's, under libc's contract.
            unsafe { disguise(place_of(descriptor), next::$name()(descriptor, status), status) }
        }
    )*};
}

by_descriptor!(fstat fstat64);

/// Programs built before glibc 2.33 call these. Later ones hide them from `dlsym`, so they go
/// straight to the kernel, whose structure is libc's on 64-bit systems.
macro_rules! versioned {
    ($([$($name:ident)+] $parameters:tt = $arguments:tt;)*) => {
        $($(versioned!(@one $name $parameters $arguments);)+)*
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) ($at:expr, $path:expr, $status:expr, $flags:expr)) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(_version: c_int, $($parameter: $type),*) -> c_int {
            // SAFETY: the arguments are the program's, under libc's contract.
            unsafe {
                redirected($at, $path, |real, place| {
                    let result = libc::syscall(libc::SYS_newfstatat, $at, real, $status, $flags);
                    disguise(subject(place, $at, real, $flags), result as c_int, $status)
                })
            }
        }
    };
}

versioned! {
    [__xstat __xstat64] (path: Path, status: *mut Status) = (AT_FDCWD, path, status, 0);
    [__lxstat __lxstat64] (path: Path, status: *mut Status) = (AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
    [__fxstat __fxstat64] (at: c_int, status: *mut Status) = (at, c"".as_ptr(), status, AT_EMPTY_PATH);
    [__fxstatat __fxstatat64] (at: c_int, path: Path, status: *mut Status, flags: c_int) = (at, path, status, flags);
}

fn place_of(descriptor: c_int) -> Place {
    File::at(descriptor).map_or(Place::Elsewhere, |file| Place::Device(file.device))
}

/// What a call is about, given that an empty path can stand for the descriptor.
///
/// # Safety
/// `path` must be null or a C string.
unsafe fn subject(place: Place, at: c_int, path: Path, flags: c_int) -> Place {
    // SAFETY: the caller's promise.
    let is_empty = flags & AT_EMPTY_PATH != 0 && (path.is_null() || unsafe { *path } == 0);
    if is_empty { place_of(at) } else { place }
}

/// # Safety
/// `result` must come from the call that filled `status`.
unsafe fn disguise(place: Place, result: c_int, status: *mut Status) -> c_int {
    if let (Place::Device(device), 0) = (place, result) {
        // SAFETY: the kernel has just written there.
        let status = unsafe { &mut *status };
        let (major, minor) = device.numbers();
        (status.st_mode, status.st_rdev) = (DEVICE_MODE, libc::makedev(major, minor));
    }
    result
}

/// # Safety
/// As for [`disguise`].
unsafe fn disguise_extended(place: Place, result: c_int, status: *mut libc::statx) -> c_int {
    if let (Place::Device(device), 0) = (place, result) {
        // SAFETY: the kernel has just written there.
        let status = unsafe { &mut *status };
        status.stx_mode = DEVICE_MODE as u16;
        (status.stx_rdev_major, status.stx_rdev_minor) = device.numbers();
    }
    result
}
