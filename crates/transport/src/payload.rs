//! An arriving packet's data, which may still lie in its sender's memory.

use crate::{Device, Span};

/// Fetches data that a sender has lent instead of sending it.
pub trait Borrower {
    /// Scatters the sender's memory at `from` over `to`, which is as long in all. The last byte
    /// lands last. If this returns false, the packet counts as lost.
    fn fetch(&self, from: Span, to: &[Span]) -> bool;
}

#[derive(Clone, Copy)]
pub enum Payload<'a> {
    Carried(&'a [u8]),
    /// Only reliable sends and writes may be lent.
    Lent(Span, &'a dyn Borrower),
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub fn length(self) -> u32 {
        match self {
            Self::Carried(bytes) => bytes.len() as u32,
            Self::Lent(span, _) => span.length,
        }
    }

    /// The bytes that have come with the packet.
    #[inline(always)]
    pub fn carried(self) -> &'a [u8] {
        match self {
            Self::Carried(bytes) => bytes,
            Self::Lent(..) => &[],
        }
    }

    pub(crate) fn without_first(self, count: u32) -> Self {
        match self {
            Self::Carried(bytes) => Self::Carried(&bytes[count as usize..]),
            Self::Lent(span, borrower) => Self::Lent(span.part(count..span.length), borrower),
        }
    }

    /// Returns false if the data could not be had.
    #[inline(always)]
    pub(crate) fn place(self, spans: &[Span], device: &mut impl Device) -> bool {
        match self {
            Self::Carried(bytes) => {
                device.place(bytes, spans);
                true
            }
            Self::Lent(span, borrower) => borrower.fetch(span, spans),
        }
    }
}
