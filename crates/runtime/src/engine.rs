//! The engine thread, which does a lane's work whenever the program does not.
//!
//! It treats each lane in one of three ways, which peers see as the mailbox's [`Attention`]:
//!
//! * it **serves** the lane while there is work, and for a moment after;
//! * it **watches** it, one look a tick, while the program polls and so does the work itself;
//! * it lets it **sleep** until a peer or a deadline wakes it.

use crate::adapter::Adapter;
use crate::member::Member;
use crate::pulse::TICK;
use crate::{memory, notices};
use device::{Look, Result, Shard};
use os::thread::now;
use os::wait::{self, Taker};
use protocol::Lane;
use shm::Attention;
use std::time::Duration;

/// Waking costs more than this, so the engine waits this long for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(50);
/// Work that has come this often in quick succession is a stream.
const STREAM: u32 = 16;
/// Then the engine looks for more this often before it looks at anything else.
const LOOKS_IN_A_STREAM: u32 = 8;
/// While nobody else wants the CPU, it is offered only after this many looks in vain.
const LOOKS_PER_YIELD: u32 = 32;
/// Ticks go on for this long after the last activity, so that a busy program need not ask for them.
const QUIET_TICKS: u32 = 10;
/// A program that has left packets from the network waiting, perhaps to spin on its memory, is
/// doubted this long.
const DOUBT: Duration = Duration::from_millis(100);

/// Returns only if the device is broken.
pub fn run(adapter: &'static Adapter) -> Result {
    let (member, mut duties) = (adapter.host(), Vec::new());
    let (mut vain_looks, mut has_daemon) = (0, true);
    memory::steer_freely();
    loop {
        let rings = member.alarm.rings();
        notices::take_all(adapter)?;
        if member.alarm.daemon_has_gone() && std::mem::take(&mut has_daemon) {
            member.home.network.iter().for_each(|(_, socket)| os::udp::leave_port(socket));
            adapter.fail("the fabric's daemon has gone");
        }
        duties.extend(adapter.lanes().skip(duties.len()).map(|lane| Duty::new(adapter, lane)));
        let time = now();
        let outcome = duties
            .iter_mut()
            .try_fold(Outcome::Idle, |most, duty| Result::Ok(duty.attend(time)?.max(most)))?;
        vain_looks = if outcome == Outcome::Looked { vain_looks + 1 } else { 0 };
        if outcome == Outcome::Idle {
            sleep(adapter, &duties, rings);
        } else if vain_looks > if wait::last_taker() == Taker::Nobody { LOOKS_PER_YIELD } else { 0 }
        {
            wait::offer_cpu();
            vain_looks = 0;
        }
    }
}

