//! Seals packets, and sends as many at a time as the kernel takes.
#![allow(unsafe_code)]

use super::ancillary::{Control, Name, message};
use super::socket::{checked, set_option};
use super::source_ports::{SourcePort, SourcePorts};
use protocol::QpBlock;
use rustix::fd::{AsFd, AsRawFd};
use rustix::io::{Errno, Result, retry_on_intr};
use smallvec::SmallVec;
use std::ops::Range;
use wire::Qpn;
use wire::packet::Header;
use wire::roce::{Envelope, ICRC_LENGTH};

/// Small enough to stay in cache, and for the peer to start on one lot while we fill the next.
const BUFFER_BYTES: usize = 200 << 10;
const MOST_TRAINS: usize = 16;
/// The limits of segmentation offload.
const MOST_SEGMENTS: usize = 64;
const LONGEST_TRAIN: usize = 65_000;

/// Packets that the kernel takes as one and cuts up. All but the last are equally long, and their
/// IPv4 identifications count from 0.
struct Train {
    port: SourcePort,
    envelope: Envelope,
    /// The receiving host may steer the whole train by its first packet.
    block: QpBlock,
    bytes: Range<usize>,
    segment: usize,
    packets: usize,
}

impl Train {
    fn has_room(&self, length: usize) -> bool {
        length <= self.segment
            && self.bytes.len() == self.packets * self.segment
            && self.packets < MOST_SEGMENTS
            && self.bytes.len() + length <= LONGEST_TRAIN
    }
}

pub struct Transmitter {
    interface: u32,
    ports: SourcePorts,
    /// Whether segmentation offload works; unknown until there is a socket to try.
    offload: Option<bool>,
    buffer: Box<[u8]>,
    trains: Vec<Train>,
    failures: u64,
    last_failure: Option<(Envelope, Errno)>,
}

impl Transmitter {
    pub fn new(interface: u32) -> Self {
        Self {
            interface,
            ports: SourcePorts::default(),
            offload: None,
            buffer: vec![0; BUFFER_BYTES].into(),
            trains: Vec::new(),
            failures: 0,
            last_failure: None,
        }
    }

    /// The source port for a flow: `wanted` if it can be had.
    pub fn source_port(&mut self, wanted: u16) -> Result<SourcePort> {
        let port = self.ports.get(wanted)?;
        self.offload.get_or_insert_with(|| {
            set_option(&port, libc::IPPROTO_UDP, libc::UDP_SEGMENT, &0).is_ok()
        });
        Ok(port)
    }

    /// Makes room for `packets` with `payload` bytes in all, so that no flush breaks their train.
    #[inline]
    pub fn reserve(&mut self, packets: usize, payload: usize) {
        if self.used() + payload + packets * (Header::MAX_LENGTH + ICRC_LENGTH) > BUFFER_BYTES {
            self.flush();
        }
    }

    /// Queues a packet for the QP `destination`. `fill` writes the `length` bytes before its ICRC.
    /// The envelope must name `port`.
    #[inline]
    pub fn push(
        &mut self,
        (port, envelope): (&SourcePort, &Envelope),
        destination: Qpn,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let length = length + ICRC_LENGTH;
        if self.used() + length > BUFFER_BYTES || self.trains.len() == MOST_TRAINS {
            self.flush();
        }
        let (start, block) = (self.used(), QpBlock::of(destination));
        let joins = |train: &&mut Train| {
            self.offload == Some(true)
                && train.has_room(length)
                && train.block == block
                && train.envelope == *envelope
        };
        let train = match self.trains.last_mut().filter(joins) {
            Some(train) => train,
            None => self.trains.push_mut(Train {
                port: port.clone(),
                envelope: *envelope,
                block,
                bytes: start..start,
                segment: length,
                packets: 0,
            }),
        };
        let packet = &mut self.buffer[start..start + length];
        fill(&mut packet[..length - ICRC_LENGTH]);
        envelope.seal(train.packets as u16, packet);
        train.bytes.end += length;
        train.packets += 1;
    }

    /// Sends all that is queued. What the kernel refuses is lost, as on a wire.
    pub fn flush(&mut self) {
        let mut trains = std::mem::take(&mut self.trains);
        for mut run in trains.chunk_by(|one, other| one.port.number() == other.port.number()) {
            while let [first, ..] = run {
                let sent = self.send(run).unwrap_or_else(|errno| {
                    self.recover(first, errno);
                    1
                });
                run = &run[sent..];
            }
        }
        trains.clear();
        self.trains = trains;
    }

    /// How many packets the kernel has refused since the last call, and the latest reason.
    #[inline]
    pub fn take_failures(&mut self) -> Option<(u64, Envelope, Errno)> {
        let (envelope, errno) = self.last_failure.take()?;
        Some((std::mem::take(&mut self.failures), envelope, errno))
    }

