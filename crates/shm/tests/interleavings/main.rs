//! Loom runs the code that processes share through the interleavings, and the stale reads, that
//! the memory model allows. The source files are the product's own, over other atomics.
#![allow(unsafe_code)]

mod atomic;
#[allow(dead_code)]
#[path = "../../src/joint_copy.rs"]
mod joint_copy;
#[allow(dead_code)]
#[path = "../../src/lease.rs"]
mod lease;
#[allow(dead_code)]
#[path = "../../src/mailbox.rs"]
mod mailbox;
#[allow(dead_code)]
#[path = "../../src/record.rs"]
mod record;
#[allow(dead_code)]
#[path = "../../src/ring.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../../src/roster.rs"]
mod roster;

use joint_copy::JointCopy;
use lease::{Lease, Subject, Withdrawn};
use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};
use mailbox::{Attention, Mailbox};
use record::Record;
use ring::{Chunks, Consumer, LONGEST_BODY, Label, Pool, Producer, Ring, SLOT_BYTES};
use softhca_shm::{Arena, Segment, Shareable};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use wire::{Key, Qpn};

#[repr(C)]
struct Page {
    ring: Ring,
    chunks: Chunks,
    lease: Lease,
    joint: JointCopy,
    key: Record,
    mailbox: Mailbox,
}

// SAFETY: it holds only atomic integers, and cells of plain numbers.
unsafe impl Shareable for Page {}

struct Shared {
    page: Segment<Page>,
    pool: Pool,
    /// Loom cannot see plain memory, so each access to some is repeated on a cell that it can.
    shadows: RefCell<HashMap<*const u8, UnsafeCell<()>>>,
}

impl Shared {
    fn write(&self, bytes: &mut [u8], value: u32) {
        self.shadows.borrow_mut().entry(bytes.as_ptr()).or_default().with_mut(|_| ());
        bytes[..4].copy_from_slice(&value.to_ne_bytes());
    }

    fn read(&self, bytes: &[u8]) -> u32 {
        self.shadows.borrow()[&bytes.as_ptr()].with(|_| ());
        u32::from_ne_bytes(*bytes.first_chunk().unwrap())
    }

    /// Pushes a frame whose head and body start with its number.
    fn push(&self, producer: &mut Producer, length: u32) -> bool {
        let number = producer.pushed();
        let head = |head: &mut [u8; SLOT_BYTES]| {
            self.write(head, number);
            4
        };
        let body = (length, |body: &mut [u8]| self.write(body, number));
        // SAFETY: each model has one producer.
        unsafe {
            producer.push(
                (&self.page.ring, &self.page.chunks, &self.pool),
                (Label::default(), true),
                head,
                body.0,
                body.1,
            )
        }
    }

    /// Waits for the next frame, checks it, and gives its room back.
    fn take(&self, consumer: &mut Consumer, number: u32) {
        while !consumer.has_frames(&self.page.ring, 1) {
            yield_now();
        }
        // SAFETY: each model has one consumer.
        let frame = unsafe { consumer.peek(&self.page.ring, Some(&self.page.chunks)) }.unwrap();
        assert_eq!([self.read(frame.head), self.read(frame.body)], [number; 2]);
        consumer.pass();
        consumer.release(&self.page.ring, true);
    }
}

