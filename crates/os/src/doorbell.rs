//! Wakes a member's engine thread.

use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Result, read, write};

#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self::from)
    }

    #[cold]
    pub fn ring(&self) {
        // It fails only if it has rung 2^64 times unheard.
        let _ = write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only if it has not rung.
        let _ = read(&self.0, &mut [0; 8]);
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(eventfd: OwnedFd) -> Self {
        Self(crate::kept::keep(eventfd))
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
