//! The way from one lane to another. It lies in the sender's place.
#![allow(unsafe_code)]

use crate::joint_copy::JointCopy;
use crate::lease::Lease;
use crate::ring::{Chunks, Consumer, Frame, Label, Pool, Producer, Ring, SLOT_BYTES};
use crate::segment::Segment;
use protocol::{Lane, MemberId, Station};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

/// Names a channel in its receiver's mailbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelId {
    pub sender: Station,
    pub number: u16,
}

impl ChannelId {
    pub fn to_word(self) -> u64 {
        let Station { member, lane } = self.sender;
        u64::from(member.0) << 32 | u64::from(lane.0) << 16 | u64::from(self.number)
    }

    pub fn from_word(word: u64) -> Self {
        let sender =
            Station { member: MemberId((word >> 32) as u32), lane: Lane((word >> 16) as u8) };
        Self { sender, number: word as u16 }
    }
}

#[repr(C)]
pub struct Channel {
    /// The receiver's lease on the sender's memory.
    pub lease: Lease,
    /// The copy that the sender leads.
    pub joint: JointCopy,
    /// Not 0 once the receiver has found that it cannot fetch the sender's loans.
    pub loans_fail: AtomicU32,
    pub ring: Ring,
}

/// The room for long bodies that all of a lane's outboxes share.
pub struct SharedPool {
    chunks: Segment<Chunks>,
    pub pool: Pool,
}

impl SharedPool {
    /// A lane has one.
    pub fn new(chunks: Segment<Chunks>) -> Arc<Self> {
        Arc::new(Self { chunks, pool: Pool::default() })
    }
}

/// The sender's end. A channel has one.
pub struct Outbox {
    channel: Segment<Channel>,
    shared: Arc<SharedPool>,
    producer: Producer,
}

impl Outbox {
    pub fn new(channel: Segment<Channel>, shared: Arc<SharedPool>) -> Self {
        Self { channel, shared, producer: Producer::default() }
    }

    #[inline(always)]
    pub fn channel(&self) -> &Segment<Channel> {
        &self.channel
    }

    /// See [`Producer::push`].
    #[inline(always)]
    pub fn push(
        &mut self,
        (label, urgent): (Label, bool),
        head: impl FnOnce(&mut [u8; SLOT_BYTES]) -> usize,
        length: u32,
        body: impl FnOnce(&mut [u8]),
    ) -> bool {
        let memory = (&self.channel.ring, &*self.shared.chunks, &self.shared.pool);
        // SAFETY: this is the channel's only outbox, and it keeps its ring, chunks and pool.
        unsafe { self.producer.push(memory, (label, urgent), head, length, body) }
    }

    /// See [`Producer::reserve`].
    pub fn reserve(&mut self, body_length: u32) -> bool {
        self.producer.reserve(&self.channel.ring, &self.shared.pool, body_length)
    }

    /// See [`Producer::has_room`].
    pub fn has_room(&mut self) -> bool {
        self.producer.has_room(&self.channel.ring, &self.shared.pool)
    }

    /// See [`Producer::longest_body`].
    #[inline]
    pub fn longest_body(&self) -> u32 {
        self.producer.longest_body(&self.shared.pool)
    }

    /// See [`Producer::look`].
    pub fn look(&mut self) -> u32 {
        self.producer.look(&self.channel.ring, &self.shared.pool)
    }

    /// Gives the pool what the receiver has finished with.
    #[inline]
    pub fn reclaim(&mut self) {
        if self.producer.pooled() > 0 {
            self.look();
        }
    }

    /// See [`Producer::await_consumer`].
    #[inline]
    pub fn await_consumer(&self) {
        self.producer.await_consumer(&self.channel.ring);
    }

    /// How many frames have been pushed. It wraps.
    #[inline(always)]
    pub fn pushed(&self) -> u32 {
        self.producer.pushed()
    }

    /// Whether any frame was unconsumed when last looked at.
    #[inline]
    pub fn may_have_backlog(&self) -> bool {
        self.producer.may_have_backlog()
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.producer.abandon(&self.shared.pool);
    }
}

/// The receiver's end. A channel has one.
pub struct Inbox {
    channel: Segment<Channel>,
    /// The sender's, once a body has been there.
    pub chunks: Option<Segment<Chunks>>,
    consumer: Consumer,
}

impl Inbox {
    pub fn new(channel: Segment<Channel>) -> Self {
        Self { channel, chunks: None, consumer: Consumer::default() }
    }

