//! Open device files, and the drivers that answer for them.
//!
//! A program's descriptor is one end of a socket pair. The kernel thus counts its duplicates for
//! us, and makes it readable while it holds something. A driver either pushes its messages into
//! the socket, or keeps them until asked and lets a token stand for them.

use crate::poller::{Poller, Source};
use management::cm::Datagram;
use os::control::Connection;
use protocol::NodeId;
use protocol::files::{DeviceFile, FileId, Operation, Outcome};
use protocol::status::Endpoint;
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use rustix::io::{Errno, Result};
use std::collections::VecDeque;
use std::time::Instant;
use wire::Counter;

/// The kernel's side of a kind of device file. No method may block.
///
/// A call that would wait gives `AGAIN`. Unless the file is non-blocking, the library repeats it:
/// an operation once the file is readable, an open after a pause.
pub trait Driver {
    fn open(
        &mut self,
        cx: &mut Context,
        file: FileId,
        node: NodeId,
        device: DeviceFile,
    ) -> Result<()>;

    fn operate(&mut self, cx: &mut Context, file: FileId, operation: Operation) -> Outcome;

    /// Takes a message that the program posted without waiting for an answer. Messages come in
    /// order with the program's later operations and its close.
    fn receive(&mut self, _cx: &mut Context, _file: FileId, _message: Vec<u8>) {}

    /// The next MAD for another host.
    fn next_outbound(&mut self) -> Option<Datagram> {
        None
    }

    /// Something that has happened on a node since the last call.
    fn next_count(&mut self) -> Option<(NodeId, Counter)> {
        None
    }

    /// Takes a MAD from another host, and returns whether it made sense.
    fn take_inbound(&mut self, _cx: &mut Context, _datagram: &Datagram) -> bool {
        false
    }

    /// The ports, or the host's interfaces, may have changed.
    fn follow_ports(&mut self, _cx: &mut Context) {}

    /// The device is gone for the files that one process has opened, or for all.
    fn remove_device(&mut self, _cx: &mut Context, _opener: Option<u32>) {}

    /// Whether a program has yet to let go of a device that has gone.
    fn awaits_clearing_up(&self) -> bool {
        false
    }

    /// The file's last descriptor has been closed, or its last holder has died.
    fn close(&mut self, cx: &mut Context, file: FileId);

    /// When [`expire`](Self::expire) is next due.
    fn deadline(&self) -> Option<Instant>;

    fn expire(&mut self, cx: &mut Context);

    /// The addresses that its files hold, for `softhca status`.
    fn endpoints(&self, _files: &Files) -> Vec<Endpoint> {
        Vec::new()
    }
}

pub struct Context<'a> {
    pub now: Instant,
    pub files: &'a mut Files,
}

/// The drivers that a fabric has.
#[derive(Default)]
pub struct Drivers {
    pub rdma_cm: Option<Box<dyn Driver>>,
    /// Serves `umadN` and `issmN`.
    pub management: Option<Box<dyn Driver>>,
}

impl Drivers {
    pub fn of(&mut self, device: DeviceFile) -> Result<&mut Box<dyn Driver>> {
        match device {
            DeviceFile::RdmaCm => self.rdma_cm.as_mut().ok_or(Errno::NODEV),
            DeviceFile::Umad(_) | DeviceFile::Issm(_) => {
                self.management.as_mut().ok_or(Errno::NODEV)
            }
            DeviceFile::Uverbs => Err(Errno::OPNOTSUPP),
        }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Box<dyn Driver>> {
        self.rdma_cm.iter_mut().chain(&mut self.management)
    }
}

struct OpenFile {
    socket: Connection,
    device: DeviceFile,
    opener: u32,
    readable: bool,
    holds_token: bool,
    /// Pushed messages that are not yet in the socket.
    backlog: VecDeque<Vec<u8>>,
    awaits_room: bool,
}

#[derive(Default)]
pub struct Files {
    open: FxHashMap<FileId, OpenFile>,
    /// The files that have something new to send.
    pending: Vec<FileId>,
}

impl Files {
    /// Says, whenever the queue of `file` has changed, whether anything is in it.
    ///
    /// Only the program can take a token back. So a file that is emptied by something other
    /// than an operation on it looks readable until its next operation.
    pub fn set_readable(&mut self, file: FileId, readable: bool) {
        if let Some(open) = self.open.get_mut(&file) {
            if readable {
                self.pending.push(file);
            }
            open.readable = readable;
        }
    }

