//! Decides which paths belong to the device, and where they really are.
//!
//! Nothing here allocates: wrappers run in signal handlers, and inside `malloc`.

use super::line;
use libc::{c_char, c_int};
use protocol::device::{PCI_ADDRESS, PCI_BUS};
use protocol::files::DeviceFile;
use std::ffi::CStr;
use std::io::Write;

const LONGEST_PATH: usize = libc::PATH_MAX as usize;

/// The places that the daemon's tree replaces, whether or not it has anything there.
const REPLACED: [&[&str]; 10] = [
    &["dev", "infiniband"],
    &["sys", "class", "infiniband"],
    &["sys", "class", "infiniband_mad"],
    &["sys", "class", "infiniband_verbs"],
    &["sys", "class", "misc", "rdma_cm"],
    &["sys", "devices", PCI_BUS],
    &["sys", "bus", "pci", "devices", PCI_ADDRESS],
    // A real ibacm would supply paths through real adapters.
    &["run", "ibacm.port"],
    &["var", "run", "ibacm.port"],
    &["usr", "local", "var", "run", "ibacm.port"],
];

/// What a path turned out to name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Elsewhere,
    Attribute,
    Counter,
    Device(DeviceFile),
}

/// Calls `call` with the path to use instead of `path`, which is relative to `directory`.
///
/// # Safety
/// `path` must be null or a C string.
#[inline]
pub unsafe fn redirected<T>(
    directory: c_int,
    path: *const c_char,
    call: impl FnOnce(*const c_char, Place) -> T + Copy,
) -> T {
    // SAFETY: the caller's promise.
    let bytes = if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    let may_be_ours = match bytes.first() {
        Some(b'/') => is_replaced(components(bytes)),
        _ => components(bytes).any(|name| name.starts_with(b"infiniband")),
    };
    if may_be_ours { rewritten(directory, bytes, call) } else { call(path, Place::Elsewhere) }
}

/// Apart from [`redirected`], so that other paths do not pay for its stack.
#[inline(never)]
fn rewritten<T>(
    directory: c_int,
    path: &[u8],
    call: impl FnOnce(*const c_char, Place) -> T + Copy,
) -> T {
    let mut buffer = [0; LONGEST_PATH];
    match rewrite(directory, path, &mut buffer) {
        Some(place) => {
            if place == Place::Counter {
                line::refresh_counters();
            }
            call(buffer.as_ptr().cast(), place)
        }
        None => call(path.as_ptr().cast(), Place::Elsewhere),
    }
}

/// Fills `buffer`, which holds zeros, with the real path.
fn rewrite(directory: c_int, path: &[u8], buffer: &mut [u8; LONGEST_PATH]) -> Option<Place> {
    let root = root()?;
    let mut free = &mut buffer[..LONGEST_PATH - 1];
    free.write_all(root).ok()?;
    if !path.starts_with(b"/") {
        let length = directory_path(directory, free)?;
        free = &mut free[length..];
        free.write_all(b"/").ok()?;
    }
    free.write_all(path).ok()?;
    let end = LONGEST_PATH - 1 - free.len();
    let names = components(&buffer[root.len()..end]);
    is_replaced(names.clone()).then(|| classify(names))
}

fn directory_path(directory: c_int, buffer: &mut [u8]) -> Option<usize> {
    let mut link = [0; 32];
    match directory {
        libc::AT_FDCWD => write!(&mut link[..], "/proc/self/cwd").ok()?,
        _ => write!(&mut link[..], "/proc/self/fd/{directory}").ok()?,
    }
    rustix::fs::readlinkat_raw(rustix::fs::CWD, CStr::from_bytes_until_nul(&link).ok()?, buffer)
        .ok()
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn is_replaced<'a>(names: impl Iterator<Item = &'a [u8]> + Clone) -> bool {
    matches!(names.clone().next(), Some(b"sys" | b"dev" | b"run" | b"var" | b"usr"))
        && REPLACED.iter().any(|place| {
            names.clone().take(place.len()).eq(place.iter().map(|name| name.as_bytes()))
        })
}

fn classify<'a>(mut names: impl DoubleEndedIterator<Item = &'a [u8]> + Clone) -> Place {
    if names.clone().any(|name| matches!(name, b"counters" | b"hw_counters")) {
        return Place::Counter;
    }
    let name = (names.next() == Some(b"dev")).then(|| str::from_utf8(names.next_back()?).ok());
    name.flatten().and_then(DeviceFile::named).map_or(Place::Attribute, Place::Device)
}

fn root() -> Option<&'static [u8]> {
    let mut name = [0; 32];
    name[..protocol::environment::ROOT.len()]
        .copy_from_slice(protocol::environment::ROOT.as_bytes());
    // SAFETY: the name ends in zeros, and libc never frees a value.
    unsafe {
        let value = libc::getenv(name.as_ptr().cast());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes())
    }
}

/// Turns a real path back into the one that the program knows.
///
/// # Safety
/// `path` must be null or a C string that may be changed.
pub unsafe fn conceal_root(path: *mut c_char) -> *mut c_char {
    if !path.is_null() {
        // SAFETY: the caller's promise; the string only gets shorter.
        unsafe {
            let whole = CStr::from_ptr(path).to_bytes_with_nul();
            if let Some(rest @ [b'/', ..]) = root().and_then(|root| whole.strip_prefix(root)) {
                let (skipped, kept) = (whole.len() - rest.len(), rest.len());
                path.copy_from(path.add(skipped), kept);
            }
        }
    }
    path
}
