//! RoCEv2: what the IP and UDP headers say, and the ICRC that covers them.

use crate::grh::Grh;
use crate::packet::Header;
use crate::{Counter, Gid, Mtu, Qpn};
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

pub const UDP_PORT: u16 = 4791;
pub const FIRST_SOURCE_PORT: u16 = 0xc000;
pub const BTH_LENGTH: usize = 12;
pub const ICRC_LENGTH: usize = 4;
/// The longest UDP payload that is a packet.
pub const LONGEST_PACKET: usize = Header::MAX_LENGTH + Mtu::B4096.bytes() as usize + ICRC_LENGTH;
const UDP_LENGTH: usize = 8;
const IPV6_LENGTH: usize = 40;

/// How long to pause before asking again whether a next hop has answered.
pub fn pause_in_search(waited: Duration) -> Duration {
    (waited / 2).clamp(Duration::from_micros(100), Duration::from_millis(50))
}

/// The largest path MTU whose every packet fits in an interface's MTU.
pub fn mtu_within(interface_mtu: u32) -> Option<Mtu> {
    const HEADERS: usize = IPV6_LENGTH + UDP_LENGTH + Header::MAX_LENGTH + ICRC_LENGTH;
    Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() + HEADERS as u32 <= interface_mtu)
}

/// The source port of a flow, as Linux chooses it. Without a label, both ends get the same.
pub fn source_port(flow_label: u32, local: Qpn, remote: Qpn) -> u16 {
    let product = u64::from(local.get()) * u64::from(remote.get());
    let label = match flow_label & 0xf_ffff {
        0 => (product ^ product >> 20 ^ product >> 40) as u32 & 0xf_ffff,
        label => label,
    };
    FIRST_SOURCE_PORT | (label & 0x3fff ^ label >> 14) as u16
}

/// The fields of the IP and UDP headers that are not the same for all packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub source: Gid,
    pub destination: Gid,
    pub source_port: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Only IPv6 carries it.
    pub flow_label: u32,
}

impl Envelope {
    pub fn is_ipv4(&self) -> bool {
        self.source.to_ip().is_ipv4() && self.destination.to_ip().is_ipv4()
    }

    /// The network header of a packet that is `length` bytes long, from its BTH to its ICRC.
    pub fn grh(&self, length: usize) -> Grh {
        Grh {
            sgid: self.source,
            dgid: self.destination,
            traffic_class: self.traffic_class,
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
            transport_length: length as u16,
        }
    }

    /// Writes the ICRC into the last four bytes of `packet`, which begins with a BTH.
    ///
    /// `identification` is that of the IPv4 header.
    #[inline]
    pub fn seal(&self, identification: u16, packet: &mut [u8]) {
        let (body, icrc) = packet.split_last_chunk_mut().expect("room for the ICRC");
        *icrc = self.icrc(identification, body).to_le_bytes();
    }

    /// Checks a packet from the network, and gives its IPv4 identification, its headers and
    /// where its payload is; or the counter for dropping it.
    #[inline]
    pub fn parse(&self, guess: u16, packet: &[u8]) -> Result<(u16, Header, Range<usize>), Counter> {
        if !(BTH_LENGTH + ICRC_LENGTH..=LONGEST_PACKET).contains(&packet.len()) {
            return Err(Counter::Malformed);
        }
        let (identification, body) = self.open(guess, packet).ok_or(Counter::BadIcrc)?;
        let (header, rest) = Header::parse(body).map_err(|_| Counter::Malformed)?;
        let length = rest.len().checked_sub(header.padding.into()).ok_or(Counter::Malformed)?;
        let start = body.len() - rest.len();
        Ok((identification, header, start..start + length))
    }

    /// If `packet` is intact, its IPv4 identification and the bytes before its ICRC.
    ///
    /// A socket does not show the identification. Unless it is `guess`, it is solved for, which
    /// leaves 16 of the ICRC's bits as the check.
    #[inline]
    fn open<'a>(&self, guess: u16, packet: &'a [u8]) -> Option<(u16, &'a [u8])> {
        let (body, icrc) = packet.split_last_chunk()?;
        match self.icrc(guess, body) ^ u32::from_le_bytes(*icrc) {
            0 => Some((guess, body)),
            difference if self.is_ipv4() => {
                let error = multiply(difference, REWIND[AFTER_IDENTIFICATION + body.len()]);
                Some((guess ^ u16::try_from(error).ok()?.swap_bytes(), body))
            }
            _ => None,
        }
    }

    /// Fields that a router may change count as all ones, as do eight bytes in place of an LRH.
    #[inline]
    fn icrc(&self, identification: u16, body: &[u8]) -> u32 {
        let udp_length = (UDP_LENGTH + body.len() + ICRC_LENGTH) as u16;
        let mut front = [0xff; 8 + IPV6_LENGTH + UDP_LENGTH + BTH_LENGTH];
        let start = match (self.source.to_ip(), self.destination.to_ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = &mut front[28..48];
                ip[0] = 0x45;
                ip[2..4].copy_from_slice(&(udp_length + 20).to_be_bytes());
                ip[4..6].copy_from_slice(&identification.to_be_bytes());
                (ip[6], ip[7], ip[9]) = (0x40, 0, 17);
                ip[12..16].copy_from_slice(&source.octets());
                ip[16..].copy_from_slice(&destination.octets());
                20
            }
            _ => {
                let ip = &mut front[8..48];
                (ip[0], ip[6]) = (0x6f, 17);
                ip[4..6].copy_from_slice(&udp_length.to_be_bytes());
                ip[8..24].copy_from_slice(&self.source.0);
                ip[24..].copy_from_slice(&self.destination.0);
                0
            }
        };
        front[48..54].copy_from_slice(&self.udp_header(udp_length)[..6]);
        front[56..].copy_from_slice(&body[..BTH_LENGTH]);
        front[60] = 0xff;
        let mut crc = crc32fast::Hasher::new();
        crc.update(&front[start..]);
        crc.update(&body[BTH_LENGTH..]);
        crc.finalize()
    }

    /// With no checksum.
    #[inline]
    pub(crate) fn udp_header(&self, udp_length: u16) -> [u8; UDP_LENGTH] {
        let [source, destination, length] = [self.source_port, UDP_PORT, udp_length].map(u64::from);
        (source << 48 | destination << 32 | length << 16).to_be_bytes()
    }
}

