//! The driver of `umadN` and `issmN`.
//!
//! A subnet manager exchanges MADs by the hundred thousand, so ordinary ones are pushed into the
//! file's socket, where the program reads them without asking. An empty message stands for a
//! longer one, which is fetched by an operation; nothing is pushed behind it until then.

use crate::files::{Context, Driver};
use management::subnet::Subnet;
use management::topology::PortId;
use management::umad::{FileKey, MOST_QUEUED, Umad, UmadError};
use protocol::files::{DeviceFile, FileId, Operation, Outcome};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;
use wire::NodeId;
use wire::mad::umad::ORDINARY_MESSAGE;

pub struct ManagementFiles {
    subnet: Rc<RefCell<Subnet>>,
    umad: Umad,
    /// The open `issm` files.
    managers: FxHashMap<FileId, PortId>,
    /// The files whose next message must be fetched, and that have been told so.
    awaiting_fetch: FxHashSet<FileId>,
    started: Instant,
}

impl ManagementFiles {
    pub fn new(subnet: Rc<RefCell<Subnet>>) -> Self {
        Self {
            subnet,
            umad: Umad::new(protocol::narrow::low_bits),
            managers: FxHashMap::default(),
            awaiting_fetch: FxHashSet::default(),
            started: Instant::now(),
        }
    }

    fn write(&mut self, cx: &Context, file: FileId, bytes: &[u8]) -> Result<(), UmadError> {
        self.umad.write(&mut self.subnet.borrow_mut(), cx.now, FileKey(file.0), bytes)
    }

    fn deliver(&mut self, cx: &mut Context) {
        let filled = self.umad.deliver(&mut self.subnet.borrow_mut(), cx.now);
        for FileKey(file) in filled {
            self.push(cx, FileId(file));
        }
    }

    fn push(&mut self, cx: &mut Context, file: FileId) {
        let key = FileKey(file.0);
        while !self.awaiting_fetch.contains(&file) {
            match self.umad.read(key, ORDINARY_MESSAGE) {
                Ok(_) if cx.files.backlog(file) >= MOST_QUEUED => {}
                Ok(message) => cx.files.push(file, message),
                Err(_) if self.umad.is_readable(key) => {
                    self.awaiting_fetch.insert(file);
                    cx.files.push(file, Vec::new());
                }
                Err(_) => return,
            }
        }
    }
}

impl Driver for ManagementFiles {
    fn open(
        &mut self,
        cx: &mut Context,
        file: FileId,
        node: NodeId,
        device: DeviceFile,
    ) -> Result<(), Errno> {
        let (DeviceFile::Umad(index) | DeviceFile::Issm(index)) = device else {
            return Err(Errno::NODEV);
        };
        let port = self.subnet.borrow().host_port(node, index.wrapping_add(1));
        let port = port.ok_or(Errno::NOENT)?;
        if device == DeviceFile::Umad(index) {
            self.umad.open(FileKey(file.0), port);
        } else if self.managers.values().any(|&taken| taken == port) {
            return Err(Errno::AGAIN);
        } else {
            self.managers.insert(file, port);
            self.subnet.borrow_mut().set_is_manager(port, true);
            self.deliver(cx);
        }
        Ok(())
    }

    fn operate(&mut self, cx: &mut Context, file: FileId, operation: Operation) -> Outcome {
        let key = FileKey(file.0);
        let result = match operation {
            Operation::Write(bytes) => self.write(cx, file, &bytes).map(|()| Vec::new()),
            Operation::Ioctl { request, argument } => self.umad.ioctl(key, request, &argument),
            Operation::PutOffDisconnection => Err(UmadError::Invalid),
            Operation::Read { capacity } => {
                self.awaiting_fetch.remove(&file);
                let result = self.umad.read(key, capacity as usize);
                self.push(cx, file);
                result
            }
        };
        self.deliver(cx);
        let (errno, bytes) = match result {
            Ok(bytes) => return Ok(bytes).into(),
            Err(UmadError::Invalid) => (Errno::INVAL, Vec::new()),
            Err(UmadError::UnknownFlags(known)) => (Errno::INVAL, known),
            Err(UmadError::TooManyAgents) => (Errno::NOMEM, Vec::new()),
            Err(UmadError::Unregistered) => (Errno::IO, Vec::new()),
            Err(UmadError::UnknownIoctl) => (Errno::NOTTY, Vec::new()),
            Err(UmadError::NothingQueued) => (Errno::AGAIN, Vec::new()),
            Err(UmadError::BufferTooShort(start)) => (Errno::NOSPC, start),
        };
        Outcome { errno: errno.raw_os_error(), bytes }
    }

    fn receive(&mut self, cx: &mut Context, file: FileId, message: Vec<u8>) {
        if self.write(cx, file, &message).is_err() {
            self.umad.return_unsent(FileKey(file.0), &message);
            self.push(cx, file);
        }
        self.deliver(cx);
    }

    fn close(&mut self, cx: &mut Context, file: FileId) {
        self.umad.close(FileKey(file.0));
        self.awaiting_fetch.remove(&file);
        if let Some(port) = self.managers.remove(&file) {
            self.subnet.borrow_mut().set_is_manager(port, false);
            self.deliver(cx);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        // A cable that was pulled or plugged in has made switches send traps.
        if self.subnet.borrow().has_arrivals() { Some(self.started) } else { self.umad.deadline() }
    }

    fn expire(&mut self, cx: &mut Context) {
        self.deliver(cx);
    }
}
