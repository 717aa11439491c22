//! A refused verb: the errno that hardware would give, and the cause that it would not.

use rustix::io::Errno;
use transport::ErrorKind;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// One word wide, so that success stays cheap.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Error(Box<(Errno, String)>);

impl Error {
    #[cold]
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self(Box::new((errno, cause.into())))
    }

    pub fn errno(&self) -> Errno {
        self.0.0
    }

    /// For `map_err`: the system refused what the adapter was `doing`.
    pub fn from_system(doing: &'static str) -> impl Fn(Errno) -> Self {
        move |errno| Self::new(errno, format!("cannot {doing}: {errno}"))
    }

    /// For `ok_or_else`: a handle names nothing.
    pub(crate) fn no_such(object: &'static str) -> impl Fn() -> Self {
        move || Self::new(Errno::INVAL, format!("the {object} does not exist"))
    }
}

impl From<Box<transport::Error>> for Error {
    #[cold]
    fn from(error: Box<transport::Error>) -> Self {
        let errno = match error.kind {
            ErrorKind::Invalid => Errno::INVAL,
            ErrorKind::Full => Errno::NOMEM,
            ErrorKind::Unsupported => Errno::OPNOTSUPP,
        };
        Self::new(errno, error.cause)
    }
}

/// Returns an [`Error`] with the given errno and cause unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $errno:ident, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::Error::new(rustix::io::Errno::$errno, format!($($cause)+)));
        }
    };
}
