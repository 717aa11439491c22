//! The structs and constants of libibverbs, as rdma-core 65 lays them out, under their C names.
//!
//! Older releases have a part of the same layout. Everything here records its own shape, so
//! that a test can hold it against the installed headers.
#![forbid(unsafe_code)]
#![allow(non_camel_case_types, non_snake_case)]

#[macro_use]
pub mod layout;

mod attributes;
mod constants;
mod kernel;
mod objects;
mod work;

pub use {attributes::*, constants::*, kernel::*, objects::*, work::*};

pub const STRUCTS: [&[layout::Struct]; 4] =
    [attributes::LAYOUT, kernel::LAYOUT, objects::LAYOUT, work::LAYOUT];

/// A C string in an array.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<const N: usize>(pub [u8; N]);

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Text<N> {
    /// The parts, joined, must fit.
    pub const fn new(mut parts: &[&str]) -> Self {
        let mut array = [0; N];
        let mut free = array.as_mut_slice();
        while let [part, rest @ ..] = parts {
            let (filled, remainder) = free.split_at_mut(part.len());
            filled.copy_from_slice(part.as_bytes());
            (parts, free) = (rest, remainder);
        }
        assert!(!free.is_empty());
        Self(array)
    }
}
