//! The 40 bytes of network header that open a datagram's receive buffer.

use crate::Gid;
use std::net::IpAddr;

pub const LENGTH: usize = 40;

const NEXT_HEADER_BTH: u8 = 0x1b;
const PROTOCOL_UDP: u8 = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    pub sgid: Gid,
    pub dgid: Gid,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    /// Bytes from the BTH to the end of the ICRC.
    pub transport_length: u16,
}

impl Grh {
    /// As on InfiniBand.
    pub fn to_bytes(&self) -> [u8; LENGTH] {
        self.version_6(NEXT_HEADER_BTH, self.transport_length)
    }

    /// As on RoCEv2: the IPv6 header, or 20 zeros and the IPv4 header.
    pub fn to_ip_bytes(&self) -> [u8; LENGTH] {
        let udp_length = self.transport_length + 8;
        let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.sgid.to_ip(), self.dgid.to_ip())
        else {
            return self.version_6(PROTOCOL_UDP, udp_length);
        };
        let mut bytes = [0; LENGTH];
        let header = &mut bytes[20..];
        header[..2].copy_from_slice(&[0x45, self.traffic_class]);
        header[2..4].copy_from_slice(&(udp_length + 20).to_be_bytes());
        header[6..10].copy_from_slice(&[0x40, 0, self.hop_limit, PROTOCOL_UDP]);
        header[12..16].copy_from_slice(&source.octets());
        header[16..].copy_from_slice(&destination.octets());
        let checksum = internet_checksum(header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }

    /// Reads any of the three forms.
    pub fn parse(bytes: &[u8; LENGTH]) -> Option<Self> {
        let short = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        // Hardware leaves the 20 bytes before an IPv4 header undefined.
        if bytes[20] == 0x45 && (bytes[0] >> 4 != 6 || internet_checksum(&bytes[20..]) == 0) {
            let gid = |at: usize| Some(IpAddr::from(*bytes[at..].first_chunk::<4>()?).into());
            return Some(Self {
                sgid: gid(32)?,
                dgid: gid(36)?,
                traffic_class: bytes[21],
                flow_label: 0,
                hop_limit: bytes[28],
                transport_length: short(22).saturating_sub(28),
            });
        }
        let first = u32::from_be_bytes(*bytes.first_chunk()?);
        let udp_header = match (first >> 28, bytes[6]) {
            (6, NEXT_HEADER_BTH) => 0,
            (6, PROTOCOL_UDP) => 8,
            _ => return None,
        };
        Some(Self {
            sgid: Gid(*bytes[8..].first_chunk()?),
            dgid: Gid(*bytes.last_chunk()?),
            traffic_class: (first >> 20) as u8,
            flow_label: first & 0xf_ffff,
            hop_limit: bytes[7],
            transport_length: short(4).saturating_sub(udp_header),
        })
    }

    fn version_6(&self, next_header: u8, length: u16) -> [u8; LENGTH] {
        let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
        let mut bytes = [0; LENGTH];
        bytes[..4].copy_from_slice(&first.to_be_bytes());
        bytes[4..6].copy_from_slice(&length.to_be_bytes());
        bytes[6..8].copy_from_slice(&[next_header, self.hop_limit]);
        bytes[8..24].copy_from_slice(&self.sgid.0);
        bytes[24..].copy_from_slice(&self.dgid.0);
        bytes
    }
}

/// RFC 1071's checksum, over whole 16-bit words.
pub fn internet_checksum(bytes: &[u8]) -> u16 {
    let sum: u32 =
        bytes.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back() {
        for (addresses, flow_label) in
            [(["192.0.2.1", "192.0.2.2"], 0), (["fe80::1", "fe80::2"], 7)]
        {
            let [sgid, dgid] = addresses.map(|ip| ip.parse::<IpAddr>().unwrap().into());
            let grh = Grh {
                sgid,
                dgid,
                traffic_class: 3,
                flow_label,
                hop_limit: 64,
                transport_length: 99,
            };
            assert_eq!(Grh::parse(&grh.to_bytes()), Some(grh));
            assert_eq!(Grh::parse(&grh.to_ip_bytes()), Some(grh));
        }
        assert_eq!(Grh::parse(&[0; LENGTH]), None);
    }

    #[test]
    fn an_ipv4_header_fills_the_second_half() {
        let grh = Grh {
            sgid: IpAddr::from([192, 168, 0, 1]).into(),
            dgid: IpAddr::from([192, 168, 0, 199]).into(),
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
            transport_length: 87,
        };
        let bytes = grh.to_ip_bytes();
        assert_eq!(bytes[..20], [0; 20]);
        assert_eq!(
            bytes[20..],
            *b"\x45\0\0\x73\0\0\x40\0\x40\x11\xb8\x61\xc0\xa8\0\x01\xc0\xa8\0\xc7"
        );
    }
}
