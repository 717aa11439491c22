//! What the fuzz targets share.

use management::subnet::Subnet;
use management::topology::Topology;
use wire::{Lid, LinkKind};

/// The fuzzer's bytes, read as a series of choices.
///
/// Most targets start from a sound message and let the input change any of its bytes, so that
/// short inputs reach the states that take several right messages in a row.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn has_more(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn number(&mut self) -> usize {
        u16::from_le_bytes([self.byte(), self.byte()]).into()
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Overwrites a few runs of bytes.
    pub fn edit(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.byte() % 8 {
            let [offset, extent] = [self.byte(), self.byte()].map(usize::from);
            let start = (extent >> 7 << 8 | offset) % bytes.len().max(1);
            for byte in bytes.iter_mut().skip(start).take(1 + extent % 8) {
                *byte = self.byte();
            }
        }
    }

    /// Like [`Self::edit`], and sometimes changes the length too.
    pub fn mangle(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.byte() >= 0xe0 {
            bytes.resize(self.number() % 5000, 0);
        }
        self.edit(&mut bytes);
        bytes
    }

    /// Two hosts and two switches, of either kind, configured or not.
    pub fn subnet(&mut self) -> Subnet {
        let text = b"Hca 2 \"a\"\nHca 1 \"b\"\n\
                     Switch 17 \"left\" # enhanced port 0\n\
                     [1] \"a\"\n[2] \"right\"[2]\n[3] \"right\"[3]\n\
                     Switch 3 \"right\"\n[1] \"b\"";
        let (link, first_lid, configured) = self.choose(&[
            (LinkKind::InfiniBand, 1, true),
            (LinkKind::InfiniBand, 1, false),
            (LinkKind::OmniPath, 1, true),
            (LinkKind::OmniPath, 0x1_0001, true),
        ]);
        let mut topology = Topology::parse(text, link).unwrap();
        topology.assign_lids(Lid(first_lid)).unwrap();
        if configured { Subnet::self_managed(topology) } else { Subnet::new(topology) }
    }
}
