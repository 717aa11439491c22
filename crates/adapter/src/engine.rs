//! The engine thread, which does the device's work whenever the program does not.
//!
//! It is always in one of three states, which peers see as the board's [`Attention`]:
//!
//! * **serving** while there is work, and for a moment after;
//! * **watching**, one look a tick, while the program polls and so does the work itself;
//! * **sleeping** until the doorbell, a notice or a timer.

use crate::device::State;
use crate::direct::pace::Look;
use crate::{Adapter, Error, Event, Result};
use os::control::Connection;
use os::courtesy::{Courtesy, Taker};
use os::thread::now;
use protocol::Notice;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use shm::Attention;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(1);
/// Ticks stretch so that many timers take a bounded share of the time.
const TICK_PER_TIMER: Duration = Duration::from_micros(1);
/// Waking costs more than this, so the engine waits this long for more work before it sleeps.
const LINGER: Duration = Duration::from_micros(50);
/// While nobody else wants the CPU, it is offered only after this many looks in vain.
const LOOKS_PER_YIELD: u32 = 32;
/// Ticks go on for this long after the last activity, so that a busy program need not ask for them.
const QUIET_TICKS: u32 = 10;
/// How soon to try again for a link that could not be taken.
const LINK_RETRY: Duration = Duration::from_millis(20);
/// A program that has left packets waiting, perhaps to spin on its memory, is doubted this long.
const WARINESS: Duration = Duration::from_millis(100);

/// What the program's threads and the engine tell each other without the lock.
#[derive(Debug, Default)]
pub struct Pulse {
    /// Counts the program's polls. Only the lock's holder raises it.
    polls: AtomicU32,
    tick_due: AtomicBool,
}

impl Pulse {
    /// The program is doing the device's work. Returns whether it is to tick as well.
    #[inline(always)]
    pub fn note_poll(&self) -> bool {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        self.tick_due.load(Relaxed) && self.tick_due.swap(false, Relaxed)
    }
}

/// Returns once peers can tell that this member lives.
pub fn start(adapter: &'static Adapter, notices: Connection) -> Result {
    let mut engine = Engine {
        owes_links: false,
        polls_seen: (0, Duration::ZERO),
        adapter,
        notices: Some(notices),
        next_tick: now(),
        quiet_ticks: 0,
        wary_until: Duration::ZERO,
        crowded_until: Duration::ZERO,
        courtesy: Courtesy::default(),
    };
    let identity = &adapter.home.board.identity;
    os::thread::spawn_deaf("softhca", move || {
        identity.assume();
        os::thread::prefer_prompt_wake_ups();
        if catch_unwind(AssertUnwindSafe(|| engine.run())).is_err() {
            adapter.lock().fail("its engine thread hit a bug in softhca");
        }
    })
    .map_err(|error| {
        Error::new(Errno::AGAIN, format!("cannot start the engine thread: {error}"))
    })?;
    let mut patience = os::thread::Backoff::default();
    while identity.thread().is_none() {
        patience.wait();
    }
    Ok(())
}

struct Engine {
    adapter: &'static Adapter,
    /// Gone with the daemon.
    notices: Option<Connection>,
    next_tick: Duration,
    quiet_ticks: u32,
    /// Until then, packets from the network wake the engine even while the program polls.
    wary_until: Duration,
    /// Until then, the engine takes it that it shares its CPU with a thread that spins.
    crowded_until: Duration,
    courtesy: Courtesy,
    owes_links: bool,
    /// The count of the program's polls when the engine last began to wait, and when that was.
    polls_seen: (u32, Duration),
}

impl Engine {
    fn run(&mut self) {
        let mut linger = false;
        loop {
            linger = if self.serve(linger) { self.watch() } else { self.sleep() };
        }
    }

    /// Works until there is nothing to do. Returns true if the program has taken over.
    fn serve(&mut self, linger: bool) -> bool {
        let Adapter { home, pulse, .. } = self.adapter;
        home.board.set_attention(Attention::Awake);
        // A program whose CPU this thread has just taken cannot poll now, so look a little back.
        let (seen, then) = self.polls_seen;
        let polls = if now() < then + 2 * TICK { seen } else { pulse.polls.load(Relaxed) };
        let mut leave_at = if linger { self.end_of_lingering() } else { Duration::ZERO };
        let mut vain_looks = 0;
        loop {
            let time = now();
            let tick_due = time >= self.next_tick;
            if tick_due {
                self.wait(Some(Duration::ZERO), false);
            }
            let (worked, handed_over) = self.work(|engine, state| {
                let handed_over = pulse.polls.load(Relaxed) != polls
                    && state.polling.can_be_relied_on(&state.resources);
                if handed_over {
                    home.board.set_attention(Attention::Polled);
                    state.agenda.ticking = true;
                    engine.next_tick = time + tick_interval(state);
                    pulse.tick_due.fetch_or(tick_due, Relaxed);
                } else if tick_due {
                    engine.tick(state, time);
                }
                (
                    state.progress(if handed_over { Look::Thorough } else { Look::Passing }),
                    handed_over,
                )
            });
            vain_looks = if worked { 0 } else { vain_looks + 1 };
            if handed_over {
                return true;
            } else if worked {
                leave_at = self.end_of_lingering();
            } else if time >= leave_at {
                return false;
            }
            let patience =
                if self.courtesy.last_taker == Taker::Nobody { LOOKS_PER_YIELD } else { 0 };
            if vain_looks > patience || self.adapter.is_contended() {
                self.courtesy.offer_cpu();
                if self.courtesy.last_taker == Taker::Greedy && !worked {
                    self.crowded_until = now() + WARINESS;
                }
                vain_looks = 0;
            }
        }
    }

