//! Failures that correct programs bring about on purpose, and that need no explaining.

use device::Error;
use rustix::io::Errno;
use transport::ErrorKind;

pub fn is_routine(error: &Error) -> bool {
    // libfabric finds the inline limit by raising its request until that fails, and takes a full
    // queue as the sign to try again later.
    let is_probing = matches!(error.kind(), Some(ErrorKind::InlineLimit | ErrorKind::Full));
    // The first is how programs find the unused entries of a table.
    error.errno() == Errno::NODATA || is_probing && os::loader::path_of("libfabric").is_some()
}
