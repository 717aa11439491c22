//! A run of bytes in a program's memory.

/// Bytes of the owner's memory that a key has been found to cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// 0 in the null region, which reads as zeros and swallows writes.
    pub address: u64,
    pub length: u32,
}

impl Span {
    /// The bytes at these offsets. Every part of the null region is at address 0.
    #[inline]
    pub fn part(self, offsets: std::ops::Range<u32>) -> Self {
        let address = if self.address == 0 { 0 } else { self.address + u64::from(offsets.start) };
        Self { address, length: offsets.len() as u32 }
    }
}
