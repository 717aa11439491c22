//! An open device file, and the system calls on it.
//!
//! Nothing here waits for an event: it gives `AGAIN`, and the wrapper waits and tries again.

use super::table::{self, Kind};
use super::{errno_to_result, line};
use libc::c_int;
use os::control::Connection;
use protocol::files::{DeviceFile, FileId, Operation, Outcome};
use protocol::{Reply, Request};
use rustix::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, FdFlags, Result, fcntl_setfd, ioctl_fionbio};
use std::mem::ManuallyDrop;

#[derive(Clone, Copy)]
pub struct File {
    pub descriptor: c_int,
    pub id: FileId,
    pub device: DeviceFile,
}

impl File {
    pub fn open(device: DeviceFile, flags: c_int) -> Result<c_int> {
        let (_, mut descriptors) =
            line::call(&Request::Open { node: os::control::node(), device })?;
        let socket = descriptors.pop().ok_or(Errno::IO)?;
        if flags & libc::O_NONBLOCK != 0 {
            ioctl_fionbio(&socket, true)?;
        }
        if flags & libc::O_CLOEXEC == 0 {
            fcntl_setfd(&socket, FdFlags::empty())?;
        }
        table::mark(socket.as_raw_fd(), Kind::Device(device))?;
        Ok(socket.into_raw_fd())
    }

    #[inline]
    pub fn at(descriptor: c_int) -> Option<Self> {
        match table::look_up(descriptor)? {
            (Kind::Device(device), id) => Some(Self { descriptor, id, device }),
            _ => None,
        }
    }

    /// Whether the descriptor still names this file. Another thread may close it at any time.
    pub fn is_open(self) -> bool {
        table::identify(self.descriptor) == Ok(self.id)
    }

    pub fn may_block(self) -> Result<bool> {
        Ok(!fcntl_getfl(&*self.socket())?.contains(OFlags::NONBLOCK))
    }

    /// The file's own socket: a driver's pushed messages come out of it, and what is sent into it
    /// goes to the driver unanswered.
    pub fn socket(self) -> ManuallyDrop<Connection> {
        // SAFETY: we never close it. If the program does, calls on it fail.
        ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(self.descriptor) }.into())
    }

    /// One round trip to the file's driver.
    pub fn operate(self, operation: Operation) -> Result<Outcome> {
        match line::call(&Request::Operate { file: self.id, operation })? {
            (Reply::Operated { outcome, recall }, _) => {
                if recall && self.is_open() {
                    let _ = self.socket().try_receive::<()>();
                }
                Ok(outcome)
            }
            _ => Err(Errno::IO),
        }
    }

    pub fn write(self, bytes: &[u8]) -> Result<usize> {
        errno_to_result(self.operate(Operation::Write(bytes.into()))?.errno).map(|()| bytes.len())
    }

    pub fn read(self, buffer: &mut [u8]) -> Result<usize> {
        let capacity = buffer.len().try_into().unwrap_or(u32::MAX);
        deliver(self.operate(Operation::Read { capacity })?, buffer)
    }

    /// `argument` is as long as the request's number says.
    pub fn ioctl(self, request: u32, argument: &mut [u8]) -> Result<usize> {
        let outcome = self.operate(Operation::Ioctl { request, argument: argument.into() })?;
        deliver(outcome, argument).map(|_| 0)
    }
}

fn deliver(outcome: Outcome, buffer: &mut [u8]) -> Result<usize> {
    let length = outcome.bytes.len().min(buffer.len());
    buffer[..length].copy_from_slice(&outcome.bytes[..length]);
    errno_to_result(outcome.errno).map(|()| length)
}
