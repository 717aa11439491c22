//! A process's pins, and all who copy by them.
//!
//! Making and ending a pin only queues it. Whoever next takes the lock brings the tree up to date,
//! so a program that unmaps nothing near its regions does not pay for one.

use crate::extents::{Id, Place, Stack};
use crate::forced::Forced;
use crate::gate::{Gate, Signal};
use crate::kernel::{self, Undisturbed};
use crate::tree::Tree;
use os::lock::lock;
use os::memory::{AddressSpace, whole_pages};
use rustix::io::Result;
use rustix::thread::{MembarrierCommand, membarrier};
use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use wire::Pin;

/// The bits of a pin's state.
const QUEUED: u8 = 1;
const IN_TREE: u8 = 2;
const DISPLACED: u8 = 4;
const ENDED: u8 = 8;
/// The extents of this many pins that have ended may lie unused.
const MOST_ENDED: u32 = 1024;

/// Another process, which copies to and from this one's addresses by itself.
pub trait Visitor: Send + Sync {
    /// Returns once a copy that it has begun can move no more bytes. This must not allocate.
    fn expel(&self);
}

#[derive(Default)]
struct Books {
    visitors: Vec<Arc<dyn Visitor>>,
    displaced: u32,
}

pub struct Pins {
    pub(crate) tree: Tree,
    /// Odd while the lock is held, and so the tree may be changing.
    version: AtomicU32,
    queue: Stack,
    /// No pin that is still to go into the tree lies below the first address, or above the second.
    bounds: [AtomicU64; 2],
    /// Roughly how many of those in the queue have ended.
    ended: AtomicU32,
    /// The first of a list, which nobody goes through.
    gates: Gate,
    has_barrier: bool,
    /// Pages may go, or be protected, without our keeping them.
    may_lose_pages: AtomicBool,
    /// Nobody else reads its file.
    pub(crate) space: AddressSpace,
    pub(crate) forced: Forced,
    books: Mutex<Books>,
}

