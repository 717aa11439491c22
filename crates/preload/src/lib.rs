//! The C boundary: libibverbs exports and libc wrappers.

mod hooks;
mod verbs;