/// Bytes from the IPv4 identification to the BTH.
const AFTER_IDENTIFICATION: usize = 16 + UDP_LENGTH;
/// CRC-32's polynomial. As in the CRC, a word's top bit is the coefficient of x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// x^(-8n) modulo the polynomial: multiplying by it undoes a CRC's passage over n zero bytes.
static REWIND: [u32; AFTER_IDENTIFICATION + LONGEST_PACKET] = {
    let mut powers = [0; _];
    let (mut power, mut bit) = (1 << 31, 0);
    while bit < 8 * powers.len() {
        if bit % 8 == 0 {
            powers[bit / 8] = power;
        }
        power = if power >> 31 != 0 { (power ^ POLYNOMIAL) << 1 | 1 } else { power << 1 };
        bit += 1;
    }
    powers
};

fn multiply(one: u32, mut other: u32) -> u32 {
    let mut product = 0;
    for bit in (0..32).rev() {
        product ^= other * (one >> bit & 1);
        other = other >> 1 ^ (POLYNOMIAL * (other & 1));
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    const PING: &[u8] = b"\x04\x00\xff\xff\x00\x00\x00\x12\x80\x00\x00\x01ping";

    fn envelope(source: &str, destination: &str) -> Envelope {
        let [source, destination] =
            [source, destination].map(|ip| ip.parse::<IpAddr>().unwrap().into());
        Envelope { source, destination, source_port: 49458, hop_limit: 9, ..Envelope::default() }
    }

    fn sealed(envelope: &Envelope, identification: u16, body: &[u8]) -> Vec<u8> {
        let mut packet = [body, &[0; ICRC_LENGTH]].concat();
        envelope.seal(identification, &mut packet);
        packet
    }

    #[test]
    fn icrcs_match_scapys() {
        let (v4, v6) = (envelope("192.0.2.1", "192.0.2.2"), envelope("2001:db8::1", "2001:db8::2"));
        assert_eq!(sealed(&v4, 0, PING)[16..], *b"\xd4\x75\x8f\x7f");
        assert_eq!(sealed(&v4, 1, PING)[16..], *b"\x7d\x7e\x06\x31");
        assert_eq!(sealed(&v6, 0, PING)[16..], *b"\x20\x7a\xb8\x92");
    }

    #[test]
    fn any_identification_is_solved_for_at_any_length() {
        let v4 = envelope("192.0.2.1", "192.0.2.2");
        for length in [BTH_LENGTH, 13, 1040, LONGEST_PACKET - ICRC_LENGTH] {
            let body: Vec<u8> = (0..length).map(|index| (index * 7) as u8).collect();
            for identification in [0, 1, 0x1234, 0xffff] {
                let packet = sealed(&v4, identification, &body);
                assert_eq!(v4.open(3, &packet), Some((identification, &body[..])));
            }
        }
    }

    #[test]
    fn a_changed_bit_is_noticed_unless_routers_may_change_it() {
        for envelope in [envelope("192.0.2.1", "192.0.2.2"), envelope("fe80::1", "fe80::2")] {
            let packet = sealed(&envelope, 0, PING);
            for bit in 0..8 * packet.len() {
                let mut changed = packet.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(envelope.open(0, &changed).is_some(), bit / 8 == 4, "bit {bit}");
            }
            assert!((0..packet.len()).all(|length| envelope.parse(0, &packet[..length]).is_err()));
            assert_eq!(envelope.parse(0, &[0; LONGEST_PACKET + 1]), Err(Counter::Malformed));
        }
    }

    #[test]
    fn source_ports_match_linuxs() {
        for (label, local, remote, port) in [
            (0x00001, 5, 6, 49153),
            (0x04000, 5, 6, 49153),
            (0x12345, 5, 6, 58177),
            (0xfffff, 5, 6, 65472),
            (0x308ef, 5, 6, 51427),
            (0, 17, 18, 49458),
            (0, 18, 17, 49458),
            (0, 0x12_3456, 0xab_cdef, 50120),
            (0, 0xff_ffff, 0xff_ffff, 65313),
        ] {
            assert_eq!(source_port(label, Qpn::new(local), Qpn::new(remote)), port);
        }
    }

    #[test]
    fn the_path_mtu_leaves_room_for_headers() {
        let mtus = [351, 352, 1500, 4191, 4200].map(mtu_within);
        assert_eq!(
            mtus,
            [None, Some(Mtu::B256), Some(Mtu::B1024), Some(Mtu::B2048), Some(Mtu::B4096)]
        );
    }
}
