//! What one process has: its adapter, and a session for each open context.
//!
//! A forked child starts with neither. It opens its own adapter when it needs one, adopts the
//! contexts that it goes on using, and never touches the parent's state, whose locks may be held.

use super::events::Events;
use super::interruption::is_interrupting;
use super::object::Leftover;
use device::Result;
use os::lock::keep_from_forking;
use runtime::{Adapter, ProgramMemory};
use slab::Slab;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use wire::LinkKind;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(null_mut());
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local!(static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) });

#[derive(Default)]
pub struct Process {
    adapter: OnceLock<&'static Adapter>,
    /// By the context's address. Events are delivered under this lock, inside the adapter's.
    pub sessions: Mutex<BTreeMap<usize, Arc<Session>>>,
    pub device_memory_in_use: AtomicU64,
}

pub struct Session {
    /// Its context's address.
    pub context: usize,
    pub adapter: &'static Adapter,
    pub link: LinkKind,
    pub events: Arc<Events>,
    pub objects: Mutex<Slab<Leftover>>,
}

/// How many forks lie between the first process and this one.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

pub fn has_unpolled_completions() -> bool {
    Process::current().open_adapter().is_some_and(Adapter::has_unpolled_completions)
}

impl Process {
    pub fn current() -> &'static Self {
        loop {
            // SAFETY: the pointer is null or leaked.
            if let Some(process) = unsafe { CURRENT.load(Acquire).as_ref() } {
                return process;
            }
            let fresh = Box::into_raw(Box::default());
            let _ = CURRENT.compare_exchange(null_mut(), fresh, AcqRel, Acquire);
        }
    }

    pub fn open_adapter(&self) -> Option<&'static Adapter> {
        self.adapter.get().copied()
    }

    pub fn adapter(&'static self) -> Result<&'static Adapter> {
        // A child must know of every descriptor that it has to close.
        let _alone = keep_from_forking();
        if let Some(adapter) = self.adapter.get() {
            return Ok(adapter);
        }
        // SAFETY: every address that reaches the adapter is one that the program gave to a verb.
        let entrust = |pins| unsafe { ProgramMemory::entrusted(pins) };
        let adapter = runtime::open(entrust, self)?;
        Ok(self.adapter.get_or_init(|| adapter))
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_FORKS: extern "C" fn() = watch_forks;

extern "C" fn watch_forks() {
    // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(start_afresh)) };
}

extern "C" fn before_fork() {
    // The verb that a signal handler has interrupted may be holding the lock.
    if !is_interrupting() {
        FORKING.set(Some(ManuallyDrop::new(keep_from_forking())));
    }
}

extern "C" fn after_fork() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn start_afresh() {
    after_fork();
    GENERATION.fetch_add(1, Relaxed);
    os::kept::release_all();
    // SAFETY: the pointer is null or leaked.
    let parent = unsafe { CURRENT.swap(null_mut(), AcqRel).as_ref() };
    for descriptor in
        parent.and_then(Process::open_adapter).into_iter().flat_map(Adapter::descriptors)
    {
        // SAFETY: nothing in this process will use the parent's adapter.
        unsafe { rustix::io::close(descriptor) };
    }
}
