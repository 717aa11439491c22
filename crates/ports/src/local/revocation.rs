//! Waits for a peer's copy that began under something which has since been withdrawn.

use shm::{Board, Channel, Holding, Segment, Withdrawn};

/// A peer, with the channel that has its lease on this process's memory.
pub struct Leaseholder {
    pub channel: Segment<Channel>,
    pub board: Segment<Board>,
}

impl Leaseholder {
    fn has_stopped(&self, holding: Holding, is_long: bool) -> bool {
        self.channel.lease.is_over(holding)
            || !self.board.identity.is_alive()
            || is_long && holding.thread().is_some_and(os::thread::is_at_rest)
    }
}

impl pinning::Visitor for Leaseholder {
    fn expel(&self) {
        let Some(holding) = self.channel.lease.revoke(Withdrawn::Addresses) else { return };
        // In a signal handler, the copier may be this very thread. And a copy into mapped memory
        // reaches the right pages wherever they are, so it is not worth a long wait.
        let is_own = holding.thread() == Some(rustix::thread::gettid().as_raw_pid() as u32);
        os::wait::until(|is_long| {
            is_own || is_long && holding.thread().is_none() || self.has_stopped(holding, is_long)
        });
    }
}

pub struct RunningCopy {
    pub(super) peer: Leaseholder,
    pub(super) holding: Holding,
}

impl device::Revocation for RunningCopy {
    fn wait(self) {
        os::wait::until(|is_long| self.peer.has_stopped(self.holding, is_long));
    }
}
