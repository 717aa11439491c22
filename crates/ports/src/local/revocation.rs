//! Waits for a peer's copy that began under a key or queue pair which has since been withdrawn.

use super::link::Link;
use shm::{Board, Channel, Holding, Segment, Withdrawn};

pub struct RunningCopy {
    channel: Segment<Channel>,
    board: Segment<Board>,
    holding: Holding,
}

impl RunningCopy {
    /// Keeps the peer from starting a copy under `withdrawn`. There may be one under way.
    pub fn revoke(link: &Link, withdrawn: Withdrawn) -> Option<Self> {
        let holding = link.outbound().lease.revoke(withdrawn)?;
        Some(Self {
            channel: link.outbox.channel().clone(),
            board: link.peer.board.clone(),
            holding,
        })
    }
}

impl device::Revocation for RunningCopy {
    fn wait(self) {
        os::wait::until(|is_long| {
            self.channel.lease.is_over(self.holding)
                || !self.board.identity.is_alive()
                || is_long && self.holding.thread().is_some_and(os::thread::is_suspended)
        });
    }
}
