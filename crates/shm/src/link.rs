//! The memory that a pair of members shares: a ring in each direction, and what each is copying.
#![allow(unsafe_code)]

use super::ring::{Consumer, Frame, Label, Producer, Read, Ring, SLOT_BYTES};
use super::{JointCopy, Lease, Segment, Shareable};
use protocol::MemberId;
use rustix::fd::AsFd;
use rustix::io::Result;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

/// What a member shows its peer while it reaches into the peer's memory.
#[repr(C)]
pub struct Copying {
    pub lease: Lease,
    pub joint: JointCopy,
}

#[repr(C)]
struct Lane {
    copying: Copying,
    ring: Ring,
}

#[repr(C)]
struct LinkPage([Lane; 2]);

// SAFETY: it holds only atomics, and cells of plain numbers.
unsafe impl Shareable for LinkPage {}

/// A reference into a link's memory, which keeps that mapped.
pub struct Part<T> {
    part: NonNull<T>,
    _page: Arc<Segment<LinkPage>>,
}

// SAFETY: it stands for a `&T`.
unsafe impl<T: Sync> Send for Part<T> {}

impl<T> Part<T> {
    fn new(page: &Arc<Segment<LinkPage>>, lane: usize, part: fn(&Lane) -> &T) -> Self {
        Self { part: part(&page.0[lane]).into(), _page: Arc::clone(page) }
    }
}

impl<T> Deref for Part<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the part lies in the page, which `self` keeps mapped.
        unsafe { self.part.as_ref() }
    }
}

/// One member's view of a link.
pub struct LinkEnd {
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub ours: Part<Copying>,
    pub theirs: Part<Copying>,
}

impl LinkEnd {
    /// A member maps each link once. One that is linked to itself reads the lane that it writes.
    pub fn map(memfd: impl AsFd, own: MemberId, peer: MemberId) -> Result<Self> {
        let page = Arc::new(Segment::map(memfd)?);
        let lanes = [own > peer, peer > own].map(usize::from);
        let [outgoing, incoming] = lanes.map(|lane| Part::new(&page, lane, |lane| &lane.ring));
        let [ours, theirs] = lanes.map(|lane| Part::new(&page, lane, |lane| &lane.copying));
        Ok(Self {
            outbox: Outbox { ring: outgoing, producer: Producer::default() },
            inbox: Inbox { ring: incoming, consumer: Consumer::default() },
            ours,
            theirs,
        })
    }
}

pub struct Outbox {
    ring: Part<Ring>,
    producer: Producer,
}

impl Outbox {
    /// See [`Producer::push`].
    #[inline(always)]
    pub fn push(
        &mut self,
        label: Label,
        urgent: bool,
        head: impl FnOnce(&mut [u8; SLOT_BYTES]) -> usize,
        body: (u32, impl FnOnce(&mut [u8])),
    ) -> bool {
        // SAFETY: each lane has one sending member, which has one outbox for it.
        unsafe { self.producer.push(&self.ring, (label, urgent), head, body) }
    }

    pub fn can_take(&mut self, body_length: u32) -> bool {
        self.producer.can_take(&self.ring, body_length)
    }

    /// See [`Producer::await_consumer`].
    #[inline]
    pub fn await_consumer(&self) {
        self.producer.await_consumer(&self.ring);
    }

    #[inline]
    pub fn pushed(&self) -> u32 {
        self.producer.pushed()
    }

    #[inline]
    pub fn may_have_backlog(&self) -> bool {
        self.producer.may_have_backlog()
    }

    pub fn consumed(&mut self) -> u32 {
        self.producer.consumed(&self.ring)
    }
}

pub struct Inbox {
    ring: Part<Ring>,
    consumer: Consumer,
}

impl Inbox {
    #[inline(always)]
    pub fn has_frames(&self, count: u32) -> bool {
        self.consumer.has_frames(&self.ring, count)
    }

    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        self.consumer.is_awaited(&self.ring)
    }

    /// See [`Consumer::prefetch`].
    #[inline(always)]
    pub fn prefetch(&self, count: u32) {
        self.consumer.prefetch(&self.ring, count);
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Frame<'_>> {
        // SAFETY: each lane has one receiving member, which has one inbox for it.
        unsafe { self.consumer.peek(&self.ring) }
    }

    #[inline(always)]
    pub fn pass(&mut self, frame: Read) {
        self.consumer.pass(frame);
    }

    /// See [`Consumer::release`].
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        self.consumer.release(&self.ring)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::LONGEST_BODY;
    use os::memory::empty_memfd;

    fn length_of(frame: u32) -> u32 {
        [0, 8, 44, 45, 1000, 4097, LONGEST_BODY]
            [(frame.wrapping_mul(2_654_435_761) >> 16) as usize % 7]
    }

    #[test]
    fn frames_of_all_sizes_cross_in_order_whoever_is_ahead() {
        let memfd = empty_memfd("test").unwrap();
        let mut outbox = LinkEnd::map(&memfd, MemberId(1), MemberId(2)).unwrap().outbox;
        let mut inbox = LinkEnd::map(&memfd, MemberId(2), MemberId(1)).unwrap().inbox;
        let (mut sent, mut received) = (0u32, 0u32);
        for round in 0..3000 {
            for _ in 0..[1, 3, 700][round % 3] {
                let head = |head: &mut [u8; SLOT_BYTES]| {
                    head[..4].copy_from_slice(&sent.to_ne_bytes());
                    4
                };
                let body = (length_of(sent), |body: &mut [u8]| body.fill(sent as u8));
                let promised = outbox.can_take(length_of(sent));
                let taken = outbox.push(Label::default(), false, head, body);
                assert!(taken || !promised);
                sent += u32::from(taken);
            }
            for _ in 0..[2, 1000, 1, 5, 1000][round % 5] {
                let Some(frame) = inbox.peek() else { break };
                assert_eq!(frame.head, received.to_ne_bytes());
                assert!(frame.body == vec![received as u8; length_of(received) as usize]);
                inbox.pass(frame.finish());
                received += 1;
            }
            inbox.release();
        }
        assert!(sent > 10_000);
        assert_eq!(outbox.consumed(), sent);
    }
}
