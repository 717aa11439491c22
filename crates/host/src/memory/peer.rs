//! Copies to and from another process by system call.
#![allow(unsafe_code)]

use crate::shared::{Identity, Lease};
use rustix::process::{PTracer, set_ptracer};
use smallvec::SmallVec;
use std::sync::atomic::Ordering::Relaxed;
use wire::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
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
        _: super::ProgramMemory,
        (direction, local, remote): (Direction, &[Span], Span),
        (lease, own_thread): (&Lease, u32),
        still_granted: impl FnOnce() -> bool,
    ) -> bool {
        let local: SmallVec<[Iovec; 4]> =
            local.iter().map(|span| [span.address, span.length.into()]).collect();
        let length = u64::from(remote.length);
        // Only a second iovec makes the kernel store the last byte last. It never fills a single
        // word from the top down.
        let spans_words = remote.address % 8 + length > 8;
        let split = u64::from(direction == Direction::ToPeer && spans_words);
        let words = [remote.address, length - split, remote.address + length - split, split];
        for (place, word) in lease.iovecs.iter().zip(words) {
            place.store(word, Relaxed);
        }
        let _held = lease.take(own_thread);
        let remote = lease.iovecs.as_ptr().cast();
        // SAFETY: the lease holds two iovecs; the program has entrusted the local memory, and the
        // peer's key covers the remote.
        still_granted()
            && unsafe { transfer(self.thread, direction, &local, remote, 1 + split as usize) }
                == length as i64
    }
}
