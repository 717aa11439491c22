//! The frame of a subnet management packet (SMP), in InfiniBand's and Omni-Path's layouts.

use super::{Class, MAD_SIZE, MadHeader};
use crate::Lid;

/// The most hops that a directed route can have.
pub const MAX_HOPS: u8 = 63;
/// The room for an attribute in an InfiniBand SMP.
pub const DATA_SIZE: usize = 64;

const M_KEY: usize = 24;
const DIRECTED_LIDS: usize = 32;
const PATH_SIZE: usize = 64;

/// An SMP whose length has been checked, so that no method can panic.
pub struct Smp<Bytes> {
    bytes: Bytes,
    header: MadHeader,
}

impl<Bytes: AsRef<[u8]>> Smp<Bytes> {
    pub fn new(bytes: Bytes) -> Option<Self> {
        let smp = Self { header: *MadHeader::of(bytes.as_ref())?, bytes };
        let shortest = if smp.header.is_opa() { smp.data_offset() } else { MAD_SIZE };
        (smp.header.class.is_subnet() && smp.bytes.as_ref().len() >= shortest).then_some(smp)
    }

    pub fn m_key(&self) -> u64 {
        u64::from_be_bytes(self.field(M_KEY))
    }

    pub fn data_offset(&self) -> usize {
        match (self.header.is_opa(), self.header.class) {
            (false, _) => 64,
            (true, Class::SUBNET_DIRECTED) => 176,
            (true, _) => 32,
        }
    }

    /// The route of a directed SMP.
    pub fn route(&self) -> Option<DirectedRoute> {
        if self.header.class != Class::SUBNET_DIRECTED {
            return None;
        }
        let [slid, dlid] = [0, 1].map(|index| match self.header.is_opa() {
            true => Lid(u32::from_be_bytes(self.field(DIRECTED_LIDS + 4 * index))),
            false => Lid::from_short(u16::from_be_bytes(self.field(DIRECTED_LIDS + 2 * index))),
        });
        let [hop_pointer, hop_count] = self.header.class_specific;
        Some(DirectedRoute {
            hop_pointer,
            hop_count,
            slid,
            dlid,
            initial_path: self.field(self.paths_offset()),
            return_path: self.field(self.paths_offset() + PATH_SIZE),
        })
    }

    fn paths_offset(&self) -> usize {
        if self.header.is_opa() { 40 } else { 128 }
    }

    fn field<const SIZE: usize>(&self, offset: usize) -> [u8; SIZE] {
        let mut field = [0; SIZE];
        field.copy_from_slice(&self.bytes.as_ref()[offset..][..SIZE]);
        field
    }
}

impl Smp<&mut [u8]> {
    /// Stores what a directed SMP's travel changes: its hop pointer and return path.
    pub fn record_travel(&mut self, route: &DirectedRoute) {
        if self.header.class == Class::SUBNET_DIRECTED {
            let return_path = self.paths_offset() + PATH_SIZE;
            self.bytes[std::mem::offset_of!(MadHeader, class_specific)] = route.hop_pointer;
            self.bytes[return_path..][..PATH_SIZE].copy_from_slice(&route.return_path);
        }
    }
}

/// A route by port numbers, perhaps with a stretch by LID at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectedRoute {
    pub hop_pointer: u8,
    pub hop_count: u8,
    /// Permissive unless the route starts by LID.
    pub slid: Lid,
    /// Permissive unless the route ends by LID.
    pub dlid: Lid,
    /// The port by which each hop leaves, from index 1.
    pub initial_path: [u8; PATH_SIZE],
    /// The port by which each hop arrived, from index 1.
    pub return_path: [u8; PATH_SIZE],
}

impl DirectedRoute {
    /// Whether the SMP never leaves its sender's port.
    pub fn is_local(&self) -> bool {
        self.hop_count == 0 && self.slid == Lid::PERMISSIVE && self.dlid == Lid::PERMISSIVE
    }

    /// Whether a host can send a request along this route from `port`. As in Linux, one that
    /// starts by LID must do so from a LID of 16 bits.
    pub fn can_start_at(&self, port: u8) -> bool {
        self.hop_pointer == 0
            && (self.slid == Lid::PERMISSIVE || self.slid.0 <= 0xffff)
            && self.hop_count <= MAX_HOPS
            && (self.hop_count == 0 || self.slid != Lid::PERMISSIVE || self.initial_path[1] == port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_layouts_give_the_same_route() {
        let mut infiniband = [0; 256];
        infiniband[..8].copy_from_slice(b"\x01\x81\x01\x01\0\0\0\x02");
        infiniband[32..36].copy_from_slice(b"\x00\x07\xff\xff");
        infiniband[129..131].copy_from_slice(&[1, 5]);
        let mut opa = [0; 176];
        opa[..8].copy_from_slice(b"\x80\x81\x80\x01\0\0\0\x02");
        opa[32..43].copy_from_slice(b"\0\0\0\x07\xff\xff\xff\xff\0\x01\x05");

        let route = Smp::new(infiniband).unwrap().route().unwrap();
        assert_eq!((route.hop_count, route.slid, route.dlid), (2, Lid(7), Lid::PERMISSIVE));
        assert_eq!(route.initial_path[..4], [0, 1, 5, 0]);
        assert_eq!(Smp::new(opa).unwrap().route(), Some(route));
        assert!(Smp::new(&opa[..175]).is_none() && Smp::new(&infiniband[..255]).is_none());
    }
}
