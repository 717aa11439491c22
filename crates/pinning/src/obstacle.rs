//! Why a hook cannot go in.

use rustix::io::Errno;
use std::ffi::CStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("the hooks are for x86-64 only")]
    Processor,
    #[error("the C library's {0:?} does not make its system call in the usual way")]
    Unfamiliar(&'static CStr),
    #[error("the C library lies too far from softhca's")]
    TooFar,
    #[error("the C library's code cannot be made writable: {0}")]
    Unwritable(Errno),
    #[error("the kernel lacks MADV_WIPEONFORK")]
    OldKernel,
}
