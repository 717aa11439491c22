//! What libfabric needs beyond other programs.

use super::process::Process;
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
    os::loader::path_of("libfabric").is_some()
}
