//! A program that polls, or is about to sleep for an event, does the device's work itself.

use crate::adapter::Adapter;
use crate::member::Member;
use device::{CqHandle, Result, Shard};
use os::thread::now;
use os::wait::{self, Taker};
use protocol::Lane;
use shm::Attention;
use std::cell::Cell;
use std::time::Duration;
use transport::Completion;

/// A thread that polls in vain this often in a row has posted all that it can.
const POLLS_OF_A_WAIT: u32 = 8;
/// One vain poll in this many goes to another of the thread's shards.
const POLLS_PER_VISIT: u32 = 4;
/// Sleeping and being woken costs about this much, so an event is waited for this long first.
const SHORT_WAIT: Duration = Duration::from_micros(20);
/// After this many long waits in a row, only every so many-th is tried as a short one.
const LONG_WAITS: u32 = 8;

thread_local! {
    /// How many polls in a row have found nothing to do.
    static VAIN_POLLS: Cell<u32> = const { Cell::new(0) };
    /// How many waits for an event have found none in time, in a row.
    static FAILED_WAITS: Cell<u32> = const { Cell::new(0) };
}

/// One vain poll in this many offers the CPU to others.
#[inline(always)]
fn polls_per_yield() -> u32 {
    match wait::last_taker() {
        Taker::Nobody => 256,
        Taker::Polite => 1,
        Taker::Greedy => 4096,
    }
}

impl Adapter {
    /// Hands at most `wanted` completions, each with its timestamp, to `take`; returns how many.
    #[inline(always)]
    pub fn poll(
        &self,
        cq: &CqHandle,
        wanted: usize,
        take: impl FnMut(&Completion, u64),
    ) -> Result<usize> {
        let mut shard = self.lock_cq(cq)?;
        let pulse = self.pulse(shard.lane());
        let is_turn = pulse.note_poll() | (shard.unpolled(cq.id)? < wanted);
        let worked = is_turn && pulse.take_turn(&mut shard);
        let taken = shard.poll(cq.id, wanted, take);
        if taken > 0 || worked {
            VAIN_POLLS.set(0);
            return Ok(taken);
        }
        pulse.note_vain_poll();
        let count = VAIN_POLLS.get().wrapping_add(1);
        VAIN_POLLS.set(count);
        if count.is_multiple_of(POLLS_PER_VISIT) || wait::last_taker() == Taker::Polite {
            let lane = shard.lane();
            drop(shard);
            self.pause(lane, count)?;
        }
        Ok(0)
    }

    #[inline(never)]
    fn pause(&self, polled: Lane, vain_polls: u32) -> Result {
        let yields = vain_polls & (polls_per_yield() - 1) == 0 || self.is_contended(polled);
        if yields
            || vain_polls == POLLS_OF_A_WAIT
            || vain_polls > POLLS_OF_A_WAIT && self.lanes().len() > 1
        {
            for (_, port) in self.lock(polled)?.ports() {
                port.inner.await_answers();
                if yields {
                    port.inner.nudge_peers(now());
                }
            }
        }
        // What the thread waits for may depend on a queue that it is not polling just now.
        let lanes = self.lanes().len() as u32;
        let other = (lanes > 1)
            .then(|| Lane((vain_polls / POLLS_PER_VISIT % lanes) as u8))
            .filter(|&lane| self.shard_of(lane) != polled && self.is_mine(lane));
        if other.map_or(Ok(false), |lane| self.take_turn(lane))? {
            VAIN_POLLS.set(0);
        } else if yields {
            wait::pass_cpu_on();
        }
        Ok(())
    }

    /// Asks for one [`Event::Completion`](device::Event::Completion), once a completion is unpolled.
    pub fn arm(&self, cq: &CqHandle, solicited_only: bool) -> Result {
        let mut shard = self.lock_cq(cq)?;
        shard.arm(cq.id, solicited_only)?;
        let pulse = self.pulse(shard.lane());
        pulse.claim();
        if !pulse.has_brief_waiter() {
            self.leave_to_engine(&mut shard);
        }
        Ok(())
    }

    /// For a thread that is about to sleep until `has_event`: does its shards' work for a moment
    /// first, which spares an event that comes soon two wake-ups.
    pub fn wait_briefly(&self, has_event: impl Fn() -> bool) -> Result {
        let (failed, mine) =
            (FAILED_WAITS.get(), || self.lanes().filter(|&lane| self.is_mine(lane)));
        let is_worth_trying = failed < LONG_WAITS || failed.is_multiple_of(LONG_WAITS);
        let until = now() + SHORT_WAIT;
        while is_worth_trying && now() < until {
            let worked = mine()
                .try_fold(false, |worked, lane| Result::Ok(self.take_turn(lane)? | worked))?;
            if has_event() {
                FAILED_WAITS.set(0);
                mine().for_each(|lane| self.pulse(self.shard_of(lane)).note_brief_wait());
                return Ok(());
            } else if !worked {
                wait::offer_cpu();
            }
        }
        FAILED_WAITS.set(failed.wrapping_add(1));
        mine()
            .try_for_each(|lane| self.lock(lane).map(|mut shard| self.leave_to_engine(&mut shard)))
    }

    fn is_mine(&self, lane: Lane) -> bool {
        self.pulse(self.shard_of(lane)).is_mine()
    }

    #[inline(never)]
    fn take_turn(&self, lane: Lane) -> Result<bool> {
        let mut shard = self.lock(lane)?;
        Ok(self.pulse(shard.lane()).take_turn(&mut shard))
    }

    /// The program may be about to sleep, so peers must not count on its polls.
    fn leave_to_engine(&self, shard: &mut Shard<Member>) {
        self.pulse(shard.lane()).note_rest();
        let member = self.host();
        let was_polled = |lane| {
            let mailbox = member.mailbox(lane);
            mailbox.attention() == Attention::Polled
                && mailbox.shift_attention(Attention::Polled, Attention::Asleep)
        };
        if shard.ports().filter(|&(lane, _)| was_polled(lane)).count() > 0 {
            if member.has_network() {
                // Other hosts cannot ring, so the engine must start listening to the socket.
                member.alarm.ring();
            }
            shard.catch_up();
        }
    }
}