    /// Beside a thread that keeps its CPU, a yield costs a time slice; a sleeper gets it back at once.
    fn end_of_lingering(&self) -> Duration {
        Some(now())
            .filter(|&time| time >= self.crowded_until)
            .map_or(Duration::ZERO, |time| time + LINGER)
    }

    /// Keeps out of the way while the program polls. Returns whether the doorbell rang.
    fn watch(&mut self) -> bool {
        let Adapter { home, pulse, .. } = self.adapter;
        let interval = self.next_tick.saturating_sub(now()).max(TICK);
        loop {
            let polls = self.note_polls();
            let rang = self.wait(Some(interval), home.network.is_some() && now() < self.wary_until);
            let has_stopped = !rang && pulse.polls.load(Relaxed) == polls;
            if has_stopped && home.network.is_some() && self.wait(Some(Duration::ZERO), true) {
                self.wary_until = now() + WARINESS;
                return true;
            }
            if rang || has_stopped || home.board.attention() != Attention::Polled {
                // A frame pushed just now may have rung no bell; the next ticks will find it.
                self.quiet_ticks = 0;
                return rang;
            }
            pulse.tick_due.store(true, Relaxed);
        }
    }

    /// Returns whether there is likely to be work.
    fn sleep(&mut self) -> bool {
        self.adapter.home.board.set_attention(Attention::Asleep);
        let (worked, deadline) = self.work(|engine, state| {
            state.resources.placement.unsteer();
            let worked = state.progress(Look::Thorough);
            state.agenda.ticking = state.agenda.stirred || engine.quiet_ticks < QUIET_TICKS;
            let timer = state.agenda.deadline.map(|deadline| deadline.max(engine.next_tick));
            (worked, if state.agenda.ticking { Some(engine.next_tick) } else { timer })
        });
        self.note_polls();
        worked || self.wait(deadline.map(|deadline| deadline.saturating_sub(now())), true)
    }

    fn note_polls(&mut self) -> u32 {
        self.polls_seen = (self.adapter.pulse.polls.load(Relaxed), now());
        self.polls_seen.0
    }

    fn tick(&mut self, state: &mut State, time: Duration) {
        state.tick();
        let stirred = std::mem::take(&mut state.agenda.stirred);
        self.quiet_ticks = if stirred { 0 } else { self.quiet_ticks.saturating_add(1) };
        self.next_tick = time + tick_interval(state);
    }

    fn work<T>(&mut self, job: impl FnOnce(&mut Self, &mut State) -> T) -> T {
        let mut state = self.adapter.lock();
        state.resources.placement.on_engine = true;
        let result = job(self, &mut state);
        state.resources.placement.on_engine = false;
        self.owes_links = !state.paths.links.unanswered.is_empty() && state.fatal.is_none();
        result
    }

    /// Waits for the doorbell, a notice or, if asked, a packet from the network, and acts on
    /// notices. Returns whether the bell rang or a packet came.
    fn wait(&mut self, timeout: Option<Duration>, for_packets: bool) -> bool {
        let retry = self.owes_links.then_some(LINK_RETRY);
        let timeout = timeout.into_iter().chain(retry).min();
        let doorbell = &self.adapter.home.doorbell;
        let mut sources: smallvec::SmallVec<[PollFd; 3]> =
            smallvec::smallvec![PollFd::new(doorbell, PollFlags::IN)];
        sources.extend(self.notices.as_ref().map(|notices| PollFd::new(notices, PollFlags::IN)));
        // Once the daemon has gone the device has failed, and packets no longer matter.
        let network =
            self.adapter.home.network.as_ref().filter(|_| for_packets && self.notices.is_some());
        sources.extend(network.map(|(_, socket)| PollFd::new(socket, PollFlags::IN)));
        // Only a debugger can interrupt this, and then it is a spurious wake-up like any other.
        let _ = poll(&mut sources, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
        let [rang, noticed, arrived] = [0, 1, 2]
            .map(|index| sources.get(index).is_some_and(|source| !source.revents().is_empty()));
        drop(sources);
        if rang {
            doorbell.silence();
        }
        if noticed || retry.is_some() {
            self.work(Self::take_notices);
        }
        rang || arrived
    }

    fn take_notices(&mut self, state: &mut State) {
        for peer in state.paths.links.unanswered.clone() {
            state.paths.links.reach_member(peer, &state.paths.daemon);
        }
        while let Some(notices) = &self.notices {
            match notices.try_salvage() {
                Ok((Notice::Link(offer), descriptors)) => {
                    state.paths.links.accept(offer, descriptors);
                }
                Ok((Notice::Orders(orders), _)) => state.obey(orders),
                Ok((Notice::Departed(peer), _)) => {
                    state.paths.links.unanswered.retain(|&other| other != peer);
                    state.drop_link(peer);
                }
                Ok((Notice::Port { port, change }, _)) => {
                    (state.sink)(Event::Port { port, change })
                }
                Ok((Notice::Inspect, sockets)) => {
                    for socket in sockets {
                        // Whoever asked may have stopped waiting.
                        let _ = Connection::from(socket).try_send(&state.objects(), &[]);
                    }
                }
                Err(Errno::AGAIN) => break,
                Err(_) => {
                    // A forked child closes this descriptor by its number, so it must stay open.
                    std::mem::forget(self.notices.take());
                    if let Some((_, socket)) = &state.home.network {
                        os::udp::leave_port(socket);
                    }
                    state.fail("the fabric's daemon has gone");
                }
            }
        }
    }
}

fn tick_interval(state: &State) -> Duration {
    TICK.max(TICK_PER_TIMER * state.agenda.timers() as u32)
}
