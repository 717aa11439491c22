//! Moves bytes that someone else may be changing, and that therefore never become a Rust slice.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Release;

#[inline(always)]
pub fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Copies the last byte last, because programs watch it to learn that the rest has come.
///
/// # Safety
/// Both ranges must be mapped.
#[inline(always)]
pub unsafe fn copy_in_order(from: *const u8, to: *mut u8, length: usize) {
    let Some(body) = length.checked_sub(1) else { return };
    // SAFETY: all of this lies within the two ranges.
    unsafe {
        let last = from.add(body).read();
        copy(from, to, body);
        AtomicU8::from_ptr(to.add(body)).store(last, Release);
    }
}

/// `memmove`, without the call for the shortest messages.
///
/// # Safety
/// Both ranges must be mapped.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    /// Copies from one to two `T`s' worth, as two moves that may overlap.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, length: usize) {
        let back = length - size_of::<T>();
        // SAFETY: both moves lie within the caller's ranges.
        unsafe {
            let pair =
                (from.cast::<T>().read_unaligned(), from.add(back).cast::<T>().read_unaligned());
            to.cast::<T>().write_unaligned(pair.0);
            to.add(back).cast::<T>().write_unaligned(pair.1);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match length {
            0 => {}
            4..8 => ends::<u32>(from, to, length),
            8..=16 => ends::<u64>(from, to, length),
            _ => ptr::copy(from, to, length),
        }
    }
}
