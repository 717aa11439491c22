//! How a lane learns who sends to it, which of them has sent something, and who is to look.

use super::atomic::Ordering::{AcqRel, Relaxed, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};
use super::roster::Roster;

/// Who will notice a new frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// Nobody, until the doorbell rings.
    Asleep,
    /// The engine thread, which looks once more before it sleeps.
    Awake,
    /// The program, which is polling; or the engine thread within a tick, if that stops.
    Polled,
    /// The engine thread, in a stream of work. It is `Awake` for a while before it sleeps, and looks
    /// again a tick after that.
    Busy,
}

const WORD: usize = u64::BITS as usize;
/// How many words of news each bit of the summary stands for.
const GROUP: usize = Mailbox::SENDERS / WORD / WORD;

/// A bit for each sender, and a summary of them, so that finding none takes one load.
#[repr(C, align(128))]
struct News {
    summary: AtomicU64,
    words: [AtomicU64; Mailbox::SENDERS / WORD],
}

#[repr(C)]
pub struct Mailbox {
    attention: AtomicU32,
    /// How many of the lane's queue pairs have asked their senders to pause.
    pub pausing: AtomicU32,
    news: News,
    /// The channels that lead here. A sender's place in it is its number in the news.
    pub senders: Roster<{ Self::SENDERS }>,
}

impl Mailbox {
    pub const SENDERS: usize = 1 << 14;

    /// Has the owner look at a sender's channel.
    #[inline]
    pub fn post_news(&self, sender: usize) {
        self.news.words[sender / WORD].fetch_or(1 << (sender % WORD), AcqRel);
        self.news.summary.fetch_or(1 << (sender / WORD / GROUP), AcqRel);
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.news.summary.load(Relaxed) != 0
    }

    /// Visits each sender that has posted news since the last call.
    pub fn take_news(&self, mut visit: impl FnMut(usize)) {
        for group in bits(self.news.summary.swap(0, AcqRel)) {
            for index in group * GROUP..(group + 1) * GROUP {
                let word = &self.news.words[index];
                if word.load(Relaxed) != 0 {
                    bits(word.swap(0, AcqRel)).for_each(|bit| visit(index * WORD + bit));
                }
            }
        }
    }

    #[inline(always)]
    pub fn attention(&self) -> Attention {
        match self.attention.load(Relaxed) {
            0 => Attention::Asleep,
            1 => Attention::Awake,
            2 => Attention::Polled,
            _ => Attention::Busy,
        }
    }

    /// The owner must look for frames after this and before it sleeps. Anyone else may only make it
    /// `Awake`, and must then ring the doorbell.
    pub fn set_attention(&self, attention: Attention) {
        self.attention.store(attention as u32, Relaxed);
        fence(SeqCst);
    }

    /// Changes the attention if it is still `from`, and says whether it was.
    pub fn shift_attention(&self, from: Attention, to: Attention) -> bool {
        self.attention.compare_exchange(from as u32, to as u32, SeqCst, Relaxed).is_ok()
    }

    /// For a peer that has just pushed a frame: whether it is the one to ring the doorbell.
    ///
    /// While the owner polls or is busy this costs no fence. In return, the owner looks again a tick
    /// after that has ended.
    #[inline(always)]
    pub fn claims_wake_up(&self) -> bool {
        if matches!(self.attention(), Attention::Polled | Attention::Busy) {
            return false;
        }
        fence(SeqCst);
        self.attention() == Attention::Asleep
            && self.shift_attention(Attention::Asleep, Attention::Awake)
    }
}

fn bits(word: u64) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}
