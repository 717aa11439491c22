//! Notices that wait for room in a member's socket, as they do while it is stopped.

use os::control::Connection;
use protocol::Notice;
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;
use std::collections::VecDeque;
use std::rc::Rc;

/// Descriptors to pass with a message, which the daemon may also keep.
pub type Enclosures = Vec<Rc<OwnedFd>>;

pub struct Outbox {
    socket: Connection,
    waiting: VecDeque<(Notice, Enclosures)>,
}

impl Outbox {
    pub fn new(socket: Connection) -> Self {
        Self { socket, waiting: VecDeque::new() }
    }

    pub fn post(&mut self, notice: Notice, enclosures: Enclosures) {
        self.waiting.push_back((notice, enclosures));
        self.flush();
    }

    pub fn flush(&mut self) {
        while let Some((notice, enclosures)) = self.waiting.front() {
            let descriptors: Vec<_> = enclosures.iter().map(AsFd::as_fd).collect();
            match self.socket.try_send(notice, &descriptors) {
                Ok(()) | Err(Errno::CONNRESET) => self.waiting.pop_front(),
                Err(_) => return,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use protocol::MemberId;

    #[test]
    fn a_reader_that_stalls_gets_every_notice_in_order() {
        let (ours, theirs) = Connection::pair().unwrap();
        let mut outbox = Outbox::new(ours);
        for id in 0..5000 {
            outbox.post(Notice::Departed(MemberId(id)), Vec::new());
        }
        assert!(!outbox.waiting.is_empty());
        for id in 0..5000 {
            outbox.flush();
            let (notice, _) = theirs.try_receive().unwrap();
            assert!(matches!(notice, Notice::Departed(member) if member == MemberId(id)));
        }
    }
}