/// `atomics` is how many the model touches.
fn check(atomics: usize, model: impl Fn(Rc<Shared>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    (builder.max_branches, builder.preemption_bound) = (10_000, Some(3));
    builder.check(move || {
        atomic::provide(atomics);
        let page = Segment::map(Arena::create().unwrap(), 0).unwrap();
        model(Rc::new(Shared { page, pool: Pool::default(), shadows: RefCell::default() }));
    });
}

/// Has the producer push `count` frames while the consumer takes the first `count`.
fn race(shared: Rc<Shared>, mut producer: Producer, count: u32, length: u32) {
    let reader = shared.clone();
    let consumer = spawn(move || {
        let mut consumer = Consumer::default();
        (0..count).for_each(|number| reader.take(&mut consumer, number));
    });
    for _ in 0..count {
        while !shared.push(&mut producer, length) {
            yield_now();
        }
    }
    consumer.join().unwrap();
}

#[test]
fn frames_arrive_whole_and_in_order() {
    // The longest takes the same chunk again whenever the consumer has caught up.
    for length in [8, 1000, LONGEST_BODY] {
        check(8, move |shared| race(shared, Producer::default(), 3, length));
    }
}

#[test]
fn a_full_ring_reuses_only_what_has_been_read() {
    // The first runs out of slots, and the second out of chunks.
    for (length, atomics, count) in [(8, 600, 1), (LONGEST_BODY, 16, 2)] {
        check(atomics, move |shared| {
            let mut producer = Producer::default();
            while shared.push(&mut producer, length) {}
            race(shared, producer, count, length);
        });
    }
}

#[test]
fn a_consumer_that_goes_to_sleep_sees_the_frame_or_is_woken() {
    check(8, |shared| {
        shared.page.mailbox.set_attention(Attention::Awake);
        let sleeper = shared.clone();
        let saw_frame = spawn(move || {
            sleeper.page.mailbox.set_attention(Attention::Asleep);
            Consumer::default().has_frames(&sleeper.page.ring, 1)
        });
        assert!(shared.push(&mut Producer::default(), 8));
        let rang = shared.page.mailbox.claims_wake_up();
        assert!(saw_frame.join().unwrap() || rang);
    });
}

#[test]
fn a_sleeper_hears_of_each_new_sender_or_is_woken() {
    check(16, |shared| {
        shared.page.mailbox.set_attention(Attention::Awake);
        let senders = [1, 2].map(|word| {
            let shared = shared.clone();
            spawn(move || {
                let mailbox = &shared.page.mailbox;
                mailbox.post_news(mailbox.senders.add(word).unwrap());
                mailbox.claims_wake_up()
            })
        });
        let (mailbox, mut heard) = (&shared.page.mailbox, Vec::new());
        let mut look = || {
            if mailbox.has_news() {
                mailbox.take_news(|sender| heard.push(mailbox.senders.get(sender).unwrap()));
            }
        };
        mailbox.set_attention(Attention::Asleep);
        look();
        if senders.map(|sender| sender.join().unwrap()).contains(&true) {
            look();
        }
        heard.sort();
        assert_eq!(heard, [1, 2]);
    });
}

#[test]
fn a_record_is_never_read_half_changed() {
    check(8, |shared| {
        shared.page.key.publish(1, [1; _]);
        let owner = shared.clone();
        spawn(move || owner.page.key.publish(2, [2; _]));
        if let Some((stamp, words)) = shared.page.key.read() {
            assert_eq!(words, [stamp; Record::WORDS]);
        }
    });
}

#[test]
fn no_copy_goes_on_once_its_key_is_revoked() {
    check(12, |shared| {
        shared.page.key.publish(1, [1; _]);
        let memory = Rc::new(UnsafeCell::new(()));
        let (peer, target) = (shared.clone(), memory.clone());
        spawn(move || {
            let _held = peer.page.lease.take_for_mapped(Subject(Key(1), Qpn::new(2)));
            if peer.page.key.stamp() == 1 {
                target.with_mut(|_| ());
            }
        });
        shared.page.key.withdraw();
        let holding = shared.page.lease.revoke(Withdrawn::Key(Key(1)));
        while holding.is_some_and(|holding| !shared.page.lease.is_over(holding)) {
            yield_now();
        }
        memory.with_mut(|_| ());
    });
}

#[test]
fn a_copy_holds_up_no_other_key_or_qp() {
    check(12, |shared| {
        let _held = shared.page.lease.take_for_mapped(Subject(Key(1), Qpn::new(2)));
        for other in [Withdrawn::Key(Key(2)), Withdrawn::Qp(Qpn::new(1)), Withdrawn::Offer] {
            assert_eq!(shared.page.lease.revoke(other), None);
        }
    });
}

#[test]
fn each_piece_of_a_joint_copy_is_copied_once_and_on_its_own_terms() {
    check(12, |shared| {
        let copies = Rc::new([[(); 2]; 2].map(|pieces| pieces.map(|()| UnsafeCell::new(0))));
        let copy = {
            let copies = copies.clone();
            // SAFETY: loom fails the model if accesses race.
            move |offer: u64, piece: u16| unsafe {
                copies[offer as usize][usize::from(piece)].with_mut(|count| *count += 1);
            }
        };
        let (helper, helpers_copy) = (shared.clone(), copy.clone());
        spawn(move || {
            let joint = &helper.page.joint;
            let Some(open) = joint.open() else { return };
            let terms = joint.terms();
            if joint.take_last(open) {
                assert_eq!(terms, [terms[0]; _]);
                helpers_copy(terms[0], open.last());
                joint.finish_last(open);
            }
        });
        let joint = &shared.page.joint;
        for (offer, pieces) in (0..).zip(copies.iter()) {
            joint.offer([offer; _], 2);
            std::iter::from_fn(|| joint.take_first()).for_each(|piece| copy(offer, piece));
            let taken_from = joint.close();
            while joint.finished_from() != taken_from {
                yield_now();
            }
            // SAFETY: as above.
            assert!(pieces.iter().all(|count| count.with(|count| unsafe { *count }) == 1));
        }
    });
}

#[test]
fn an_owner_never_helps_under_a_key_that_it_has_revoked() {
    check(16, |shared| {
        shared.page.key.publish(1, [1; _]);
        let leader = shared.clone();
        spawn(move || {
            let revocations = leader.page.lease.revocations();
            if leader.page.key.stamp() == 1 {
                leader.page.joint.offer([revocations.into(); _], 2);
            }
        });
        shared.page.key.withdraw();
        shared.page.lease.revoke(Withdrawn::Key(Key(1)));
        if shared.page.joint.open().is_some() {
            assert_ne!(shared.page.joint.terms()[0], shared.page.lease.revocations().into());
        }
    });
}