    /// Gives `message` to the program for good. Not for files that use `set_readable`.
    pub fn push(&mut self, file: FileId, message: Vec<u8>) {
        if let Some(open) = self.open.get_mut(&file) {
            if open.backlog.is_empty() {
                self.pending.push(file);
            }
            open.backlog.push_back(message);
        }
    }

    /// How many pushed messages wait for the program to make room for them.
    pub fn backlog(&self, file: FileId) -> usize {
        self.open.get(&file).map_or(0, |open| open.backlog.len())
    }

    /// The process that opened `file`.
    pub fn opener(&self, file: FileId) -> u32 {
        self.open.get(&file).map_or(0, |open| open.opener)
    }

    /// The next message that the program has posted.
    pub(crate) fn next_message(&mut self, file: FileId) -> Option<Vec<u8>> {
        let open = self.open.get(&file)?;
        if open.awaits_room {
            self.pending.push(file);
        }
        match open.socket.try_receive() {
            // A close with unread messages is reported once, ahead of what was posted before it.
            Err(Errno::CONNRESET) => open.socket.try_receive(),
            result => result,
        }
        .ok()
        .map(|(message, _)| message)
    }

    /// Makes a file, and the program's descriptor for it.
    pub(crate) fn insert(
        &mut self,
        poller: &Poller,
        device: DeviceFile,
        opener: u32,
    ) -> Result<(FileId, OwnedFd)> {
        let (socket, theirs) = Connection::pair()?;
        let file = FileId(rustix::fs::fstat(&theirs)?.st_ino as u32);
        poller.watch_input(&socket, Source::File(file))?;
        self.open.insert(
            file,
            OpenFile {
                socket,
                device,
                opener,
                readable: false,
                holds_token: false,
                backlog: VecDeque::new(),
                awaits_room: false,
            },
        );
        Ok((file, theirs.into()))
    }

    pub(crate) fn remove(&mut self, file: FileId) -> Option<DeviceFile> {
        self.open.remove(&file).map(|open| open.device)
    }

    pub(crate) fn device(&self, file: FileId) -> Result<DeviceFile> {
        self.open.get(&file).map(|open| open.device).ok_or(Errno::NODEV)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether the program must now take the token from `file`.
    ///
    /// A token wakes only one of the threads that wait. So when an operation has changed a queue
    /// without emptying it, a fresh token replaces the old.
    pub(crate) fn recall_token(&mut self, file: FileId) -> bool {
        let changed = self.pending.contains(&file);
        self.open.get_mut(&file).is_some_and(|open| {
            (changed || !open.readable) && std::mem::take(&mut open.holds_token)
        })
    }

    pub(crate) fn flush(&mut self, poller: &Poller) {
        for file in self.pending.drain(..) {
            let Some(open) = self.open.get_mut(&file) else { continue };
            if open.readable && !open.holds_token {
                open.holds_token = open.socket.try_send(&(), &[]).is_ok();
            }
            while let Some(message) = open.backlog.front()
                && open.socket.try_send(message, &[]) != Err(Errno::AGAIN)
            {
                open.backlog.pop_front();
            }
            if open.awaits_room == open.backlog.is_empty() {
                open.awaits_room = !open.awaits_room;
                poller.await_room(&open.socket, Source::File(file), open.awaits_room);
            }
        }
    }
}
