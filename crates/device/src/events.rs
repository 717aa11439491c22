//! What a device tells the program unasked.

use protocol::PortChange;
use transport::QpEvent;

/// The caller's name for a queue, which its events carry back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed completion queue has a new entry.
    Completion(Cookie),
    CqError(Cookie),
    Qp(Cookie, QpEvent),
    SrqLimit(Cookie),
    Port {
        port: u8,
        change: PortChange,
    },
    DeviceFatal,
}
