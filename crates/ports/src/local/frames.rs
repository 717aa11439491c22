//! What the rings carry: packets, with the headers of the wire, and two kinds of hint.

use super::link::Link;
use crate::routes::CachedRoute;
use protocol::{LinkKind, Reach};
use shm::ring::{Frame, Label, SLOT_BYTES};
use transport::{Origin, Packet, Path, SourceTag};
use wire::grh::{self, Grh};
use wire::packet::{Header, Operation};
use wire::{Gid, Lid, Mtu, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const CONNECTED: u8 = 0;
const DATAGRAM: u8 = 1;
const READY: u8 = 2;
const REGION_GONE: u8 = 3;
const LOAN: u8 = 4;

/// Takes the place of a packet's data, which stays in its sender's memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Loan {
    pub address: u64,
    /// The key's, which tells this registration from a later one.
    pub stamp: u64,
    pub length: u32,
    pub key: u32,
    /// The lender's queue pair: its number, its place in the table, and its life there.
    pub qp: u32,
    pub index: u32,
    pub life: u64,
}

/// What a datagram's link and network headers would tell its receiver.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Envelope {
    grh: [u8; grh::LENGTH],
    pub dgid: [u8; 16],
    slid: [u8; 4],
    has_grh: u8,
    service_level: u8,
    dlid_low: u8,
    /// The receiving port; 0 for multicast.
    pub port: u8,
}

impl Envelope {
    pub const LENGTH: u32 = size_of::<Self>() as u32;

    #[inline(never)]
    fn new(cached: &CachedRoute, path: &Path, transport_length: u16) -> Self {
        let (sgid, dgid) = cached.route.gids.unwrap_or_default();
        let grh = Grh {
            sgid,
            dgid,
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit.max(1),
            transport_length,
        };
        let (grh, service_level) = match cached.link {
            LinkKind::Roce => (grh.to_ip_bytes(), wire::quirks::roce_service_level(dgid)),
            _ => (grh.to_bytes(), path.service_level),
        };
        Self {
            grh,
            dgid: dgid.0,
            slid: cached.route.slid.0.to_ne_bytes(),
            has_grh: cached.route.gids.is_some().into(),
            service_level,
            dlid_low: cached.route.dlid.0 as u8,
            port: if let Reach::Port { port, .. } = cached.route.reach { port } else { 0 },
        }
    }

    pub fn grh(&self) -> Option<&[u8; grh::LENGTH]> {
        (self.has_grh != 0).then_some(&self.grh)
    }

    pub fn group(&self) -> Gid {
        Gid(self.dgid)
    }

    /// `lid_mask_count` is the receiving port's.
    pub fn origin(&self, lid_mask_count: u8) -> Origin {
        Origin {
            lid: Lid(u32::from_ne_bytes(self.slid)),
            service_level: self.service_level,
            path_bits: self.dlid_low & !(u8::MAX << (lid_mask_count & 7)),
            ..Origin::default()
        }
    }
}

/// The envelope of a port's last datagram, which the next is likely to share.
#[derive(Default)]
pub struct LastEnvelope(Option<((Path, u16), Envelope)>);

impl LastEnvelope {
    #[inline(always)]
    pub fn of(&mut self, route: &CachedRoute, path: &Path, packet: &Packet<'_>) -> &Envelope {
        // The BTH, the DETH, any immediate data and the ICRC surround the padded payload.
        let around = 24 + 4 * u32::from(packet.header.extra != wire::packet::Extra::None);
        let wanted = (*path, (packet.length.next_multiple_of(4) + around) as u16);
        if self.0.as_ref().is_some_and(|(last, _)| *last != wanted) {
            self.0 = None;
        }
        &self.0.get_or_insert_with(|| (wanted, Envelope::new(route, path, wanted.1))).1
    }
}

#[inline(always)]
fn emit(header: &Header, slot: &mut [u8; SLOT_BYTES]) -> usize {
    match slot.first_chunk_mut() {
        Some(head) => header.emit(head),
        None => 0,
    }
}

#[inline(always)]
fn announce(link: &mut Link, pushed: bool, awaited: bool) -> bool {
    if pushed {
        if awaited {
            link.awaited = link.outbox.pushed();
            link.batching.end_run();
        }
        link.alert();
    }
    pushed
}

