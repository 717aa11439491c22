//! Failures that correct programs bring about on purpose, and that need no explaining.

use adapter::Error;
use libc::{c_int, c_void, dl_phdr_info};
use rustix::io::Errno;
use std::ffi::CStr;

pub fn is_routine(verb: &str, error: &Error) -> bool {
    match (verb, error.errno()) {
        // This is how programs find the unused entries of a table.
        (_, Errno::NODATA) => true,
        // libfabric finds the inline limit by raising its request until that fails.
        ("ibv_create_qp", _) => error.to_string().starts_with("max_inline_data") && has_libfabric(),
        // It also takes a full queue as the sign to try again later.
        ("ibv_post_recv" | "ibv_post_srq_recv" | "ibv_post_send", Errno::NOMEM) => has_libfabric(),
        _ => false,
    }
}

fn has_libfabric() -> bool {
    unsafe extern "C" fn is_libfabric(
        object: *mut dl_phdr_info,
        _: usize,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, whose name is a C string.
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) }.to_bytes();
        let name = path.rsplit(|&byte| byte == b'/').next();
        name.is_some_and(|name| name.starts_with(b"libfabric")).into()
    }
    // SAFETY: the callback ignores its data.
    unsafe { libc::dl_iterate_phdr(Some(is_libfabric), std::ptr::null_mut()) != 0 }
}
