//! Formats whose fields do not keep to byte boundaries, each declared once as a table.

use crate::{Gid, Guid, PKey, Psn, QKey, Qpn};

/// Where a field lies. Bits count from the top of `byte`, as in the specification's tables.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub byte: usize,
    pub bit: usize,
    pub width: usize,
}

impl Span {
    /// The bytes that a number of up to 64 bits touches, and how many bits follow it in the last.
    fn extent(self) -> (std::ops::Range<usize>, usize) {
        let length = (self.bit + self.width).div_ceil(8);
        (self.byte..self.byte + length, length * 8 - self.bit - self.width)
    }

    fn mask(self) -> u128 {
        (1 << self.width) - 1
    }
}

pub(crate) trait Field {
    fn read(bytes: &[u8], span: Span) -> Self;
    /// The span's bits must be zero beforehand. A number too wide for it loses its top bits.
    fn write(&self, bytes: &mut [u8], span: Span);
}

impl Field for u64 {
    fn read(bytes: &[u8], span: Span) -> Self {
        let (range, shift) = span.extent();
        let word = bytes[range].iter().fold(0, |word, &byte| word << 8 | u128::from(byte));
        (word >> shift & span.mask()) as u64
    }

    fn write(&self, bytes: &mut [u8], span: Span) {
        let (range, shift) = span.extent();
        let word = (u128::from(*self) & span.mask()) << shift;
        for (byte, bits) in bytes[range].iter_mut().rev().zip(word.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

impl<const N: usize> Field for [u8; N] {
    fn read(bytes: &[u8], span: Span) -> Self {
        std::array::from_fn(|index| bytes[span.byte + index])
    }

    fn write(&self, bytes: &mut [u8], span: Span) {
        bytes[span.byte..][..N].copy_from_slice(self);
    }
}

/// Makes types into fields by converting them from and to a type that is one.
macro_rules! fields {
    ($($type:ty: $raw:ty = $from:expr, $to:expr;)*) => {$(
        impl $crate::layout::Field for $type {
            fn read(bytes: &[u8], span: $crate::layout::Span) -> Self {
                let from: fn($raw) -> Self = $from;
                from($crate::layout::Field::read(bytes, span))
            }

            fn write(&self, bytes: &mut [u8], span: $crate::layout::Span) {
                let to: fn(Self) -> $raw = $to;
                $crate::layout::Field::write(&to(*self), bytes, span);
            }
        }
    )*};
}

fields! {
    bool: u64 = |raw| raw != 0, u64::from;
    u8: u64 = |raw| raw as u8, u64::from;
    u16: u64 = |raw| raw as u16, u64::from;
    u32: u64 = |raw| raw as u32, u64::from;
    Qpn: u32 = Qpn::new, Qpn::get;
    Psn: u32 = Psn::new, Psn::get;
    QKey: u32 = QKey, |key| key.0;
    PKey: u16 = PKey, |key| key.0;
    Guid: u64 = Guid, |guid| guid.0;
    Gid: [u8; 16] = Gid, |gid| gid.0;
}

/// Declares a struct of `SIZE` bytes. Each field is `name: Type = (byte, bit, width in bits)`.
macro_rules! layout {
    ($(
        $(#[$attribute:meta])*
        pub struct $name:ident[$size:expr] {
            $($(#[$doc:meta])* $field:ident: $type:ty = ($byte:expr, $bit:expr, $width:expr),)*
        }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            pub fn parse(bytes: &[u8; $size]) -> Self {
                use $crate::layout::{Field, Span};
                Self {
                    $($field: Field::read(bytes, Span { byte: $byte, bit: $bit, width: $width }),)*
                }
            }

            pub fn emit(&self) -> [u8; $size] {
                use $crate::layout::{Field, Span};
                let mut bytes = [0; $size];
                $(self.$field.write(&mut bytes, Span { byte: $byte, bit: $bit, width: $width });)*
                bytes
            }
        }

        $(const _: () = assert!(usize::div_ceil($byte * 8 + $bit + $width, 8) <= $size);)*
    )*};
}

pub(crate) use {fields, layout};
