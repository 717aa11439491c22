//! A refused verb: the errno that hardware would give, and the cause that it would not.

use rustix::io::Errno;
use transport::ErrorKind;

pub type Result<T = ()> = std::result::Result<T, Error>;

/// One word wide, so that success stays cheap.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.cause)]
pub struct Error(Box<Refusal>);

#[derive(Debug)]
struct Refusal {
    errno: Errno,
    cause: String,
    kind: Option<ErrorKind>,
}

impl Error {
    #[cold]
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self(Box::new(Refusal { errno, cause: cause.into(), kind: None }))
    }

    pub fn errno(&self) -> Errno {
        self.0.errno
    }

    /// Which rule of the transport's was broken, if it was one of those.
    pub fn kind(&self) -> Option<ErrorKind> {
        self.0.kind
    }

    /// For `map_err`: the system refused what this process was `doing`.
    pub fn from_system(doing: &'static str) -> impl Fn(Errno) -> Self {
        move |errno| {
            let cause = match errno {
                Errno::MFILE => "this process is out of descriptors (see ulimit -n)".into(),
                Errno::NOMEM => {
                    "this process is out of memory, address space (see ulimit -v) or mappings"
                        .into()
                }
                errno => errno.to_string(),
            };
            Self::new(errno, format!("cannot {doing}: {cause}"))
        }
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
            ErrorKind::Invalid | ErrorKind::InlineLimit => Errno::INVAL,
            ErrorKind::Full | ErrorKind::Excessive | ErrorKind::Early => Errno::NOMEM,
            ErrorKind::Unsupported => Errno::OPNOTSUPP,
        };
        Self(Box::new(Refusal { errno, cause: error.cause, kind: Some(error.kind) }))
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