fn sleep(adapter: &Adapter, duties: &[Duty], rings: u32) {
    if !adapter.has_steered_regions() {
        memory::steer_freely();
    }
    let (time, deadline) = (now(), duties.iter().filter_map(|duty| duty.next_look).min());
    // A device with a network has one lane.
    let listener = duties
        .first()
        .filter(|duty| duty.attention != Attention::Polled || time < duty.doubts_until);
    let timeout = deadline.map(|deadline| deadline.saturating_sub(time));
    if let (true, Some(duty)) =
        (adapter.host().alarm.wait(rings, timeout, listener.is_some()), listener)
    {
        adapter.host().mailbox(duty.lane).set_attention(Attention::Awake);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    /// The lane needs nothing until its next look, or a ring.
    Idle,
    Looked,
    Worked,
}

/// The engine's care for one lane.
struct Duty {
    adapter: &'static Adapter,
    lane: Lane,
    /// As the engine last left it.
    attention: Attention,
    /// While it is not served: when to look at it, unless woken before.
    next_look: Option<Duration>,
    /// While it is: when to stop, unless there is more work.
    serves_until: Duration,
    /// How many looks have found work, with no long gap between them.
    streak: u32,
    next_tick: Duration,
    quiet_ticks: u32,
    /// The count of the program's turns that the engine last saw, and when that was.
    turns_seen: (u32, Duration),
    /// When the program was last found to be polling.
    polled_at: Duration,
    /// Until then, packets from the network wake the engine even while the program polls.
    doubts_until: Duration,
}

impl Duty {
    fn new(adapter: &'static Adapter, lane: Lane) -> Self {
        Self {
            adapter,
            lane,
            attention: Attention::Asleep,
            next_look: None,
            serves_until: Duration::ZERO,
            streak: 0,
            next_tick: Duration::ZERO,
            quiet_ticks: 0,
            turns_seen: (0, Duration::ZERO),
            polled_at: Duration::ZERO,
            doubts_until: Duration::ZERO,
        }
    }

    fn attend(&mut self, time: Duration) -> Result<Outcome> {
        let (member, is_due) = (self.adapter.host(), self.next_look.is_some_and(|due| time >= due));
        match (self.attention, member.mailbox(self.lane).attention()) {
            (Attention::Awake | Attention::Busy, _) => {}
            (_, Attention::Awake | Attention::Busy) => self.take_over(time, LINGER),
            (Attention::Polled, Attention::Asleep) => self.take_over(time, Duration::ZERO),
            _ if !is_due => return Ok(Outcome::Idle),
            (_, Attention::Asleep) => self.begin_serving(time, Duration::ZERO),
            (_, Attention::Polled) if self.turns() != self.turns_seen.0 => {
                self.adapter.pulse(self.adapter.shard_of(self.lane)).ask_for_tick();
                self.watch(time);
                return Ok(Outcome::Idle);
            }
            (_, Attention::Polled) if member.alarm.glance() => {
                self.doubts_until = time + DOUBT;
                self.take_over(time, LINGER);
            }
            (_, Attention::Polled) => self.take_over(time, Duration::ZERO),
        }
        if time >= self.next_tick {
            // Constant traffic must not hide the daemon's end.
            member.alarm.glance();
        }
        let outcome = self.adapter.lock(self.lane)?.unattended(|shard| self.serve(shard, time));
        if self.adapter.is_contended(self.lane) && outcome != Outcome::Idle {
            wait::offer_cpu();
        }
        // A glance may have swallowed a ring, so the engine looks round once more before it sleeps.
        Ok(if member.has_network() && outcome == Outcome::Idle { Outcome::Worked } else { outcome })
    }

    /// Something may have happened that only the next few ticks will find.
    fn take_over(&mut self, time: Duration, linger: Duration) {
        // On a busy machine, a peer's ring tends to wake this thread on that peer's CPU. The
        // program's own is better, since the two never have work at once.
        let cpu = self.adapter.pulse(self.adapter.shard_of(self.lane)).program_cpu();
        if let Some(cpu) = cpu.filter(|_| wait::is_crowded(time) && time < self.polled_at + DOUBT) {
            memory::visit(cpu);
        }
        self.quiet_ticks = 0;
        self.begin_serving(time, linger);
    }

    fn begin_serving(&mut self, time: Duration, linger: Duration) {
        self.set_attention(Attention::Awake);
        self.serves_until = wait::end_of_lingering(time, linger);
        // A program whose CPU this thread has just taken cannot poll now, so look a little back.
        if time >= self.turns_seen.1 + 2 * TICK {
            self.turns_seen.0 = self.turns();
        }
    }

    fn serve(&mut self, shard: &mut Shard<Member>, time: Duration) -> Outcome {
        let (pulse, tick_is_due) = (self.adapter.pulse(shard.lane()), time >= self.next_tick);
        if pulse.turns() != self.turns_seen.0 && pulse.can_be_relied_on(shard) {
            self.set_attention(Attention::Polled);
            shard.set_ticking(true);
            shard.progress(Look::Thorough);
            if tick_is_due {
                pulse.ask_for_tick();
            }
            self.watch(time);
            return Outcome::Idle;
        }
        if tick_is_due {
            pulse.tick(shard, time);
            self.quiet_ticks = self.quiet_ticks.saturating_add(1);
            self.next_tick = time + pulse.tick_interval();
        }
        let looks = if self.attention == Attention::Busy { LOOKS_IN_A_STREAM } else { 1 };
        if (0..looks).any(|_| shard.progress(Look::Passing))
            || time >= self.serves_until && !self.fall_asleep(shard, time)
        {
            let was_close = self.serves_until > time + LINGER / 2;
            self.serves_until = wait::end_of_lingering(now(), LINGER);
            self.streak = if was_close { self.streak.saturating_add(1) } else { 0 };
            if self.streak == STREAM {
                self.set_attention(Attention::Busy);
            }
            return Outcome::Worked;
        }
        if self.attention == Attention::Busy && self.serves_until < time + LINGER / 2 {
            self.set_attention(Attention::Awake);
        }
        if self.attention == Attention::Asleep { Outcome::Idle } else { Outcome::Looked }
    }

    fn watch(&mut self, time: Duration) {
        (self.turns_seen, self.polled_at) = ((self.turns(), time), time);
        self.next_tick =
            time + self.adapter.pulse(self.adapter.shard_of(self.lane)).tick_interval();
        self.next_look = Some(self.next_tick);
    }

    /// Returns false if the last look finds work.
    fn fall_asleep(&mut self, shard: &mut Shard<Member>, time: Duration) -> bool {
        self.set_attention(Attention::Asleep);
        if shard.progress(Look::Thorough) {
            self.set_attention(Attention::Awake);
            return false;
        }
        if shard.take_wish_for_tick() {
            self.quiet_ticks = 0;
        }
        let is_ticking = self.quiet_ticks < QUIET_TICKS;
        shard.set_ticking(is_ticking);
        let deadline = shard.next_deadline().map(|deadline| deadline.max(self.next_tick));
        self.next_look = if is_ticking { Some(self.next_tick) } else { deadline };
        self.turns_seen = (self.turns(), time);
        true
    }

    fn set_attention(&mut self, attention: Attention) {
        if std::mem::replace(&mut self.attention, attention) == Attention::Busy {
            (self.streak, self.quiet_ticks) = (0, 0);
        }
        self.adapter.host().mailbox(self.lane).set_attention(attention);
    }

    fn turns(&self) -> u32 {
        self.adapter.pulse(self.adapter.shard_of(self.lane)).turns()
    }
}
