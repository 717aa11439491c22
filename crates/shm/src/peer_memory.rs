//! Copies to and from another process by system call.
#![allow(unsafe_code)]

use crate::board::Identity;
use crate::lease::{Lease, Subject};
use arrayvec::ArrayVec;
use rustix::process::{PTracer, set_ptracer};
use std::sync::atomic::Ordering::Relaxed;
use wire::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

impl Direction {
    /// The same copy, as the peer sees it.
    pub fn reversed(self) -> Self {
        if self == Self::ToPeer { Self::FromPeer } else { Self::ToPeer }
    }
}

/// Lets the user's other processes copy to and from this one under Yama's scope 1.
pub fn admit_peers() {
    // It fails where there is no Yama to ask.
    let _ = set_ptracer(PTracer::Any);
}

/// The proof that `process_vm_readv` and `process_vm_writev` reach a peer.
#[derive(Clone, Copy, Debug)]
pub struct PeerMemory {
    thread: u32,
}

type Iovec = [u64; 2];
/// Enough for the longest list of a request, and for its last byte.
type Iovecs = ArrayVec<Iovec, 33>;

/// Returns how many bytes moved, or -1.
///
/// # Safety
/// `remote` must point to `count` iovecs, and the bytes that are written must be free to change.
unsafe fn transfer(
    thread: u32,
    direction: Direction,
    local: &[Iovec],
    remote: *const u64,
    count: usize,
) -> i64 {
    let call = match direction {
        Direction::ToPeer => libc::SYS_process_vm_writev,
        Direction::FromPeer => libc::SYS_process_vm_readv,
    };
    // SAFETY: the caller's promise. The kernel reports bad addresses instead of faulting.
    unsafe {
        libc::syscall(call, thread as usize, local.as_ptr(), local.len(), remote, count, 0usize)
    }
}

impl PeerMemory {
    /// Tries to read the peer's identity out of its own address space.
    pub fn reach(peer: &Identity, own: &Identity) -> Option<Self> {
        let thread = peer.thread().filter(|_| peer.shares_ids_with(own))?;
        let mut seen = 0u32;
        let local = [[(&raw mut seen).expose_provenance() as u64, 4]];
        let remote = [peer.address.load(Relaxed), 4];
        // SAFETY: it writes only to `seen`.
        let moved = unsafe { transfer(thread, Direction::FromPeer, &local, remote.as_ptr(), 1) };
        (moved == 4 && seen == thread).then_some(Self { thread })
    }

    /// Copies between `local` and `remote` if `still_granted` says yes once the lease is taken.
    /// Returns whether every byte moved. `own_thread` is the calling thread's id.
    pub fn copy(
        self,
        _: &pinning::InPlace<'_>,
        (direction, local, remote): (Direction, &[Span], Span),
        (lease, subject, own_thread): (&Lease, Subject, u32),
        still_granted: impl Fn() -> bool,
    ) -> bool {
        let mut local: Iovecs =
            local.iter().map(|span| [span.address, span.length.into()]).collect();
        let whole = [remote.address, remote.length.into()];
        let mut remote: Iovecs = [whole].into_iter().collect();
        keep_last_byte_apart(if direction == Direction::ToPeer { &mut remote } else { &mut local });
        loop {
            for (place, &word) in lease.iovecs.iter().zip(remote.as_flattened()) {
                place.store(word, Relaxed);
            }
            let _held = lease.take(subject, own_thread);
            if !still_granted() {
                return false;
            }
            let shown = lease.iovecs.as_ptr().cast();
            // SAFETY: the lease holds the iovecs; the program has entrusted the local memory, and
            // the peer's key covers the remote.
            let moved = unsafe { transfer(self.thread, direction, &local, shown, remote.len()) };
            if moved >= 0 || !lease.is_spoilt() {
                return moved == whole[1] as i64;
            }
        }
    }
}

/// Only an iovec of its own makes the kernel store the last byte last. It never fills a single word
/// from the top down.
#[inline]
fn keep_last_byte_apart(iovecs: &mut Iovecs) {
    if let Some([address, length]) = iovecs.last_mut()
        && *address % 8 + *length > 8
    {
        *length -= 1;
        let last_byte = [*address + *length, 1];
        iovecs.push(last_byte);
    }
}
