//! Why a verb was refused, and why a request failed.

use crate::{Action, Status};
use wire::Psn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    /// A queue pair is to take more inline data than the device can.
    InlineLimit,
    Full,
    /// A send request is more than its queue takes.
    Excessive,
    /// A send request comes before RTS.
    Early,
    Unsupported,
}

/// A refused verb. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: String,
}

impl Error {
    /// The cause is a closure, so that the values it names need be set aside only on failure.
    #[cold]
    #[inline(never)]
    pub(crate) fn new(kind: ErrorKind, cause: impl FnOnce() -> String) -> Box<Self> {
        Box::new(Self { kind, cause: cause() })
    }
}

/// Returns a refusal of the given kind unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::ErrorKind::$kind, move || format!($($cause)+)));
        }
    };
}
pub(crate) use require;

/// What went wrong on a queue pair, in words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The status of the completion, if the program gets one.
    pub status: Option<Status>,
    pub request: Option<FailedRequest>,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedRequest {
    pub action: Action,
    pub length: u32,
    /// The oldest PSN that was not acknowledged, and the first that was never sent.
    pub psns: (Psn, Psn),
}
