//! Copies within this process.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU64};
use wire::Span;

/// The right to touch the memory that the program names in its verbs.
#[derive(Clone, Copy, Debug)]
pub struct ProgramMemory(());

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Copies the last byte last, because programs watch it to learn that the rest has come.
///
/// # Safety
/// Both ranges must be mapped.
#[inline(always)]
unsafe fn copy_in_order(from: *const u8, to: *mut u8, length: usize) {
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
unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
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

impl ProgramMemory {
    /// # Safety
    /// Every address that reaches this value's methods must be mapped, and be no part of a live
    /// Rust reference: it is one that the program has handed to a verb, or one in a [`View`].
    ///
    /// [`View`]: super::View
    pub const unsafe fn entrusted() -> Self {
        Self(())
    }

    /// Fills `bytes` from `spans`, which are as long in all.
    #[inline(always)]
    pub fn gather(self, spans: &[Span], mut bytes: &mut [u8]) {
        for span in spans {
            let (part, rest) = bytes.split_at_mut(span.length as usize);
            if span.address == 0 {
                part.fill(0);
            } else {
                // SAFETY: see `entrusted`; `part` is as long as the span.
                unsafe { copy(pointer(span.address), part.as_mut_ptr(), part.len()) };
            }
            bytes = rest;
        }
    }

    /// Spreads `bytes` over `spans`, which are as long in all.
    #[inline(always)]
    pub fn scatter(self, mut bytes: &[u8], spans: &[Span]) {
        for span in spans {
            let (part, rest) = bytes.split_at(span.length as usize);
            if span.address != 0 {
                // SAFETY: see `entrusted`; `part` is as long as the span.
                unsafe { copy_in_order(part.as_ptr(), pointer(span.address), part.len()) };
            }
            bytes = rest;
        }
    }

    #[inline]
    pub fn copy(self, from: u64, to: u64, length: u32) {
        // SAFETY: see `entrusted`.
        unsafe { copy_in_order(pointer(from), pointer(to), length as usize) };
    }

    /// Runs `change` on the aligned word at `address`.
    #[inline]
    pub fn with_word<T>(self, address: u64, change: impl FnOnce(&AtomicU64) -> T) -> T {
        assert!(address.is_multiple_of(8));
        // SAFETY: see `entrusted`; the word is aligned.
        change(unsafe { AtomicU64::from_ptr(pointer(address).cast()) })
    }
}
