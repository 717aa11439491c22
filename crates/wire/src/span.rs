//! A run of bytes in a program's memory.

/// Names a region's hold on its pages, by which they are found even if they have been unmapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pin(pub u32);

impl Pin {
    /// For memory that is simply at its address.
    pub const NONE: Self = Self(0);
    pub const COUNT: usize = 1 << 24;
}

/// Bytes of the owner's memory that a key has been found to cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// 0 in the null region, which reads as zeros and swallows writes.
    pub address: u64,
    pub length: u32,
    pub pin: Pin,
}

impl Span {
    #[inline]
    pub const fn unpinned(address: u64, length: u32) -> Self {
        Self { address, length, pin: Pin::NONE }
    }

    /// The bytes at these offsets. Every part of the null region is at address 0.
    #[inline]
    pub fn part(self, offsets: std::ops::Range<u32>) -> Self {
        let address = if self.address == 0 { 0 } else { self.address + u64::from(offsets.start) };
        Self { address, length: offsets.len() as u32, ..self }
    }

    /// The bytes at these offsets of several spans in a row.
    #[inline]
    pub fn parts(spans: &[Self], offsets: std::ops::Range<u32>) -> impl Iterator<Item = Self> {
        let starts = spans
            .iter()
            .scan(0, |next, span| Some((span, std::mem::replace(next, *next + span.length))));
        starts.filter_map(move |(span, start)| {
            let part = offsets.start.saturating_sub(start)
                ..offsets.end.saturating_sub(start).min(span.length);
            (!part.is_empty()).then(|| span.part(part))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_exactly_the_offsets_asked_for() {
        let spans =
            [(100, 3), (200, 0), (300, 4)].map(|(address, length)| Span::unpinned(address, length));
        let addresses = |span: Span| span.address..span.address + u64::from(span.length);
        let all: Vec<u64> = spans.into_iter().flat_map(addresses).collect();
        for (start, end) in (0..=7).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let found: Vec<u64> = Span::parts(&spans, start..end).flat_map(addresses).collect();
            assert_eq!(found, all[start as usize..end as usize]);
        }
    }
}
