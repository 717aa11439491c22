//! The descriptors that the library keeps open inside a program.
//!
//! Some programs close every descriptor that they do not know. Were ours among them, the numbers
//! would go to the program's next files and we would write into those. So the wrappers round
//! `close` and its kin leave these alone.

use rustix::fd::{AsFd, AsRawFd, RawFd};
use rustix::process::getpid;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

/// Enough for Linux's default ceiling of 2²⁰.
static BITS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
/// A child of `vfork` sees these bits, but its descriptors are its own.
static KEEPER: AtomicI32 = AtomicI32::new(0);

fn place(descriptor: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((BITS.get(descriptor as usize / 64)?, 1 << (descriptor % 64)))
}

/// Holds until the library closes the descriptor.
pub fn keep<T: AsFd>(file: T) -> T {
    let descriptor = file.as_fd().as_raw_fd();
    if let Some((word, bit)) = place(descriptor) {
        KEEPER.store(getpid().as_raw_pid(), Relaxed);
        WORDS_IN_USE.fetch_max(descriptor as usize / 64 + 1, Relaxed);
        word.fetch_or(bit, Relaxed);
    }
    file
}

pub fn release(descriptor: RawFd) {
    if let Some((word, bit)) = place(descriptor).filter(|(word, bit)| word.load(Relaxed) & bit != 0)
    {
        word.fetch_and(!bit, Relaxed);
    }
}

/// For a forked child, which has no use for its parent's.
pub fn release_all() {
    BITS[..WORDS_IN_USE.swap(0, Relaxed)].iter().for_each(|word| word.store(0, Relaxed));
}

#[inline]
pub fn is_kept(descriptor: RawFd) -> bool {
    place(descriptor).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
        && KEEPER.load(Relaxed) == getpid().as_raw_pid()
}

/// The kept descriptors from `first` to `last`, in order.
pub fn between(first: u32, last: u32) -> impl Iterator<Item = u32> {
    let end = (WORDS_IN_USE.load(Relaxed) * 64) as u32;
    (first..end.min(last.saturating_add(1))).filter(|&descriptor| is_kept(descriptor as RawFd))
}
