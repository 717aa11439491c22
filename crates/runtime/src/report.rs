//! Says why something failed: on standard error, and to the daemon for `softhca status`.

use crate::daemon::Daemon;
use protocol::Request;
use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// This many lines may come at once; after that, one a second.
const BURST: u64 = 10;

/// For a caller that holds no lock, and whose process may not be a member.
#[cold]
pub fn report(subject: &str, cause: impl Display) {
    if let Some(cause) = print(format_args!("{subject}: {cause}")) {
        // There is nowhere else to say that this failed.
        let _ = Daemon::connect().and_then(|daemon| daemon.tell(Request::Report { cause }));
    }
}

/// For a member. It does not wait for the daemon.
pub fn report_through(daemon: &Daemon, cause: &str) {
    if let Some(cause) = print(cause) {
        daemon.post(&protocol::Request::Report { cause });
    }
}

/// Returns the line, unless there have been too many. It is not printed if the user wants quiet.
fn print(line: impl Display) -> Option<String> {
    /// The second up to which earlier lines have used the allowance.
    static SPENT_UNTIL: AtomicU64 = AtomicU64::new(0);
    static SUPPRESSED: AtomicU64 = AtomicU64::new(0);
    let second = os::thread::now().as_secs() + BURST;
    let spend = |spent: u64| (spent < second).then(|| spent.max(second - BURST) + 1);
    if SPENT_UNTIL.fetch_update(Relaxed, Relaxed, spend).is_err() {
        SUPPRESSED.fetch_add(1, Relaxed);
        return None;
    }
    let cause = match SUPPRESSED.swap(0, Relaxed) {
        0 => line.to_string(),
        count => format!("{line} (and {count} more not shown)"),
    };
    if std::env::var_os(protocol::environment::QUIET).is_none() {
        let _ =
            rustix::io::write(rustix::stdio::stderr(), format!("softhca: {cause}\n").as_bytes());
    }
    Some(cause)
}
