//! Why a request fails.

use protocol::Reply;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

#[derive(Debug)]
pub struct Refusal {
    errno: Errno,
    pub cause: String,
}

impl Refusal {
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self { errno, cause: cause.into() }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        let cause = match errno {
            Errno::MFILE => format!(
                "the fabric's daemon is out of descriptors: ulimit -Hn was {} when it started",
                getrlimit(Resource::Nofile).current.unwrap_or_default()
            ),
            Errno::NOMEM => {
                "the fabric's daemon is out of memory, address space or mappings".into()
            }
            errno => format!("the fabric's daemon failed: {errno}"),
        };
        Self::new(errno, cause)
    }
}

impl From<Refusal> for Reply {
    fn from(Refusal { errno, cause }: Refusal) -> Self {
        Self::Refused { errno: errno.raw_os_error(), cause }
    }
}
