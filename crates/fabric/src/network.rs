//! A fabric's place on a real network: the shared UDP port, multicast groups, and QP1.

use crate::assembly::StartError;
use crate::traffic::{Totals, Volume};
use host::protocol::{MemberId, NodeId, QpBlock};
use host::udp::{Receiver, SharedPort, Transmitter, join_group};
use management::cm::{Datagram, Path};
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use wire::mad::MAD_SIZE;
use wire::packet::{Header, Service};
use wire::roce::{self, Envelope, UDP_PORT};
use wire::{Counter, Gid, Mtu, PKey, Psn, QKey, Qpn};

const NODE: NodeId = NodeId(0);
const PORT: u8 = 1;
const ONE_MAD: Volume = Volume { packets: 1, bytes: MAD_SIZE as u64 };

pub struct Network {
    interface: u32,
    port: SharedPort,
    slots: FxHashMap<MemberId, usize>,
    /// For each group, the socket that keeps the host in it.
    groups: FxHashMap<Gid, OwnedFd>,
    receiver: Receiver,
    transmitter: Transmitter,
    next_psn: Psn,
    overflows: u64,
}

impl Network {
    pub fn open(interface: u32, name: &str) -> std::result::Result<Self, StartError> {
        let port = SharedPort::open(interface).map_err(|errno| {
            let cause = match errno {
                Errno::ADDRINUSE => {
                    "it is taken, by another fabric or by Soft-RoCE (rdma_rxe)".into()
                }
                Errno::PERM => "binding to an interface without privilege needs Linux 5.7".into(),
                errno => errno.to_string(),
            };
            StartError::Options(format!("cannot use UDP port {UDP_PORT} on {name}: {cause}"))
        })?;
        Ok(Self {
            interface,
            receiver: Receiver::new(port.remainder().try_clone_to_owned()?),
            port,
            slots: FxHashMap::default(),
            groups: FxHashMap::default(),
            transmitter: Transmitter::new(interface),
            next_psn: Psn::default(),
            overflows: 0,
        })
    }

    pub fn interface(&self) -> u32 {
        self.interface
    }

    /// The socket on which a member's packets will arrive.
    pub fn admit(&mut self, member: MemberId) -> Result<OwnedFd> {
        self.dismiss(member);
        let (slot, socket) = self.port.lend()?;
        self.slots.insert(member, slot);
        Ok(socket)
    }

    pub fn dismiss(&mut self, member: MemberId) {
        if let Some(slot) = self.slots.remove(&member) {
            self.port.take_back(slot);
        }
    }

    pub fn steer(&self, owners: impl Iterator<Item = (QpBlock, MemberId)>) -> Result<()> {
        self.port
            .steer(owners.filter_map(|(block, member)| Some((block, *self.slots.get(&member)?))))
    }

    /// Makes the host a member of just these multicast groups.
    pub fn join_only(&mut self, groups: &[Gid]) -> Result<()> {
        self.groups.retain(|group, _| groups.contains(group));
        for &group in groups {
            if !self.groups.contains_key(&group) {
                self.groups.insert(group, join_group(self.interface, group)?);
            }
        }
        Ok(())
    }

    /// Counts the datagrams that found a socket full.
    pub fn count_overflows(&mut self, totals: &mut Totals) {
        let before = std::mem::replace(&mut self.overflows, self.port.overflows());
        totals.add_count(NODE, Counter::SocketOverflow, self.overflows.saturating_sub(before));
    }

    pub fn send(&mut self, Datagram { path, mad }: &Datagram, totals: &mut Totals) {
        let qp = Qpn::GENERAL_SERVICES;
        let Ok(port) = self.transmitter.source_port(roce::source_port(path.flow_label, qp, qp))
        else {
            return totals.add_count(NODE, Counter::SendFailure, 1);
        };
        let envelope = Envelope {
            source: path.sgid,
            destination: path.dgid,
            source_port: port.number(),
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            flow_label: path.flow_label,
        };
        let packet = mad_packet(path.pkey, self.next_psn, mad);
        self.next_psn = self.next_psn.plus(1);
        self.transmitter
            .push((&port, &envelope), qp, packet.len(), |room| room.copy_from_slice(&packet));
        self.transmitter.flush();
        match self.transmitter.take_failures() {
            Some((failures, ..)) => totals.add_count(NODE, Counter::SendFailure, failures),
            None => totals.add_traffic(NODE, PORT, ONE_MAD, Volume::default()),
        }
    }

    /// The MADs that have come for QP1. Everything else is counted and dropped.
    pub fn receive(&mut self, mtu: Mtu, totals: &mut Totals) -> Vec<Datagram> {
        let mut datagrams = Vec::new();
        // Every socket gets a copy of a multicast.
        for bundle in
            self.receiver.receive().filter(|bundle| !bundle.envelope.destination.is_multicast())
        {
            for packet in bundle.bytes.chunks(bundle.segment) {
                match open_mad(&bundle.envelope, packet, mtu) {
                    Ok(datagram) => {
                        totals.add_traffic(NODE, PORT, Volume::default(), ONE_MAD);
                        datagrams.push(datagram);
                    }
                    Err(counter) => totals.add_count(NODE, counter, 1),
                }
            }
        }
        datagrams
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

/// A datagram from QP1 to QP1, up to its ICRC.
fn mad_packet(pkey: PKey, psn: Psn, mad: &[u8]) -> Vec<u8> {
    let header = Header {
        service: Service::Ud,
        first: true,
        last: true,
        pkey,
        destination: Qpn::GENERAL_SERVICES,
        psn,
        qkey: QKey::GENERAL_SERVICES,
        source: Qpn::GENERAL_SERVICES,
        ..Header::default()
    };
    let mut headers = [0; Header::MAX_LENGTH];
    let length = header.emit(&mut headers);
    [&headers[..length], mad].concat()
}

fn open_mad(
    envelope: &Envelope,
    packet: &[u8],
    mtu: Mtu,
) -> std::result::Result<Datagram, Counter> {
    let (_, header, payload) = envelope.parse(0, packet)?;
    let checks = [
        (header.destination == Qpn::GENERAL_SERVICES, Counter::UnknownQp),
        (header.service == Service::Ud, Counter::WrongService),
        (PKey::DEFAULT.admits(header.pkey), Counter::WrongPKey),
        (header.qkey == QKey::GENERAL_SERVICES, Counter::WrongQKey),
    ];
    if let Some((_, counter)) = checks.into_iter().find(|(passed, _)| !passed) {
        return Err(counter);
    }
    let mad = packet[payload].try_into().map_err(|_| Counter::Malformed)?;
    let path = Path::routed(envelope.source, envelope.destination, mtu);
    let Envelope { traffic_class, flow_label, .. } = *envelope;
    Ok(Datagram { path: Path { traffic_class, flow_label, ..path }, mad })
}
