//! Takes as many datagrams at a time as the kernel has.
#![allow(unsafe_code)]

use super::ancillary::{Control, Name, message};
use super::socket::checked;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ops::Range;
use std::sync::Arc;
use wire::roce::Envelope;

const BUNDLES: usize = 16;
const BUNDLE_BYTES: usize = 1 << 16;

/// Packets of one flow that the kernel has joined.
struct Bundle {
    envelope: Envelope,
    /// The length of each packet, except that the last may be shorter.
    segment: usize,
    /// Where in the buffer those are that have not been passed.
    bytes: Range<usize>,
}

pub struct Receiver {
    socket: Arc<OwnedFd>,
    /// Only the pages that datagrams reach take memory.
    buffer: Box<[u8]>,
    details: Box<[(Name, Control); BUNDLES]>,
    /// The oldest comes last.
    bundles: Vec<Bundle>,
}

impl Receiver {
    pub fn new(socket: Arc<OwnedFd>) -> Self {
        let buffer = vec![0; BUNDLES * BUNDLE_BYTES].into();
        Self { socket, buffer, details: Box::default(), bundles: Vec::with_capacity(BUNDLES) }
    }

    /// How many bytes the kernel may hold for us, its own overhead included.
    pub fn capacity(&self) -> usize {
        rustix::net::sockopt::socket_recv_buffer_size(&self.socket).unwrap_or(0)
    }

    /// Fetches a batch, unless part of the last is left. Returns whether there is a packet.
    pub fn fill(&mut self) -> bool {
        if self.bundles.is_empty() {
            self.receive();
        }
        !self.bundles.is_empty()
    }

    /// The oldest packet of the batch. Nothing in it has been checked.
    #[inline]
    pub fn front(&self) -> Option<(&Envelope, &[u8])> {
        let Bundle { envelope, segment, bytes } = self.bundles.last()?;
        Some((envelope, &self.buffer[bytes.start..bytes.end.min(bytes.start + segment)]))
    }

    /// Passes the oldest packet. Returns whether it was the last of those that came joined.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let is_spent = |bundle: &mut Bundle| {
            bundle.bytes.start += bundle.segment;
            bundle.bytes.is_empty()
        };
        self.bundles.pop_if(is_spent).is_some()
    }

    fn receive(&mut self) {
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
        for (index, message) in messages[..count.unwrap_or(0)].iter().enumerate().rev() {
            let (name, control) = &mut self.details[index];
            control.length = message.msg_hdr.msg_controllen;
            let (envelope, segment) = control.received(name);
            let (start, length) = (index * BUNDLE_BYTES, message.msg_len as usize);
            let segment = segment.unwrap_or(length).max(1);
            self.bundles.push(Bundle { envelope, segment, bytes: start..start + length });
        }
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
