//! An acknowledgement that a member has put off. If the member dies first, the daemon sends it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use wire::Gid;
use wire::packet::Header;
use wire::roce::Envelope;

/// A BTH and an AETH.
const ACK_LENGTH: usize = 16;

#[repr(C)]
pub struct OwedAck {
    /// The source GID, the destination GID and the packet.
    words: [AtomicU64; 6],
    /// The rest of the envelope, or 0 if nothing is owed. A source port is never 0.
    rest: AtomicU64,
}

impl OwedAck {
    #[inline]
    pub fn note(&self, envelope: &Envelope, header: &Header) {
        let mut packet = [0; Header::MAX_LENGTH];
        header.emit(&mut packet);
        let parts = [&envelope.source.0[..], &envelope.destination.0, &packet[..ACK_LENGTH]];
        for (word, bytes) in self.words.iter().zip(parts.iter().flat_map(|part| part.as_chunks().0))
        {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let Envelope { source_port, traffic_class, hop_limit, flow_label, .. } = *envelope;
        let small =
            u64::from(source_port) << 16 | u64::from(traffic_class) << 8 | u64::from(hop_limit);
        self.rest.store(u64::from(flow_label) << 32 | small, Release);
    }

    #[inline]
    pub fn clear(&self) {
        self.rest.store(0, Relaxed);
    }

    pub fn read(&self) -> Option<(Envelope, Header)> {
        let rest = Some(self.rest.load(Acquire)).filter(|&rest| rest != 0)?;
        let words = self.words.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        let [source, destination, packet] = *words.as_flattened().as_chunks().0.first_chunk()?;
        let envelope = Envelope {
            source: Gid(source),
            destination: Gid(destination),
            source_port: (rest >> 16) as u16,
            traffic_class: (rest >> 8) as u8,
            hop_limit: rest as u8,
            flow_label: (rest >> 32) as u32,
        };
        Some((envelope, Header::parse(&packet).ok()?.0))
    }
}
