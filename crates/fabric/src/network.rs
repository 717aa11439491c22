//! A fabric's place on a real network: the shared UDP port, multicast groups, and QP1.

use crate::assembly::StartError;
use crate::journal::{Ends, Journal, envelope_of, source_port_of};
use crate::traffic::Totals;
use management::cm::{Datagram, Path};
use os::udp::{Receiver, SharedPort, Transmitter, join_group};
use protocol::{MemberId, NodeId, PortDescription, PortState, QpBlock};
use rustc_hash::FxHashMap;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use std::rc::Rc;
use wire::capture::Framing;
use wire::packet::{Header, Service};
use wire::roce::{Envelope, UDP_PORT};
use wire::{Counter, Gid, PKey, QKey, Qpn};

const NODE: NodeId = NodeId(0);
const PORT: Option<(NodeId, u8)> = Some((NODE, 1));

pub struct Network {
    interface: u32,
    port: SharedPort,
    slots: FxHashMap<MemberId, usize>,
    /// For each group, the socket that keeps the host in it.
    groups: FxHashMap<Gid, OwnedFd>,
    receiver: Receiver,
    transmitter: Transmitter,
    journal: Rc<Journal>,
    overflows: u64,
}

impl Network {
    pub fn open(
        interface: u32,
        name: &str,
        journal: Rc<Journal>,
    ) -> std::result::Result<Self, StartError> {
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
            receiver: Receiver::new(port.remainder().try_clone_to_owned()?.into()),
            port,
            slots: FxHashMap::default(),
            groups: FxHashMap::default(),
            transmitter: Transmitter::new(interface),
            journal,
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

    /// `holder` is to refuse the requests to shared receivers that name nobody's SRQ.
    pub fn steer(
        &self,
        owners: impl Iterator<Item = (QpBlock, MemberId)>,
        holder: Option<MemberId>,
    ) -> Result<()> {
        let slot = |member| self.slots.get(&member).copied();
        let slots = owners.filter_map(|(block, member)| Some((block, slot(member)?)));
        self.port.steer(slots, holder.and_then(slot).unwrap_or(0))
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
        let header = self.journal.header(Qpn::GENERAL_SERVICES, path.pkey);
        self.journal.count(Ends { from: PORT, to: None }, mad);
        self.send_packet(envelope_of(path, source_port_of(path)), &header, mad, totals);
    }

    /// The envelope's source port is a wish.
    pub fn send_packet(
        &mut self,
        mut envelope: Envelope,
        header: &Header,
        payload: &[u8],
        totals: &mut Totals,
    ) {
        let Ok(port) = self.transmitter.source_port(envelope.source_port) else {
            return totals.add_count(NODE, Counter::SendFailure, 1);
        };
        envelope.source_port = port.number();
        self.journal.record(&Framing::Roce(envelope), header, payload);
        let packet = header.around(payload);
        self.transmitter.push((&port, &envelope), header.destination, packet.len(), |room| {
            room.copy_from_slice(&packet)
        });
        self.transmitter.flush();
        if let Some((failures, ..)) = self.transmitter.take_failures() {
            totals.add_count(NODE, Counter::SendFailure, failures);
        }
    }

    /// The MADs that have come for QP1. Everything else is counted and dropped.
    pub fn receive(&mut self, port: &PortDescription, totals: &mut Totals) -> Vec<Datagram> {
        let mut datagrams = Vec::new();
        self.receiver.fill();
        while let Some((envelope, packet)) = self.receiver.front() {
            // Every socket gets a copy of a multicast.
            if !envelope.destination.is_multicast() {
                let parsed = envelope.parse(0, packet);
                if let Some(capture) = &self.journal.capture {
                    let identification = parsed.as_ref().map_or(0, |parsed| parsed.0);
                    let _ = capture.record_datagram(envelope, identification, packet);
                }
                let opened = parsed.and_then(|(_, header, payload)| {
                    self.journal.count(Ends { from: None, to: PORT }, &packet[payload.clone()]);
                    open_mad(envelope, &header, &packet[payload], port)
                });
                match opened {
                    Ok(datagram) => datagrams.push(datagram),
                    Err(counter) => totals.add_count(NODE, counter, 1),
                }
            }
            self.receiver.advance();
        }
        datagrams
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}

fn open_mad(
    envelope: &Envelope,
    header: &Header,
    payload: &[u8],
    port: &PortDescription,
) -> std::result::Result<Datagram, Counter> {
    let checks = [
        (port.state == PortState::Active, Counter::NoRoute),
        (header.destination == Qpn::GENERAL_SERVICES, Counter::UnknownQp),
        (header.service == Service::Ud, Counter::WrongService),
        (PKey::DEFAULT.admits(header.pkey), Counter::WrongPKey),
        (header.qkey == QKey::GENERAL_SERVICES, Counter::WrongQKey),
    ];
    if let Some((_, counter)) = checks.into_iter().find(|(passed, _)| !passed) {
        return Err(counter);
    }
    let mad = payload.try_into().map_err(|_| Counter::Malformed)?;
    let path = Path::routed(envelope.source, envelope.destination, port.mtu);
    let Envelope { traffic_class, flow_label, .. } = *envelope;
    Ok(Datagram { path: Path { traffic_class, flow_label, ..path }, mad })
}
