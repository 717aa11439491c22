//! Failures that correct programs bring about on purpose, and that need no explaining.

use super::libfabric;
use device::Error;
use rustix::io::Errno;
use transport::ErrorKind;

pub fn is_routine(verb: &str, error: &Error) -> bool {
    match (verb, error.errno()) {
        // This is how programs find the unused entries of a table.
        (_, Errno::NODATA) => true,
        // libfabric finds the inline limit by raising its request until that fails.
        ("ibv_create_qp", _) => {
            error.kind() == Some(ErrorKind::InlineLimit) && libfabric::is_loaded()
        }
        // It also takes a full queue as the sign to try again later.
        ("ibv_post_recv" | "ibv_post_srq_recv" | "ibv_post_send", Errno::NOMEM) => {
            libfabric::is_loaded()
        }
        _ => false,
    }
}
