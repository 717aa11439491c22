//! Atomics that start as zeroed memory, as they do in a shared segment, and that loom watches.
//!
//! Loom's own atomics must be constructed, so each of these only names one from a pool.

use loom::sync::atomic::AtomicU64 as Watched;
pub use loom::sync::atomic::{Ordering, fence};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

thread_local! {
    // Loom runs all of a model's threads on one real thread.
    static POOL: RefCell<Vec<Rc<Watched>>> = const { RefCell::new(Vec::new()) };
    static USED: Cell<u32> = const { Cell::new(0) };
}

/// To be called at the start of each execution, with enough for all that it touches.
pub fn provide(count: usize) {
    POOL.set((0..count).map(|_| Rc::default()).collect());
    USED.set(0);
}

/// Loom takes `SeqCst` on an access for `AcqRel`. A fence restores the rest of its meaning.
fn fence_if_sequential(order: Ordering) {
    if order == Ordering::SeqCst {
        fence(order);
    }
}

pub trait Value: Copy + Into<u64> {
    fn from_word(word: u64) -> Self;
}

impl Value for u32 {
    fn from_word(word: u64) -> Self {
        word as u32
    }
}

impl Value for u64 {
    fn from_word(word: u64) -> Self {
        word
    }
}

pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;

pub struct Atomic<T> {
    /// Its place in the pool, counted from 1 at its first use.
    place: std::sync::atomic::AtomicU32,
    value: std::marker::PhantomData<T>,
}

impl<T: Value> Atomic<T> {
    fn watched(&self) -> Rc<Watched> {
        if self.place.load(Ordering::Relaxed) == 0 {
            USED.set(USED.get() + 1);
            self.place.store(USED.get(), Ordering::Relaxed);
        }
        POOL.with_borrow(|pool| pool[self.place.load(Ordering::Relaxed) as usize - 1].clone())
    }

    pub fn load(&self, order: Ordering) -> T {
        T::from_word(self.watched().load(order))
    }

    pub fn store(&self, value: T, order: Ordering) {
        self.watched().store(value.into(), order);
        fence_if_sequential(order);
    }

    pub fn swap(&self, value: T, order: Ordering) -> T {
        let before = self.watched().swap(value.into(), order);
        fence_if_sequential(order);
        T::from_word(before)
    }

    pub fn fetch_add(&self, value: T, order: Ordering) -> T {
        T::from_word(self.watched().fetch_add(value.into(), order))
    }

    pub fn fetch_or(&self, value: T, order: Ordering) -> T {
        T::from_word(self.watched().fetch_or(value.into(), order))
    }

    pub fn fetch_max(&self, value: T, order: Ordering) -> T {
        let before = self.watched().fetch_max(value.into(), order);
        fence_if_sequential(order);
        T::from_word(before)
    }

    pub fn compare_exchange(
        &self,
        old: T,
        new: T,
        ok: Ordering,
        not: Ordering,
    ) -> Result<u64, u64> {
        self.watched().compare_exchange(old.into(), new.into(), ok, not)
    }
}
