//! The daemon's epoll set.

use protocol::files::FileId;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, Result};
use std::time::Duration;

/// Names a connection or a watched process. Never reused, so a late event finds nothing.
pub type Serial = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener,
    Ports,
    Network,
    Client(Serial),
    Process(Serial),
    File(FileId),
}

impl Source {
    fn pack(self) -> EventData {
        let (kind, number): (u64, u32) = match self {
            Self::Listener => (0, 0),
            Self::Ports => (1, 0),
            Self::Client(serial) => (2, serial),
            Self::Process(serial) => (3, serial),
            Self::File(file) => (4, file.0),
            Self::Network => (5, 0),
        };
        EventData::new_u64(kind << 32 | u64::from(number))
    }

    fn unpack(data: EventData) -> Self {
        let number = data.u64() as u32;
        match data.u64() >> 32 {
            0 => Self::Listener,
            1 => Self::Ports,
            2 => Self::Client(number),
            3 => Self::Process(number),
            4 => Self::File(FileId(number)),
            _ => Self::Network,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Ready {
    pub source: Source,
    pub hung_up: bool,
}

/// A descriptor leaves the set by being closed.
pub struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, events: Vec::with_capacity(1024) })
    }

    pub fn watch_input(&self, descriptor: impl AsFd, source: Source) -> Result<()> {
        epoll::add(&self.epoll, descriptor, source.pack(), EventFlags::IN)
    }

    /// Says whether a socket that is watched for input is also reported while it has room.
    pub fn await_room(&self, descriptor: impl AsFd, source: Source, wanted: bool) {
        let room = if wanted { EventFlags::OUT } else { EventFlags::empty() };
        let _ = epoll::modify(&self.epoll, descriptor, source.pack(), EventFlags::IN | room);
    }

    /// For a descriptor that another process may hold too, which closing would not remove.
    pub fn forget(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.epoll, descriptor);
    }

    pub fn wait(&mut self, timeout: Option<Duration>, ready: &mut Vec<Ready>) -> Result<()> {
        // Whole milliseconds need no system call newer than `epoll_wait`.
        let timeout = timeout.map(|timeout| {
            let milliseconds = timeout.as_micros().div_ceil(1000).min(3_600_000) as i64;
            Timespec { tv_sec: milliseconds / 1000, tv_nsec: milliseconds % 1000 * 1_000_000 }
        });
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
        ready.clear();
        ready.extend(self.events.drain(..).map(|Event { flags, data, .. }| Ready {
            source: Source::unpack(data),
            hung_up: flags.intersects(EventFlags::HUP | EventFlags::ERR),
        }));
        Ok(())
    }
}
