//! What libfabric needs beyond other programs.

use super::process::Process;
use libc::{c_int, c_void, dl_phdr_info};
use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Whether to withhold a waiting `rdma_cm` event, this once, so that completions come first.
///
/// libfabric polls its CQ and then its events. If it loses the CPU in between, it hears of a
/// disconnection before the last completions, destroys the QP, and reports them as flushed.
pub fn should_poll_first() -> bool {
    static WITHHELD: AtomicBool = AtomicBool::new(false);
    let adapter = Process::current().open_adapter();
    let withholds = !WITHHELD.load(Relaxed)
        && adapter.is_some_and(|adapter| adapter.has_unpolled_completions());
    WITHHELD.store(withholds, Relaxed);
    withholds
}

pub fn is_loaded() -> bool {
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
