//! Puts the hooks in, with a process's first pin, and keeps them there.
#![allow(unsafe_code)]

use crate::bytes::pointer;
use crate::kernel::{self, Call};
use crate::machine::{self, FUNCTIONS, IN_LIBC};
use crate::obstacle::Obstacle;
use crate::pins::Pins;
use crate::{bypass, calls};
use libc::{c_int, c_long};
use os::loader;
use rustix::fd::BorrowedFd;
use rustix::io::Result;
use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};
use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use wire::Pin;

/// Leads to the pins of this process, through a page that any kind of fork wipes.
static CURRENT: AtomicPtr<AtomicPtr<Pins>> = AtomicPtr::new(std::ptr::null_mut());
/// The address of each of the [`FUNCTIONS`], once it has been found.
static ENTRIES: [AtomicU64; FUNCTIONS.len()] = [const { AtomicU64::new(0) }; _];

/// A process's pins, with the hooks that keep them true. A forked child needs its own.
pub struct Pinning {
    pins: &'static Pins,
    /// How many objects had been loaded when the hooks were last seen to.
    loads: AtomicU64,
}

impl Pinning {
    /// It hooks nothing yet.
    pub fn new() -> Result<Self> {
        Ok(Self { pins: Box::leak(Box::new(Pins::new()?)), loads: 0.into() })
    }

    pub fn pins(&self) -> &'static Pins {
        self.pins
    }

    /// Keeps the pages of `memory` until the pin is [ended](Pins::end).
    pub fn pin(&self, memory: Range<u64>) -> Result<Pin> {
        let loads = loader::loads();
        if self.loads.load(Acquire) != loads {
            if install(self.pins).is_err() || bypass::is_possible() {
                self.pins.note_loophole();
            }
            self.loads.store(loads, Release);
        }
        self.pins.add(memory)
    }

    /// One that a forked child must close, since it gives access to this process's memory.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.pins.forced.descriptor()
    }
}

/// Whether the hooks can go in on this host.
pub fn check() -> Result<std::result::Result<(), Obstacle>> {
    // Unlike the library, a program is not loaded near libc.
    Ok(install(Pinning::new()?.pins).or_else(|obstacle| match obstacle {
        Obstacle::TooFar => Ok(()),
        _ => Err(obstacle),
    }))
}

fn install(pins: &'static Pins) -> std::result::Result<(), Obstacle> {
    let libraries = [Some(c"libc.so.6".to_owned()), loader::path_of("libucm.so")];
    for (index, (name, entry)) in FUNCTIONS.iter().zip(&ENTRIES).enumerate() {
        let found = libraries[usize::from(index >= IN_LIBC)]
            .as_ref()
            .and_then(|library| find(library, name));
        entry.store(found.unwrap_or(0), Relaxed);
    }
    let _alone = pins.lock();
    if current().is_none() {
        CURRENT.store(page_wiped_on_fork(pins).map_err(|_| Obstacle::OldKernel)?, Release);
    }
    divert_all()
}

/// Looks in the library itself, past whatever hides its functions. The library stays loaded.
fn find(library: &CStr, function: &CStr) -> Option<u64> {
    // SAFETY: nothing new is loaded. `dlerror` forgets a failure that was only ours.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let address =
            if handle.is_null() { handle } else { libc::dlsym(handle, function.as_ptr()) };
        libc::dlerror();
        (!address.is_null()).then(|| address.expose_provenance() as u64)
    }
}

fn page_wiped_on_fork(pins: &'static Pins) -> Result<*mut AtomicPtr<Pins>> {
    let page = pointer(kernel::reserve(0, 1)?);
    // SAFETY: the page is new, and ours for good.
    unsafe {
        mprotect(page.cast(), 1, MprotectFlags::READ | MprotectFlags::WRITE)?;
        madvise(page.cast(), 1, Advice::LinuxWipeOnFork)?;
        page.cast::<*const Pins>().write(pins);
    }
    Ok(page.cast())
}

#[inline]
fn current() -> Option<&'static Pins> {
    // SAFETY: both pointers are null or lead to something that is never freed.
    unsafe { CURRENT.load(Acquire).as_ref()?.load(Acquire).as_ref() }
}

/// Does all that it can, and gives the worst obstacle. The pins' lock must be held.
fn divert_all() -> std::result::Result<(), Obstacle> {
    let entries = ENTRIES.iter().map(|entry| entry.load(Relaxed)).enumerate();
    // SAFETY: these are the functions' addresses, and the lock keeps other threads out.
    let divert = |(index, entry)| unsafe { machine::divert(index, entry, handle) }.err();
    let obstacles = entries.filter(|&(_, entry)| entry != 0).filter_map(divert);
    obstacles.min_by_key(|&obstacle| obstacle == Obstacle::TooFar).map_or(Ok(()), Err)
}

unsafe extern "C" fn handle(registers: *mut [u64; 7]) -> bool {
    // SAFETY: a stub passes its own copy of the registers, which is laid out as a call.
    let call = unsafe { &mut *registers.cast::<Call>() };
    let Some(pins) = current() else { return false };
    let result = if ends_patching(call) {
        Some(mend_after(pins, call))
    } else {
        calls::intercept(pins, call)
    };
    result.map(|result| call.number = result).is_some()
}

/// Another library that takes its own hooks out leaves a function as it found it, perhaps without ours.
#[inline]
fn ends_patching(call: &Call) -> bool {
    let [start, length, rights, ..] = call.arguments;
    call.number == libc::SYS_mprotect
        && rights as c_int == libc::PROT_READ | libc::PROT_EXEC
        && ENTRIES.iter().any(|entry| entry.load(Relaxed).wrapping_sub(start) < length | 0xfff)
}

#[cold]
fn mend_after(pins: &Pins, call: &Call) -> c_long {
    let (result, _alone) = (call.make(), pins.lock());
    if divert_all().is_err() {
        pins.note_loophole();
    }
    result
}