    fn used(&self) -> usize {
        self.trains.last().map_or(0, |train| train.bytes.end)
    }

    /// Sends trains that share a port, and returns how many went.
    fn send(&self, trains: &[Train]) -> Result<usize> {
        let mut parts: SmallVec<[_; 4]> = (trains.iter())
            .map(|Train { envelope, bytes, segment, packets, .. }| {
                let segment = (*packets > 1).then_some(*segment as u16);
                let iov_base = self.buffer[bytes.clone()].as_ptr().cast_mut().cast();
                (
                    Name::destination(envelope, self.interface),
                    Control::for_sending(envelope, self.interface, segment),
                    libc::iovec { iov_base, iov_len: bytes.len() },
                )
            })
            .collect();
        let mut messages: SmallVec<[_; 4]> =
            parts.iter_mut().map(|(name, control, data)| message(name, control, data)).collect();
        let socket = trains[0].port.as_fd().as_raw_fd();
        retry_on_intr(|| {
            // SAFETY: the messages point into `parts` and the buffer, which the kernel only reads.
            checked(unsafe {
                libc::syscall(libc::SYS_sendmmsg, socket, messages.as_mut_ptr(), messages.len(), 0)
            })
        })
    }

    /// Some routes and drivers cannot cut up a train. Its packets then go one by one, as will all.
    #[cold]
    fn recover(&mut self, train: &Train, errno: Errno) {
        if train.packets == 1 || !matches!(errno, Errno::IO | Errno::INVAL) {
            self.failures += train.packets as u64;
            self.last_failure = Some((train.envelope, errno));
            return;
        }
        let failures = self.failures;
        for start in train.bytes.clone().step_by(train.segment) {
            let bytes = start..train.bytes.end.min(start + train.segment);
            train.envelope.seal(0, &mut self.buffer[bytes.clone()]);
            let single = Train { port: train.port.clone(), bytes, packets: 1, ..*train };
            if let Err(errno) = self.send(std::slice::from_ref(&single)) {
                self.recover(&single, errno);
            }
        }
        if self.failures == failures {
            self.offload = Some(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::udp::{Receiver, SharedPort};
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use std::collections::BTreeSet;
    use std::net::{IpAddr, Ipv4Addr};
    use wire::roce::FIRST_SOURCE_PORT;

    const LOOPBACK_INTERFACE: u32 = 1;

    #[test]
    fn a_train_arrives_intact_whether_or_not_the_kernel_will_cut_it() {
        let shared = SharedPort::open(LOOPBACK_INTERFACE).unwrap();
        let mut receiver = Receiver::new(shared.remainder().try_clone_to_owned().unwrap().into());
        let mut transmitter = Transmitter::new(LOOPBACK_INTERFACE);
        let port = transmitter.source_port(FIRST_SOURCE_PORT).unwrap();
        let address = IpAddr::from(Ipv4Addr::LOCALHOST).into();
        let envelope = Envelope {
            source: address,
            destination: address,
            source_port: port.number(),
            traffic_class: 8,
            hop_limit: 3,
            flow_label: 0,
        };
        // Linux refuses to cut up what has no checksum.
        for refused in [false, true] {
            set_option(&port, libc::SOL_SOCKET, libc::SO_NO_CHECK, &i32::from(refused)).unwrap();
            for number in 0..5 {
                let packet = Header { first: true, ..Header::default() }.around(&[number; 256]);
                transmitter.push((&port, &envelope), Qpn::new(0), packet.len(), |room| {
                    room.copy_from_slice(&packet)
                });
            }
            transmitter.flush();
            for number in 0..5 {
                while !receiver.fill() {
                    let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
                    assert_eq!(
                        poll(&mut [PollFd::new(&receiver, PollFlags::IN)], Some(&patience)),
                        Ok(1)
                    );
                }
                let (seen, packet) = receiver.front().unwrap();
                let (identification, _, payload) = seen.parse(0, packet).unwrap();
                assert_eq!((*seen, &packet[payload]), (envelope, &[number; 256][..]));
                assert_eq!(identification, if refused { 0 } else { number.into() });
                receiver.advance();
            }
            assert_eq!(transmitter.offload, Some(!refused));
        }
    }

    #[test]
    fn flows_share_ports_only_while_all_are_held() {
        let mut ports = SourcePorts::default();
        let held: Vec<_> =
            (0..300).map(|flow| ports.get(FIRST_SOURCE_PORT + 50 * flow).unwrap()).collect();
        let numbers: BTreeSet<_> = held.iter().map(SourcePort::number).collect();
        assert_eq!(numbers.len(), 128);
        drop(held);
        assert!(!numbers.contains(&ports.get(FIRST_SOURCE_PORT + 16_000).unwrap().number()));
    }
}