impl Pins {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            tree: Tree::default(),
            version: 0.into(),
            queue: Stack::default(),
            bounds: [u64::MAX.into(), 0.into()],
            ended: 0.into(),
            gates: Gate::default(),
            has_barrier: membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(),
            may_lose_pages: false.into(),
            space: AddressSpace::open()?,
            forced: Forced::default(),
            books: Mutex::default(),
        })
    }

    pub(crate) fn add(&self, memory: Range<u64>) -> Result<Pin> {
        if self.ended.load(Relaxed) > MOST_ENDED {
            drop(self.lock());
        }
        let (pin, pages) = (self.tree.extents.allocate()?, whole_pages(memory));
        let first = &self.tree.extents[pin];
        first.origin.store(pages.start, Relaxed);
        first.set_range(pages.clone());
        first.set_place(Place::Program);
        first.pin.set(Some(pin));
        first.next.set(None);
        first.set_notice(None);
        first.state.store(QUEUED, Relaxed);
        self.queue.push(&self.tree.extents, pin);
        let [lowest, highest] = &self.bounds;
        if pages.start < lowest.load(SeqCst) || pages.end > highest.load(SeqCst) {
            lowest.fetch_min(pages.start, SeqCst);
            highest.fetch_max(pages.end, SeqCst);
        }
        Ok(pin)
    }

    /// Has `notice` say from now on whether the pin is displaced: 1 if so, and 0 if not.
    pub fn watch(&self, pin: Pin, notice: &'static AtomicU64) {
        notice.store(0, Relaxed);
        if pin != Pin::NONE {
            self.tree.extents[pin].set_notice(Some(notice));
            fence(SeqCst);
        }
        if self.is_displaced(pin) {
            notice.store(1, SeqCst);
        }
    }

    /// Frees whatever was kept aside for this pin alone. Nobody may copy by it any more.
    pub fn end(&self, pin: Pin) {
        if pin == Pin::NONE {
            return;
        }
        let before = self.tree.extents[pin].state.fetch_or(ENDED | QUEUED, SeqCst);
        if before & QUEUED == 0 {
            self.queue.push(&self.tree.extents, pin);
        }
        self.ended.store(self.ended.load(Relaxed).saturating_add(1), Relaxed);
        if before & DISPLACED != 0 {
            drop(self.lock());
        }
    }

    /// Whether some of its pages may be elsewhere than at first, or protected. That is for good.
    #[inline]
    pub fn is_displaced(&self, pin: Pin) -> bool {
        pin != Pin::NONE && self.tree.extents[pin].state.load(SeqCst) & DISPLACED != 0
    }

    /// Whether memory that has a pin must still be probed before it is touched.
    #[inline(always)]
    pub fn may_lose_pages(&self) -> bool {
        self.may_lose_pages.load(Relaxed)
    }

    pub(crate) fn note_loophole(&self) {
        self.may_lose_pages.store(true, Relaxed);
    }

    pub fn admit(&self, visitor: Arc<dyn Visitor>) {
        // The list grows outside the lock.
        let mut spare = Vec::new();
        loop {
            let mut locked = self.lock();
            let visitors = &mut locked.books.visitors;
            if visitors.len() < spare.capacity() {
                spare.append(visitors);
                std::mem::swap(visitors, &mut spare);
            }
            if visitors.len() < visitors.capacity() {
                return visitors.push(visitor);
            }
            let length = visitors.len();
            drop(locked);
            spare.reserve(2 * length + 1);
        }
    }

    pub fn dismiss(&self, visitor: &Arc<dyn Visitor>) {
        self.lock().books.visitors.retain(|other| !Arc::ptr_eq(other, visitor));
    }

    pub(crate) fn add_gate(&self, gate: &'static Gate) {
        let locked = self.lock();
        gate.set_signal(locked.resting_signal());
        let _ = self.gates().last().map(|last| last.next.set(gate));
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> {
        std::iter::successors(Some(&self.gates), |gate| gate.next.get().copied())
    }

    /// Takes no lock. If it says no, no pin that was made before has a page there.
    #[inline]
    pub(crate) fn may_be_in(&self, range: &Range<u64>) -> bool {
        if range.is_empty() {
            return false;
        }
        let [lowest, highest] = self.bounds.each_ref().map(|bound| bound.load(Acquire));
        let (is_settled, version) =
            (range.end <= lowest || highest <= range.start, self.version.load(Acquire));
        let is_clear = is_settled && version % 2 == 0 && self.tree.first_in(range).is_none();
        fence(Acquire);
        !is_clear || self.version.load(Relaxed) != version
    }

    pub(crate) fn lock(&self) -> Locked<'_> {
        let thread = Undisturbed::new();
        self.gates().for_each(|gate| gate.note_hook(true));
        let books = lock(&self.books);
        self.version.fetch_add(1, SeqCst);
        let mut locked = Locked { pins: self, books, has_stopped_copies: false, _thread: thread };
        locked.settle();
        locked
    }
}

/// The right to change extents. No signal handler runs on its thread.
pub struct Locked<'a> {
    pins: &'a Pins,
    books: MutexGuard<'a, Books>,
    has_stopped_copies: bool,
    _thread: Undisturbed,
}

impl Deref for Locked<'_> {
    type Target = Pins;

    fn deref(&self) -> &Pins {
        self.pins
    }
}

