//! What a member shows its peers: who it is, whether it is listening, its QPs and its keys.
#![allow(unsafe_code)]

use super::Shareable;
use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};

/// Who will notice a new frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// Nobody, until the doorbell rings.
    Asleep,
    /// The engine thread, which looks once more before it sleeps.
    Awake,
    /// The program, which is polling; or the engine thread within a tick, if that stops.
    Polled,
}

#[repr(C, align(128))]
pub struct Identity {
    /// The engine thread's id, in a robust futex: the kernel marks it at exit and at `exec`.
    pub(crate) thread: AtomicU32,
    /// The inode of the PID namespace in which that id holds.
    pub(crate) namespace: AtomicU64,
    /// Where the member has this structure mapped.
    pub(crate) address: AtomicU64,
}

impl Identity {
    /// The engine thread's id, while the member lives.
    #[inline]
    pub fn thread(&self) -> Option<u32> {
        let word = self.thread.load(Acquire);
        (word & libc::FUTEX_OWNER_DIED == 0 && word != 0).then_some(word & libc::FUTEX_TID_MASK)
    }

    /// Whether the two members mean the same by a thread id.
    pub fn shares_ids_with(&self, other: &Self) -> bool {
        let namespace = self.namespace.load(Relaxed);
        namespace != 0 && namespace == other.namespace.load(Relaxed)
    }
}

/// A few words that their owner publishes and its peers read without a lock.
#[repr(C, align(64))]
pub struct Record {
    /// Differs with each publication, and is 0 between them.
    stamp: AtomicU64,
    words: [AtomicU64; Self::WORDS],
    /// A word outside the publication, which a peer may change too.
    pub cursor: AtomicU64,
}

impl Record {
    pub const WORDS: usize = 5;

    pub fn publish(&self, stamp: u64, words: [u64; Self::WORDS]) {
        self.withdraw();
        fence(Release);
        for (place, word) in self.words.iter().zip(words) {
            place.store(word, Relaxed);
        }
        self.stamp.store(stamp, Release);
    }

    pub fn withdraw(&self) {
        self.stamp.store(0, Relaxed);
    }

    #[inline(always)]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(SeqCst)
    }

    /// The stamp and words, unless they are withdrawn or changing.
    #[inline(always)]
    pub fn read(&self) -> Option<(u64, [u64; Self::WORDS])> {
        let stamp = self.stamp();
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (stamp != 0 && stamp == self.stamp.load(Relaxed)).then_some((stamp, words))
    }
}

#[repr(C)]
pub struct Board {
    pub identity: Identity,
    attention: AtomicU32,
    /// The secret that scatters the member's keys.
    pub key_secret: KeySecret,
    pub qps: [Record; 1 << 16],
    pub keys: [Record; 1 << 21],
}

#[repr(C, align(128))]
pub struct KeySecret(pub [AtomicU32; 3]);

// SAFETY: it holds only atomics.
unsafe impl Shareable for Board {}

impl Board {
    #[inline(always)]
    pub fn attention(&self) -> Attention {
        match self.attention.load(Relaxed) {
            0 => Attention::Asleep,
            1 => Attention::Awake,
            _ => Attention::Polled,
        }
    }

    /// For the owner, which must look for frames after this and before it sleeps.
    pub fn set_attention(&self, attention: Attention) {
        self.attention.store(attention as u32, Relaxed);
        fence(SeqCst);
    }

    /// For a peer that has just pushed a frame: whether it is the one to ring the doorbell.
    ///
    /// While the owner polls this costs no fence. In return, the owner looks again a tick after
    /// it stops polling.
    #[inline(always)]
    pub fn claims_wake_up(&self) -> bool {
        if self.attention() == Attention::Polled {
            return false;
        }
        fence(SeqCst);
        let (asleep, awake) = (Attention::Asleep as u32, Attention::Awake as u32);
        self.attention() == Attention::Asleep
            && self.attention.compare_exchange(asleep, awake, Relaxed, Relaxed).is_ok()
    }
}
