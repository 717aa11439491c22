//! The capture file, which every process of a fabric appends to.
//!
//! A record is one `write`, and nothing is buffered. So records do not mingle, and the file is
//! whole whenever and however a process ends.

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr, write};
use std::path::Path;
use std::time::{Duration, SystemTime};
use wire::LinkKind;
use wire::capture::{self, Framing};
use wire::packet::Header;
use wire::roce::Envelope;

#[derive(Debug)]
pub struct Capture(OwnedFd);

impl Capture {
    /// Replaces what is at `path`, which must be a plain file of the user's own if it exists.
    pub fn create(path: &Path, link: LinkKind) -> Result<Self> {
        let private = Mode::RUSR | Mode::WUSR;
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = fs::open(path, flags, private)?;
        if FileType::from_raw_mode(fs::fstat(&file)?.st_mode) != FileType::RegularFile {
            return Err(Errno::SPIPE);
        }
        // Held for as long as any process has the file, so that two fabrics cannot share it.
        fs::flock(&file, fs::FlockOperation::NonBlockingLockExclusive)?;
        fs::fchmod(&file, private)?;
        fs::ftruncate(&file, 0)?;
        let capture = Self(file);
        capture.append(&capture::file_header(link)).map(|()| capture)
    }

    pub fn record(&self, framing: &Framing, header: &Header, payload: &[u8]) -> Result<()> {
        self.append(&capture::record(now(), framing, header, payload))
    }

    /// Records a datagram from the network as it came.
    pub fn record_datagram(
        &self,
        envelope: &Envelope,
        identification: u16,
        packet: &[u8],
    ) -> Result<()> {
        self.append(&capture::record_datagram(now(), envelope, identification, packet))
    }

    fn append(&self, record: &[u8]) -> Result<()> {
        let written = retry_on_intr(|| write(&self.0, record))?;
        if written == record.len() { Ok(()) } else { Err(Errno::NOSPC) }
    }
}

impl From<OwnedFd> for Capture {
    fn from(file: OwnedFd) -> Self {
        Self(file)
    }
}

impl AsFd for Capture {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
