//! The calling process: becoming a daemon, knowing its peers, and trusting no pointer into itself.
#![allow(unsafe_code)]

use arrayvec::ArrayString;
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, chdir, getrlimit, setrlimit, setsid};
use std::io;

/// Who is at the other end of a Unix socket. A process outside our PID namespace has the id 0,
/// which rustix's own type cannot hold.
pub fn peer_credentials(socket: BorrowedFd) -> Result<libc::ucred, Errno> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the kernel writes at most `size` bytes to `peer`.
    let failed = unsafe {
        libc::syscall(
            libc::SYS_getsockopt,
            socket.as_raw_fd(),
            level,
            name,
            &raw mut peer,
            &raw mut size,
        )
    };
    if failed == 0 { Ok(peer) } else { Err(Errno::NOTSOCK) }
}

/// Leaves the parent, its session and its descriptors behind, all but the standard three, and raises
/// its own limits on files as far as it may.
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
    for resource in [Resource::Nofile, Resource::Fsize] {
        let limit = getrlimit(resource);
        setrlimit(resource, Rlimit { current: limit.maximum, ..limit })?;
    }
    Ok(())
}

/// Copies within this process as the kernel does for a system call: a bad address gives `FAULT`.
///
/// # Safety
/// Whatever is mapped at `to` must be free to change. Where a sandbox refuses the system call,
/// both ranges must be valid.
pub unsafe fn copy_checked(from: *const u8, to: *mut u8, length: usize) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe {
        match copy_through_kernel(from, to, length) {
            Ok(copied) if copied == length => {}
            Ok(_) | Err(Errno::FAULT) => return Err(Errno::FAULT),
            Err(_) if from.is_null() || to.is_null() => return Err(Errno::FAULT),
            Err(_) => std::ptr::copy(from, to, length),
        }
    }
    Ok(())
}

/// Whether `process_vm_readv` is allowed here at all.
pub fn copies_by_system_call() -> bool {
    // SAFETY: both are temporaries of one byte.
    unsafe { copy_through_kernel(&0, &mut 0, 1).is_ok() }
}

/// # Safety
/// Whatever is mapped at `to` must be free to change.
unsafe fn copy_through_kernel(from: *const u8, to: *mut u8, length: usize) -> Result<usize, Errno> {
    let [from, to] =
        [from.cast_mut(), to].map(|start| libc::iovec { iov_base: start.cast(), iov_len: length });
    let own = rustix::thread::gettid().as_raw_pid();
    // SAFETY: the caller's promise. This is no cancellation point.
    let copied = unsafe { libc::process_vm_readv(own, &raw const to, 1, &raw const from, 1, 0) };
    usize::try_from(copied)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// The first 64 bytes of one of the kernel's files. Unlike `std::fs`, it allocates nothing and is no
/// cancellation point.
pub(crate) fn read_start(path: std::fmt::Arguments<'_>) -> Option<ArrayString<64>> {
    let (mut name, mut text) = (ArrayString::<128>::new(), [0; 64]);
    std::fmt::write(&mut name, path).ok()?;
    let length = rustix::io::read(
        rustix::fs::open(name.as_str(), OFlags::CLOEXEC, Mode::empty()).ok()?,
        &mut text,
    )
    .ok()?;
    let mut start = ArrayString::new();
    text[..length].utf8_chunks().for_each(|chunk| start.push_str(chunk.valid()));
    Some(start)
}
