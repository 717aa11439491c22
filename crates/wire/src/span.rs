//! A run of bytes in a program's memory.

/// Bytes of the owner's memory that a key has been found to cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// 0 in the null region, which reads as zeros and swallows writes.
    pub address: u64,
    pub length: u32,
}
