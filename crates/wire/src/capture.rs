//! Packets as a pcapng file holds them, framed so that Wireshark decodes them unasked.

use crate::grh::{Grh, internet_checksum};
use crate::link::{LinkFormat, LinkHeader};
use crate::packet::Header;
use crate::roce::{Envelope, ICRC_LENGTH};
use crate::{Gid, Lid, LinkKind};
use std::time::Duration;

const SECTION_BLOCK: u32 = 0x0a0d_0d0a;
const INTERFACE_BLOCK: u32 = 1;
const PACKET_BLOCK: u32 = 6;
const COMMENT_OPTION: u16 = 1;
const RESOLUTION_OPTION: u16 = 9;
const LINK_TYPE_ETHERNET: u32 = 1;
/// Endace's record format, in which adapters' own capture tools wrap their packets too.
const LINK_TYPE_ERF: u32 = 197;
const ERF_INFINIBAND: u8 = 21;
const ERF_OPA_9B: u8 = 29;
const ERF_VARYING_LENGTH: u8 = 4;
const VCRC_LENGTH: usize = 2;

/// What surrounds a packet's transport headers on its link.
#[derive(Clone, Copy, Debug)]
pub enum Framing {
    Roce(Envelope),
    /// The lengths in these headers are filled in.
    Switched {
        link: LinkKind,
        header: LinkHeader,
        grh: Option<Grh>,
    },
}

/// What a file of packets on this kind of link begins with.
pub fn file_header(link: LinkKind) -> Vec<u8> {
    let (byte_order, version_1_0, unknown_length) = (0x1a2b_3c4d, 1, u32::MAX);
    let section = words(&[byte_order, version_1_0, unknown_length, unknown_length]);
    let link_type = if link == LinkKind::Roce { LINK_TYPE_ETHERNET } else { LINK_TYPE_ERF };
    let (no_snap_length, nanoseconds) = (0, [9]);
    let mut interface = words(&[link_type, no_snap_length]);
    add_option(&mut interface, RESOLUTION_OPTION, &nanoseconds);
    [block(SECTION_BLOCK, &section), block(INTERFACE_BLOCK, &interface)].concat()
}

/// The record of one packet, at `time` since 1970.
pub fn record(time: Duration, framing: &Framing, header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut packet = header.around(payload);
    packet.extend([0; ICRC_LENGTH]);
    match *framing {
        Framing::Roce(envelope) => {
            envelope.seal(0, &mut packet);
            record_datagram(time, &envelope, 0, &packet)
        }
        Framing::Switched { link, header, grh } => {
            record_switched(time, link, header, grh, &packet)
        }
    }
}

/// The record of a UDP payload, whatever is in it. The Ethernet addresses are made up.
pub fn record_datagram(
    time: Duration,
    envelope: &Envelope,
    identification: u16,
    packet: &[u8],
) -> Vec<u8> {
    let hardware_address = |gid: Gid| [&[2, 0], &gid.0[12..]].concat();
    let mut frame = [envelope.destination, envelope.source].map(hardware_address).concat();
    // A longer one would overflow the IP header's length; it is no packet either way.
    let packet = &packet[..packet.len().min(65_000)];
    let mut ip = envelope.grh(packet.len()).to_ip_bytes();
    let mut udp = envelope.udp_header(8 + packet.len() as u16);
    if envelope.is_ipv4() {
        let ip = &mut ip[20..];
        ip[4..6].copy_from_slice(&identification.to_be_bytes());
        ip[10..12].fill(0);
        let checksum = internet_checksum(ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
        frame.extend([&[0x08, 0x00], &*ip].concat());
    } else {
        let covered = [&ip[8..], &udp[4..6], &[0, ip[6]], &udp, packet, &[0]].concat();
        let checksum = Some(internet_checksum(&covered)).filter(|&sum| sum != 0);
        udp[6..].copy_from_slice(&checksum.unwrap_or(0xffff).to_be_bytes());
        frame.extend([&[0x86, 0xdd], &ip[..]].concat());
    }
    frame.extend([&udp, packet].concat());
    packet_block(time, &frame, None)
}

/// The CRCs are left as zeros. Wireshark cannot decode 16B headers, so a packet that has one is
/// shown with a 9B header, and its own in a comment.
fn record_switched(
    time: Duration,
    link: LinkKind,
    header: LinkHeader,
    grh: Option<Grh>,
    packet: &[u8],
) -> Vec<u8> {
    let LinkHeader { slid, dlid, .. } = header;
    let comment = (header.format() == LinkFormat::Long).then(|| {
        let mut bytes = Vec::new();
        LinkHeader { following: packet.len(), ..header }.emit(&mut bytes);
        format!("16B header {bytes:02x?}: SLID {slid}, DLID {dlid}")
    });
    let narrow = |lid: Lid| if lid.is_extended() { Lid::from_short(lid.0 as u16) } else { lid };
    let grh = grh.map(|grh| Grh { transport_length: packet.len() as u16, ..grh }.to_bytes());
    let following = [grh.as_slice().as_flattened(), packet].concat();
    let mut body = Vec::new();
    LinkHeader {
        slid: narrow(slid),
        dlid: narrow(dlid),
        global: grh.is_some(),
        following: following.len(),
        ..header
    }
    .emit(&mut body);
    body.extend(following);
    let kind = if link.takes_opa_mads() { ERF_OPA_9B } else { ERF_INFINIBAND };
    if kind == ERF_INFINIBAND {
        body.extend([0; VCRC_LENGTH]);
    }
    let stamp = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let [whole, lost, carried] = [16 + body.len(), 0, body.len()].map(|n| (n as u16).to_be_bytes());
    let erf =
        [&stamp.to_le_bytes()[..], &[kind, ERF_VARYING_LENGTH], &whole, &lost, &carried, &body];
    packet_block(time, &erf.concat(), comment)
}

fn packet_block(time: Duration, frame: &[u8], comment: Option<String>) -> Vec<u8> {
    let (interface, time, length) = (0, time.as_nanos(), frame.len() as u32);
    let mut body = words(&[interface, (time >> 32) as u32, time as u32, length, length]);
    add_padded(&mut body, frame);
    if let Some(comment) = comment {
        add_option(&mut body, COMMENT_OPTION, comment.as_bytes());
    }
    block(PACKET_BLOCK, &body)
}

/// Adds a block's only option, and the mark that ends its options.
fn add_option(body: &mut Vec<u8>, code: u16, value: &[u8]) {
    body.extend([code, value.len() as u16].map(u16::to_le_bytes).as_flattened());
    add_padded(body, value);
    body.extend([0; 4]);
}

fn add_padded(body: &mut Vec<u8>, bytes: &[u8]) {
    body.extend(bytes);
    body.resize(body.len().next_multiple_of(4), 0);
}

fn block(kind: u32, body: &[u8]) -> Vec<u8> {
    let length = body.len() as u32 + 12;
    [&words(&[kind, length]), body, &length.to_le_bytes()].concat()
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
