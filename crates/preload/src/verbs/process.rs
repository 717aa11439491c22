//! What one process has: its adapter, and a session for each open context.
//!
//! A forked child starts with neither. It opens its own adapter when it needs one, adopts the
//! contexts that it goes on using, and never touches the parent's state, whose locks may be held.

use super::events::{self, EventQueue};
use super::object::Leftover;
use adapter::{Adapter, ProgramMemory, Result};
use slab::Slab;
use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use wire::LinkKind;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(null_mut());
static GENERATION: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Process {
    opening: Mutex<()>,
    adapter: OnceLock<&'static Adapter>,
    /// By the context's address. Events are delivered under this lock, inside the adapter's.
    pub sessions: Mutex<BTreeMap<usize, Arc<Session>>>,
    pub device_memory_in_use: AtomicU64,
}

pub struct Session {
    pub adapter: &'static Adapter,
    pub link: LinkKind,
    pub events: Arc<EventQueue>,
    pub objects: Mutex<Slab<Leftover>>,
}

/// How many forks lie between the first process and this one.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// A panic under one of our locks has been reported as a failed verb, and the program goes on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Process {
    pub fn current() -> &'static Self {
        static WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
        loop {
            // SAFETY: the pointer is null or leaked.
            if let Some(process) = unsafe { CURRENT.load(Acquire).as_ref() } {
                return process;
            }
            if !WATCHING_FORKS.swap(true, Relaxed) {
                // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
                unsafe { libc::pthread_atfork(None, None, Some(start_afresh)) };
            }
            let fresh = Box::into_raw(Box::default());
            let _ = CURRENT.compare_exchange(null_mut(), fresh, AcqRel, Acquire);
        }
    }

    pub fn open_adapter(&self) -> Option<&'static Adapter> {
        self.adapter.get().copied()
    }

    pub fn adapter(&'static self) -> Result<&'static Adapter> {
        let _alone = lock(&self.opening);
        if let Some(adapter) = self.adapter.get() {
            return Ok(adapter);
        }
        // SAFETY: every address that reaches the adapter is one that the program gave to a verb.
        let memory = unsafe { ProgramMemory::entrusted() };
        let adapter = Adapter::open(memory, move |event| events::deliver(self, event))?;
        Ok(self.adapter.get_or_init(|| adapter))
    }
}

extern "C" fn start_afresh() {
    GENERATION.fetch_add(1, Relaxed);
    os::kept::release_all();
    // SAFETY: the pointer is null or leaked.
    let parent = unsafe { CURRENT.swap(null_mut(), AcqRel).as_ref() };
    for socket in parent
        .and_then(|parent| parent.adapter.get())
        .into_iter()
        .flat_map(|adapter| adapter.sockets())
    {
        // SAFETY: nothing in this process will use the parent's adapter. Held open, its sockets
        // would hide the parent's death from the daemon.
        unsafe { rustix::io::close(socket) };
    }
}