    #[inline(always)]
    pub fn channel(&self) -> &Segment<Channel> {
        &self.channel
    }

    /// Whether at least `count` frames wait.
    #[inline(always)]
    pub fn has_frames(&self, count: u32) -> bool {
        self.consumer.has_frames(&self.channel.ring, count)
    }

    /// How many frames have been passed. It wraps.
    pub fn passed(&self) -> u32 {
        self.consumer.passed()
    }

    /// See [`Consumer::is_awaited`].
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.consumer.is_awaited(&self.channel.ring)
    }

    /// See [`Consumer::prefetch`].
    #[inline(always)]
    pub fn prefetch(&self, count: u32) {
        self.consumer.prefetch(&self.channel.ring, count);
    }

    /// The oldest frame, unless there is none or its body needs the chunks and they are missing.
    #[inline(always)]
    pub fn peek(&self) -> Option<Frame<'_>> {
        // SAFETY: this is the channel's only inbox, and it keeps its ring.
        unsafe { self.consumer.peek(&self.channel.ring, self.chunks.as_deref()) }
    }

    /// Goes on from the frame that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn pass(&mut self) {
        self.consumer.pass();
    }

    /// See [`Consumer::release`].
    #[inline(always)]
    pub fn release(&mut self, answered: bool) -> bool {
        self.consumer.release(&self.channel.ring, answered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Arena;
    use crate::ring::{LONGEST_BODY, OWN_BYTES};

    /// Channels from one lane, with both ends in this process.
    fn channels<const N: usize>() -> [(Outbox, Inbox); N] {
        let (arena, sender) =
            (Arena::create().unwrap(), Station { member: MemberId(1), lane: Lane(0) });
        let pool = SharedPool::new(arena.chunks(sender).unwrap());
        std::array::from_fn(|number| {
            let channel = || arena.channel(ChannelId { sender, number: number as u16 }).unwrap();
            let chunks = Some(arena.chunks(sender).unwrap());
            (Outbox::new(channel(), pool.clone()), Inbox { chunks, ..Inbox::new(channel()) })
        })
    }

    /// The head holds the frame's number and the body's length, and the body is made of that number.
    fn push(outbox: &mut Outbox, length: u32) -> bool {
        let number = outbox.pushed();
        let head = |head: &mut [u8; SLOT_BYTES]| {
            head[..8].copy_from_slice([number, length].map(u32::to_ne_bytes).as_flattened());
            8
        };
        outbox.push((Label::default(), false), head, length, |body| body.fill(number as u8))
    }

    fn take(inbox: &mut Inbox) -> bool {
        let Some(Frame { head, body, .. }) = inbox.peek() else { return false };
        let [number, length] = [0, 1].map(|word| u32::from_ne_bytes(head.as_chunks().0[word]));
        assert_eq!(number, inbox.passed());
        assert!(body == vec![number as u8; length as usize]);
        inbox.pass();
        true
    }

    #[test]
    fn frames_of_all_sizes_cross_in_order_whoever_is_ahead() {
        let (mut channels, mut random) = (channels::<4>(), fastrand::Rng::with_seed(1));
        for _ in 0..6000 {
            let (outbox, inbox) = random.choice(&mut channels).unwrap();
            for _ in 0..random.choice([0, 1, 3, 700]).unwrap() {
                let length = random.choice([0, 8, 40, 41, 1000, 4097, u32::MAX]).unwrap();
                let promised = outbox.has_room();
                let length = length.min(outbox.longest_body());
                let reserved = random.bool() && outbox.reserve(length);
                assert!(push(outbox, length) || !promised && !reserved);
            }
            let most = random.choice([0, 1, 5, 1000]).unwrap();
            (0..most).take_while(|_| take(inbox)).count();
            inbox.release(true);
        }
        assert!(channels.iter().all(|(_, inbox)| inbox.passed() > 5000));
    }

    #[test]
    fn receivers_that_keep_the_whole_pool_stop_no_other() {
        let [(mut outbox, mut inbox), mut stopped @ ..] = channels::<4>();
        for (outbox, _) in &mut stopped {
            while push(outbox, LONGEST_BODY) {}
        }
        assert_eq!(outbox.longest_body(), OWN_BYTES);
        for _ in 0..100 {
            assert!(outbox.has_room() && push(&mut outbox, OWN_BYTES) && take(&mut inbox));
            inbox.release(true);
        }
        drop(stopped);
        assert_eq!(outbox.longest_body(), LONGEST_BODY);
    }
}
