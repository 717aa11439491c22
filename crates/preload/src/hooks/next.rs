//! The libc functions that ours hide.

use libc::{c_char, c_int, c_uint, c_ulong, c_void, mode_t};

type Path = *const c_char;
type Opaque = *mut c_void;

next! {
    open: fn(Path, c_int, mode_t) -> c_int;
    open64: fn(Path, c_int, mode_t) -> c_int;
    openat: fn(c_int, Path, c_int, mode_t) -> c_int;
    openat64: fn(c_int, Path, c_int, mode_t) -> c_int;
    __open_2: fn(Path, c_int) -> c_int;
    __open64_2: fn(Path, c_int) -> c_int;
    __openat_2: fn(c_int, Path, c_int) -> c_int;
    __openat64_2: fn(c_int, Path, c_int) -> c_int;
    fopen: fn(Path, Path) -> Opaque;
    fopen64: fn(Path, Path) -> Opaque;
    opendir: fn(Path) -> Opaque;
    scandir: fn(Path, Opaque, Opaque, Opaque) -> c_int;
    scandir64: fn(Path, Opaque, Opaque, Opaque) -> c_int;
    glob: fn(Path, c_int, Opaque, *mut libc::glob_t) -> c_int;
    glob64: fn(Path, c_int, Opaque, *mut libc::glob_t) -> c_int;
    chdir: fn(Path) -> c_int;
    access: fn(Path, c_int) -> c_int;
    eaccess: fn(Path, c_int) -> c_int;
    euidaccess: fn(Path, c_int) -> c_int;
    faccessat: fn(c_int, Path, c_int, c_int) -> c_int;
    readlink: fn(Path, Opaque, usize) -> isize;
    readlinkat: fn(c_int, Path, Opaque, usize) -> isize;
    __readlink_chk: fn(Path, Opaque, usize, usize) -> isize;
    __readlinkat_chk: fn(c_int, Path, Opaque, usize, usize) -> isize;
    realpath: fn(Path, *mut c_char) -> *mut c_char;
    __realpath_chk: fn(Path, *mut c_char, usize) -> *mut c_char;
    canonicalize_file_name: fn(Path) -> *mut c_char;
    getxattr: fn(Path, Path, Opaque, usize) -> isize;
    lgetxattr: fn(Path, Path, Opaque, usize) -> isize;
    listxattr: fn(Path, Opaque, usize) -> isize;
    llistxattr: fn(Path, Opaque, usize) -> isize;

    stat: fn(Path, *mut libc::stat) -> c_int;
    stat64: fn(Path, *mut libc::stat) -> c_int;
    lstat: fn(Path, *mut libc::stat) -> c_int;
    lstat64: fn(Path, *mut libc::stat) -> c_int;
    fstatat: fn(c_int, Path, *mut libc::stat, c_int) -> c_int;
    fstatat64: fn(c_int, Path, *mut libc::stat, c_int) -> c_int;
    fstat: fn(c_int, *mut libc::stat) -> c_int;
    fstat64: fn(c_int, *mut libc::stat) -> c_int;
    statx: fn(c_int, Path, c_int, c_uint, *mut libc::statx) -> c_int;

    read: fn(c_int, Opaque, usize) -> isize;
    __read_chk: fn(c_int, Opaque, usize, usize) -> isize;
    recv: fn(c_int, Opaque, usize, c_int) -> isize;
    write: fn(c_int, *const c_void, usize) -> isize;
    ioctl: fn(c_int, c_ulong, Opaque) -> c_int;
    close: fn(c_int) -> c_int;
    close_range: fn(c_uint, c_uint, c_int) -> c_int;
    closefrom: fn(c_int) -> ();
    dup: fn(c_int) -> c_int;
    dup2: fn(c_int, c_int) -> c_int;
    dup3: fn(c_int, c_int, c_int) -> c_int;
    fcntl: fn(c_int, c_int, usize) -> c_int;
    fcntl64: fn(c_int, c_int, usize) -> c_int;
    socket: fn(c_int, c_int, c_int) -> c_int;
    sendmsg: fn(c_int, *const libc::msghdr, c_int) -> isize;
    sendto: fn(c_int, *const c_void, usize, c_int, *const c_void, libc::socklen_t) -> isize;
    usleep: fn(c_uint) -> c_int;
}
