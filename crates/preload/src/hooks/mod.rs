//! Wrappers round libc, which give a program the device's files.
//!
//! Paths are redirected into a tree of real files that the daemon keeps. A device file is a socket
//! from the daemon, marked in a table. Everything else passes straight through.
//!
//! A thread can be cancelled inside libc, so the frames that call on to it own nothing that needs
//! dropping. Work that does happens in [`shielded`], where nothing is a cancellation point.
#![allow(unsafe_code, clippy::missing_safety_doc)]

/// Makes `next::NAME()`, which gives the definition that ours hides.
macro_rules! next {
    ($($name:ident: fn($($parameter:ty),*) -> $result:ty;)*) => {$(
        pub fn $name() -> unsafe extern "C-unwind" fn($($parameter),*) -> $result {
            static SYMBOL: $crate::hooks::Next = $crate::hooks::Next::new(concat!(stringify!($name), "\0"));
            // `dlsym` takes a lock, so resolve while loading, unless a call comes even sooner.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static RESOLVE: extern "C" fn() = {
                extern "C" fn resolve() {
                    SYMBOL.address();
                }
                resolve
            };
            // SAFETY: libc defines the symbol with this signature, or the caller would not be
            // calling ours. A variadic function's first arguments are passed like fixed ones.
            unsafe { std::mem::transmute::<*mut libc::c_void, _>(SYMBOL.address()) }
        }
    )*};
}

mod closing;
mod descriptors;
mod device;
mod forecast;
mod line;
mod netlink;
mod next;
mod paths;
mod redirect;
mod status;
mod table;
mod ucma;
mod umad;

pub use {descriptors::read, paths::open};

use libc::{c_int, c_void};
use rustix::io::{Errno, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline]
    fn address(&self) -> *mut c_void {
        match self.address.load(Relaxed) {
            address if address.is_null() => self.resolve(),
            address => address,
        }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        extern "C" fn missing() -> isize {
            fail(Errno::NOSYS)
        }
        // SAFETY: the name ends in a zero byte. `dlerror` forgets a failure that was only ours.
        let address = unsafe {
            match libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) {
                address if address.is_null() => {
                    libc::dlerror();
                    missing as *mut c_void
                }
                address => address,
            }
        };
        self.address.store(address, Relaxed);
        address
    }
}

/// Sets `errno` and gives -1.
pub fn fail<T: From<i8>>(errno: Errno) -> T {
    // SAFETY: libc gives each thread its own `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    T::from(-1)
}

fn last_errno() -> Errno {
    // SAFETY: as in `fail`.
    Errno::from_raw_os_error(unsafe { *libc::__errno_location() })
}

fn errno_to_result(errno: c_int) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(errno)) }
}

/// Runs work that makes only raw system calls, and keeps a panic from crossing into C.
#[inline(never)]
fn shielded<T: Copy>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno::IO))
}