/// An acknowledgement passes the link's line, and may take one of the slots that are kept back.
#[inline(always)]
pub fn is_urgent(packet: &Packet<'_>) -> bool {
    packet.header.operation == Operation::Acknowledge
}

/// Each of these returns false if the ring has no room.
#[inline(always)]
pub fn send_connected(link: &mut Link, packet: &Packet<'_>, source: SourceTag) -> bool {
    let (memory, label) =
        (link.memory, Label { tag: source.0, kind: CONNECTED, detail: packet.mtu.code() });
    let pushed = link.outbox.push(
        (label, is_urgent(packet)),
        #[inline(always)]
        |slot| emit(packet.header, slot),
        packet.length,
        #[inline(always)]
        |body| memory.gather(packet.payload, body),
    );
    announce(link, pushed, !is_urgent(packet))
}

#[inline(never)]
pub fn send_loan(
    link: &mut Link,
    (header, mtu): (Header, Mtu),
    loan: Loan,
    source: SourceTag,
) -> bool {
    let (length, body) =
        (size_of::<Loan>() as u32, |body: &mut [u8]| body.copy_from_slice(loan.as_bytes()));
    let label = Label { tag: source.0, kind: LOAN, detail: mtu.code() };
    let pushed = link.outbox.push((label, false), |slot| emit(&header, slot), length, body);
    announce(link, pushed, true)
}

#[inline(always)]
pub fn send_datagram(link: &mut Link, packet: &Packet<'_>, envelope: &Envelope) -> bool {
    let (memory, label) = (link.memory, Label { kind: DATAGRAM, ..Label::default() });
    let fill = |body: &mut [u8]| {
        let (front, payload) = body.split_at_mut(size_of::<Envelope>());
        front.copy_from_slice(envelope.as_bytes());
        memory.gather(packet.payload, payload);
    };
    let pushed = link.outbox.push(
        (label, false),
        #[inline(always)]
        |slot| emit(packet.header, slot),
        Envelope::LENGTH + packet.length,
        fill,
    );
    announce(link, pushed, true)
}

/// Tells the peer's queue pair that the receive it lacked has been posted. If the ring is full, its
/// RNR timer does that.
pub fn send_ready(link: &mut Link, peer: Qpn) {
    send_hint(link, Label { tag: peer.get(), kind: READY, detail: 0 });
}

/// Tells the peer that a region that it may have mapped has been deregistered. If the ring is full,
/// the next such hint does this one's job too.
pub fn send_region_gone(link: &mut Link) {
    send_hint(link, Label { kind: REGION_GONE, ..Label::default() });
}

fn send_hint(link: &mut Link, label: Label) {
    let pushed = link.outbox.push((label, true), |_| 0, 0, |_| ());
    announce(link, pushed, true);
}

/// The opcode of a connected queue pair's packet that carries its data.
#[inline(always)]
pub fn opcode(frame: &Frame<'_>) -> Option<u8> {
    frame.head.first().copied().filter(|_| frame.label.kind == CONNECTED)
}

/// What any other frame holds.
pub enum Content<'a> {
    Loan(Header, Loan),
    Datagram(Header, &'a Envelope, &'a [u8]),
    Ready(Qpn),
    RegionGone,
}

#[inline(always)]
pub fn content<'a>(frame: &Frame<'a>) -> Option<Content<'a>> {
    let header = || Some(Header::parse(frame.head).ok()?.0);
    match frame.label.kind {
        LOAN => Some(Content::Loan(header()?, Loan::read_from_bytes(frame.body).ok()?)),
        DATAGRAM => {
            let (envelope, payload) = Envelope::ref_from_prefix(frame.body).ok()?;
            Some(Content::Datagram(header()?, envelope, payload))
        }
        READY => Some(Content::Ready(Qpn::new(frame.label.tag))),
        REGION_GONE => Some(Content::RegionGone),
        _ => None,
    }
}

/// The source and the sender's MTU of a connected queue pair's packet.
#[inline(always)]
pub fn connection(frame: &Frame<'_>) -> (SourceTag, Option<Mtu>) {
    (SourceTag(frame.label.tag), Mtu::from_code(frame.label.detail.into()))
}
