//! Takes as many datagrams at a time as the kernel has.
#![allow(unsafe_code)]

use super::ancillary::{Control, Name, message};
use super::socket::checked;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use wire::roce::Envelope;

const BUNDLES: usize = 16;
const BUNDLE_BYTES: usize = 1 << 16;

/// Packets of one flow that the kernel has joined. Nothing in them has been checked.
pub struct Bundle<'a> {
    pub envelope: Envelope,
    /// The length of each packet, except that the last may be shorter. Never 0.
    pub segment: usize,
    pub bytes: &'a mut [u8],
}

pub struct Receiver {
    socket: OwnedFd,
    /// Only the pages that datagrams reach take memory.
    buffer: Box<[u8]>,
    details: Box<[(Name, Control); BUNDLES]>,
}

impl Receiver {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, buffer: vec![0; BUNDLES * BUNDLE_BYTES].into(), details: Box::default() }
    }

    /// How many bytes the kernel may hold for us, its own overhead included.
    pub fn capacity(&self) -> usize {
        rustix::net::sockopt::socket_recv_buffer_size(&self.socket).unwrap_or(0)
    }

    /// What has arrived, up to a limit. Never waits.
    pub fn receive(&mut self) -> impl ExactSizeIterator<Item = Bundle<'_>> {
        let start = self.buffer.as_mut_ptr();
        let mut data: [_; BUNDLES] = std::array::from_fn(|index| libc::iovec {
            iov_base: start.wrapping_add(index * BUNDLE_BYTES).cast(),
            iov_len: BUNDLE_BYTES,
        });
        let mut parts = self.details.iter_mut().zip(&mut data);
        let mut messages: [_; BUNDLES] = std::array::from_fn(|_| {
            let ((name, control), data) = parts.next().expect("the arrays are equally long");
            control.length = control.bytes.len();
            message(name, control, data)
        });
        let (socket, flags) = (self.socket.as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: each message points to its own name, control and part of the buffer.
        let count = checked(unsafe {
            libc::syscall(libc::SYS_recvmmsg, socket, messages.as_mut_ptr(), BUNDLES, flags, 0usize)
        });
        let slots = self.details.iter_mut().zip(self.buffer.chunks_exact_mut(BUNDLE_BYTES));
        slots.zip(messages).take(count.unwrap_or(0)).map(|(((name, control), bytes), message)| {
            control.length = message.msg_hdr.msg_controllen;
            let (envelope, segment) = control.received(name);
            let bytes = &mut bytes[..message.msg_len as usize];
            Bundle { envelope, segment: segment.unwrap_or(bytes.len()).max(1), bytes }
        })
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
