//! Keeps copies away from pages that are being moved, at no cost in atomic instructions to a copy.
//!
//! A copier notes itself in its gate, and *then* reads the gate's signal. A mover sets the signal,
//! puts a memory barrier into every thread, and *then* looks who is inside.

use os::{thread, wait};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, compiler_fence, fence};
use wire::Pin;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Every pin's pages are where they were registered.
    Straight,
    /// A copier must look where they are.
    Detour,
    Stop,
}

/// One thread at a time goes through it.
#[repr(align(128))]
pub struct Gate {
    /// The thread that is inside, or 0.
    copier: AtomicUsize,
    /// Whose pages it copies, if those of only one pin.
    pin: AtomicU32,
    signal: AtomicU8,
    /// A signal handler has interrupted the copy, and has entered a hook.
    is_interrupted: AtomicBool,
    /// Its pages have been moved meanwhile.
    is_spoilt: AtomicBool,
    pub next: OnceLock<&'static Gate>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            copier: 0.into(),
            pin: 0.into(),
            signal: (Signal::Detour as u8).into(),
            is_interrupted: false.into(),
            is_spoilt: false.into(),
            next: OnceLock::new(),
        }
    }
}

/// The copier's side.
impl Gate {
    /// Returns whether the way is straight. If not, [`await_detour`](Self::await_detour) must follow.
    #[inline(always)]
    pub fn enter(&self, pin: Pin) -> bool {
        self.pin.store(pin.0, Relaxed);
        self.copier.store(thread::token(), Relaxed);
        compiler_fence(SeqCst);
        self.signal.load(Acquire) == Signal::Straight as u8
    }

    /// Returns once no page moves.
    pub fn await_detour(&self) {
        let is_stopped = || self.signal.load(Acquire) == Signal::Stop as u8;
        fence(SeqCst);
        while is_stopped() {
            self.copier.store(0, Release);
            wait::until(|_| !is_stopped());
            self.copier.store(thread::token(), Relaxed);
            fence(SeqCst);
        }
    }

    /// Returns false if the copy must be made again.
    #[inline(always)]
    pub fn leave(&self) -> bool {
        self.copier.store(0, Release);
        compiler_fence(SeqCst);
        !(self.is_spoilt.load(Relaxed) && self.is_spoilt.swap(false, Relaxed))
    }
}

/// The mover's side.
impl Gate {
    pub fn set_signal(&self, signal: Signal) {
        self.signal.store(signal as u8, Release);
    }

    /// If the calling thread is inside, it cannot leave while it is in a hook.
    pub fn note_hook(&self, is_in_hook: bool) {
        if self.copier.load(Relaxed) == thread::token() {
            self.is_interrupted.store(is_in_hook, Release);
        }
    }

    /// Waits for the copy that is under way. If that cannot end, and `is_moving` says yes to its pin,
    /// it is spoilt and this returns false.
    pub fn clear(&self, is_moving: impl Fn(Pin) -> bool) -> bool {
        wait::until(|_| self.copier.load(Acquire) == 0 || self.is_interrupted.load(Acquire));
        let pin = Pin(self.pin.load(Relaxed));
        let is_harmed = self.is_interrupted.load(Acquire) && (pin == Pin::NONE || is_moving(pin));
        self.is_spoilt.fetch_or(is_harmed, Relaxed);
        !is_harmed
    }
}