impl Locked<'_> {
    fn settle(&mut self) {
        let Pins { tree, queue, bounds: [lowest, highest], ended, .. } = self.pins;
        lowest.store(u64::MAX, SeqCst);
        highest.store(0, SeqCst);
        fence(SeqCst);
        ended.store(0, Relaxed);
        while let Some(pin) = queue.pop(&tree.extents) {
            let state =
                tree.extents[pin].state.update(SeqCst, SeqCst, |state| state & !QUEUED | IN_TREE);
            if state & ENDED == 0 {
                tree.insert(pin);
                continue;
            }
            let mut next = Some(pin);
            while let Some(id) = next {
                next = tree.extents[id].next.get();
                if state & IN_TREE != 0 {
                    self.release(id);
                }
                tree.extents.free(id);
            }
            self.books.displaced -= u32::from(state & DISPLACED != 0);
            if state & DISPLACED != 0 && !self.has_stopped_copies {
                self.gates().for_each(|gate| gate.set_signal(self.resting_signal()));
            }
        }
    }

    fn release(&self, id: Id) {
        let extent = &self.tree.extents[id];
        if extent.place() != Place::Lost {
            self.tree.remove(id);
        }
        if extent.place() == Place::Aside {
            self.tree.gaps(extent.range()).for_each(kernel::unmap_own);
        }
    }

    fn resting_signal(&self) -> Signal {
        if self.books.displaced == 0 && self.has_barrier {
            Signal::Straight
        } else {
            Signal::Detour
        }
    }

    /// Displaces the pins that have pages in these ranges, and stops all copies until the lock is
    /// let go. Returns false if one of theirs cannot stop, because a signal handler has interrupted it.
    pub fn stop_copies(&mut self, ranges: &[Range<u64>]) -> bool {
        let (pins, before) = (self.pins, self.books.displaced);
        for range in ranges {
            pins.tree.for_each_in(range, &mut |id| {
                let first = &pins.tree.extents[pins.tree.extents[id].pin.get().unwrap_or(id)];
                if first.state.fetch_or(DISPLACED, SeqCst) & DISPLACED == 0 {
                    self.books.displaced += 1;
                    first.notice().inspect(|notice| notice.store(1, SeqCst));
                }
            });
        }
        // A visitor may be waiting at a gate of its own, so ours must not close before it has left.
        if self.books.displaced > before {
            self.books.visitors.iter().for_each(|visitor| visitor.expel());
        }
        self.has_stopped_copies = true;
        pins.gates().for_each(|gate| gate.set_signal(Signal::Stop));
        fence(SeqCst);
        if pins.has_barrier && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A seccomp filter has come since. No store stays in a CPU's buffer for a long wait.
            os::wait::until(|is_long| is_long);
        }
        pins.gates().filter(|gate| !gate.clear(|pin| pins.is_displaced(pin))).count() == 0
    }

    /// Cuts the extents that lie partly in `range`. Copies must have stopped.
    pub fn cut_around(&self, range: &Range<u64>) -> Result<()> {
        let tree = &self.tree;
        for edge in [range.start, range.end] {
            let starts_before = |&id: &Id| tree.extents[id].range().start < edge;
            while let Some(id) =
                tree.first_in(&(edge..edge.saturating_add(1))).filter(starts_before)
            {
                let rest = tree.extents.allocate()?;
                let (front, back, whole) =
                    (&tree.extents[id], &tree.extents[rest], tree.extents[id].range());
                tree.remove(id);
                back.set_range(edge..whole.end);
                back.set_place(front.place());
                back.pin.set(front.pin.get());
                back.next.set(front.next.get());
                front.set_range(whole.start..edge);
                front.next.set(Some(rest));
                [id, rest].into_iter().for_each(|id| tree.insert(id));
            }
        }
        Ok(())
    }

    /// The pages in `range`, which has been cut around, have moved to a range apart from it that
    /// starts at `start`. They may be in another kind of place there.
    pub fn note_move(&self, range: &Range<u64>, start: u64, place: Option<Place>) {
        while let Some(id) = self.tree.first_in(range) {
            let (extent, moved) =
                (&self.tree.extents[id], |address| start + (address - range.start));
            self.tree.remove(id);
            extent.set_range(moved(extent.range().start)..moved(extent.range().end));
            extent.set_place(place.unwrap_or(extent.place()));
            if place != Some(Place::Lost) {
                self.tree.insert(id);
            }
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.has_stopped_copies {
            // A pin that has ended meanwhile did not know that it was about to be displaced.
            self.settle();
            self.gates().for_each(|gate| gate.set_signal(self.resting_signal()));
        }
        self.version.fetch_add(1, Release);
        self.gates().for_each(|gate| gate.note_hook(false));
    }
}
