//! Writes this process's packets to the fabric's capture file.

use crate::home::Home;
use crate::routes::CachedRoute;
use device::Error;
use os::capture::Capture;
use pinning::ProgramMemory;
use protocol::LinkKind;
use transport::{Packet, Path};
use wire::Qpn;
use wire::capture::Framing;
use wire::link::LinkHeader;
use wire::roce::source_port;

/// Records a packet of one MTU at most that stays in the fabric.
#[cold]
pub fn record_local(
    (home, memory): (&Home, ProgramMemory),
    capture: &Capture,
    cached: &CachedRoute,
    path: &Path,
    sender: Qpn,
    packet: &Packet<'_>,
) {
    let header = packet.header;
    let peer = if packet.datagram.is_some() { sender } else { header.destination };
    let envelope = cached.envelope(path, source_port(path.flow_label, sender, peer));
    let framing = match cached.link {
        LinkKind::Roce => Framing::Roce(envelope),
        link => Framing::Switched {
            link,
            header: LinkHeader {
                slid: cached.route.slid,
                dlid: cached.route.dlid,
                lane: 0,
                service_level: path.service_level,
                pkey: header.pkey,
                global: false,
                following: 0,
            },
            grh: cached.route.gids.map(|_| envelope.grh(0)),
        },
    };
    let mut payload = vec![0; packet.length as usize];
    memory.gather(packet.payload, &mut payload);
    check(home, capture.record(&framing, header, &payload));
}

pub fn check(home: &Home, recorded: rustix::io::Result<()>) {
    if let Err(errno) = recorded {
        let error = Error::from_system("write its file")(errno);
        (home.report)(&format!("the capture lacks a packet: {error}"));
    }
}
