//! Management datagrams (MADs).

/// Declares structs of whole bytes, which lie in memory as they do on the wire.
macro_rules! overlays {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident $(<const $n:ident: usize>)? { $($fields:tt)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name $(<const $n: usize>)? { $($fields)* }
    )*};
}

mod header;
pub mod opa;
pub mod performance;
pub mod rmpp;
pub mod smp;
pub mod subnet;
pub mod umad;

pub use header::{Class, MAD_SIZE, MadHeader, Method, Status};
