//! What the engine thread sleeps on.
//!
//! Peers ring a futex, while the daemon and the network are sockets, and no thread can wait for both
//! kinds. So the engine waits for the kind that brings its packets, and a second thread passes the
//! other kind on.

use crate::daemon::Daemon;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fd::OwnedFd;
use rustix::io::{Result, read, write};
use shm::Doorbell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// What takes the doorbell's place in a fabric with a network.
pub struct Sockets {
    bell: OwnedFd,
    network: Arc<OwnedFd>,
}

impl Sockets {
    pub fn new(network: Arc<OwnedFd>) -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { bell: os::kept::keep(bell), network })
    }
}

pub struct Alarm {
    doorbell: &'static Doorbell,
    daemon: &'static Daemon,
    sockets: Option<Sockets>,
    daemon_has_gone: AtomicBool,
}

impl Alarm {
    pub fn new(
        doorbell: &'static Doorbell,
        daemon: &'static Daemon,
        sockets: Option<Sockets>,
    ) -> Self {
        Self { doorbell, daemon, sockets, daemon_has_gone: AtomicBool::new(false) }
    }

    #[cold]
    pub fn ring(&self) {
        match &self.sockets {
            // It fails only if it has rung 2^64 times unheard.
            Some(sockets) => _ = write(&sockets.bell, &1u64.to_ne_bytes()),
            None => self.doorbell.ring(),
        }
    }

    /// To be read before looking for work, and given to [`wait`](Self::wait).
    pub fn rings(&self) -> u32 {
        self.doorbell.rings()
    }

    pub fn daemon_has_gone(&self) -> bool {
        self.daemon_has_gone.load(Relaxed)
    }

    /// Waits for a ring or, if asked, a packet from the network. Returns whether such a packet came.
    pub fn wait(&self, rings: u32, timeout: Option<Duration>, for_packets: bool) -> bool {
        let Some(Sockets { bell, network }) = &self.sockets else {
            self.doorbell.wait(rings, timeout);
            return false;
        };
        let mut sources =
            [PollFd::new(bell, PollFlags::IN), self.hang_up(), PollFd::new(network, PollFlags::IN)];
        let count = if self.daemon_has_gone() { 1 } else { 2 + usize::from(for_packets) };
        // Only a debugger can interrupt this, and then it is a spurious wake-up like any other.
        let _ = poll(
            &mut sources[..count],
            timeout.and_then(|timeout| timeout.try_into().ok()).as_ref(),
        );
        let [rang, hung_up, arrived] = sources.map(|source| !source.revents().is_empty());
        if rang {
            let _ = read(bell, &mut [0; 8]);
        }
        self.daemon_has_gone.fetch_or(hung_up, Relaxed);
        arrived
    }

    /// Looks at the sockets, if there are any, without waiting. Returns whether a packet has come.
    /// A ring may be lost, so the caller must then look for work again.
    pub fn glance(&self) -> bool {
        self.sockets.is_some() && self.wait(0, Some(Duration::ZERO), true)
    }

    /// The second thread's work.
    pub fn relay(&self) {
        while self.sockets.is_some() {
            let rings = self.doorbell.rings();
            self.ring();
            self.doorbell.wait(rings, None);
        }
        while poll(&mut [self.hang_up()], None) != Ok(1) {}
        self.daemon_has_gone.store(true, Relaxed);
        self.ring();
    }

    fn hang_up(&self) -> PollFd<'_> {
        PollFd::new(self.daemon, PollFlags::empty())
    }
}
