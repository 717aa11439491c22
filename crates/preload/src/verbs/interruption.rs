//! Verbs that a signal handler calls while its thread is inside another verb.
//!
//! The interrupted verb may hold a lock, and cannot go on until the handler returns. So a verb that
//! clears up is postponed until the interrupted one ends, and any other is refused.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

struct Thread {
    is_in_verb: Cell<bool>,
    has_postponed: Cell<bool>,
}

thread_local! {
    static THREAD: Thread =
        const { Thread { is_in_verb: Cell::new(false), has_postponed: Cell::new(false) } };
    static POSTPONED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

pub fn is_interrupting() -> bool {
    THREAD.with(|thread| thread.is_in_verb.get())
}

/// Runs a verb, which must not unwind, unless it is interrupting another.
#[inline(always)]
pub fn run_alone<T>(verb: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: it has no destructor, so it lasts as long as the thread.
    let thread = unsafe { &*THREAD.with(std::ptr::from_ref) };
    if thread.is_in_verb.replace(true) {
        return None;
    }
    compiler_fence(SeqCst);
    let result = verb();
    compiler_fence(SeqCst);
    thread.is_in_verb.set(false);
    compiler_fence(SeqCst);
    if thread.has_postponed.get() {
        run_postponed();
    }
    Some(result)
}

pub fn postpone(verb: impl FnOnce() + 'static) {
    // A thread that is ending leaves its objects to the end of the process.
    if POSTPONED.try_with(|postponed| postponed.borrow_mut().push(Box::new(verb))).is_ok() {
        THREAD.with(|thread| thread.has_postponed.set(true));
    }
}

#[cold]
fn run_postponed() {
    THREAD.with(|thread| thread.has_postponed.set(false));
    POSTPONED.take().into_iter().for_each(|verb| verb());
}
