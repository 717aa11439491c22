//! The transport headers of a packet: the BTH and the extensions that its opcode calls for.
//!
//! Parsing never panics, whatever the bytes.

use crate::{Key, PKey, Psn, QKey, Qpn};
use std::time::Duration;

/// The opcodes of most packets.
pub mod opcode {
    pub const RC_SEND_ONLY: u8 = 0x04;
    pub const RC_WRITE_ONLY: u8 = 0x0a;
    pub const RC_ACKNOWLEDGE: u8 = 0x11;
}

/// The top three bits of an opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Service {
    #[default]
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

impl Service {
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    #[default]
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
    ReadResponse,
    AtomicResponse,
    Acknowledge,
}

impl Operation {
    /// It takes one of the responder's read slots, and only its own response completes it.
    pub const fn awaits_response(self) -> bool {
        !matches!(self, Self::Send | Self::Write) && !self.is_response()
    }

    /// Its requester's buffers are written, not read.
    pub const fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd)
    }

    pub const fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::AtomicResponse | Self::Acknowledge)
    }
}

/// What a message's last packet may bring besides its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Extra {
    #[default]
    None,
    /// In network order, as programs also hold it.
    Immediate([u8; 4]),
    Invalidate(Key),
}

/// The responder's verdict, in the AETH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syndrome {
    #[default]
    Ack,
    NotReady(RnrDelay),
    SequenceError,
    InvalidRequest,
    AccessError,
    OperationalError,
}

impl Syndrome {
    const fn parse(byte: u8) -> Option<Self> {
        Some(match byte & 0x7f {
            0x00..=0x1f => Self::Ack,
            0x20..=0x3f => Self::NotReady(RnrDelay(byte & 0x1f)),
            0x60 => Self::SequenceError,
            0x61 => Self::InvalidRequest,
            0x62 => Self::AccessError,
            0x63 => Self::OperationalError,
            _ => return None,
        })
    }

    const fn byte(self) -> u8 {
        match self {
            // This credit code says that credits are not counted.
            Self::Ack => 0x1f,
            Self::NotReady(delay) => 0x20 | delay.0,
            Self::SequenceError => 0x60,
            Self::InvalidRequest => 0x61,
            Self::AccessError => 0x62,
            Self::OperationalError => 0x63,
        }
    }
}

/// The 5-bit code for how long to wait when the receiver is not ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RnrDelay(pub u8);

impl RnrDelay {
    /// The steps go 1, 2, 3, 4, 6, 8, 12 and so on, in units of 10 µs. Code 0 is the longest.
    pub const fn duration(self) -> Duration {
        let units = match self.0 & 0x1f {
            0 => 1 << 16,
            1 => 1,
            code => (2 + code as u64 % 2) << (code / 2 - 1),
        };
        Duration::from_micros(10 * units)
    }
}

/// A place in the peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    pub address: u64,
    pub key: Key,
}

/// What a flush makes of earlier writes, and over how much memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlushScope {
    /// Bit 0 asks for global visibility, bit 1 for persistence.
    pub placement: u8,
    pub whole_region: bool,
}

/// All transport headers of one packet. Fields that its opcode lacks are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub service: Service,
    pub operation: Operation,
    /// The packet begins its message.
    pub first: bool,
    /// The packet ends its message.
    pub last: bool,
    pub solicited: bool,
    pub ack_request: bool,
    /// Bytes after the payload that round it up to whole words.
    pub padding: u8,
    pub pkey: PKey,
    pub destination: Qpn,
    pub psn: Psn,
    pub extra: Extra,
    pub remote: RemoteAddress,
    /// The length of the whole write, read or flush.
    pub length: u32,
    /// What to swap in or add; in a response, what the word held.
    pub operand: u64,
    pub compare: u64,
    pub flush: FlushScope,
    pub syndrome: Syndrome,
    /// How many messages the responder has finished, modulo 2^24.
    pub message_count: u32,
    pub qkey: QKey,
    pub source: Qpn,
    /// The XRC shared receive queue that the request is for.
    pub shared_queue: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the packet ends inside its headers")]
    Truncated,
    #[error("opcode {0:#04x} is unknown")]
    Opcode(u8),
    #[error("transport version {0} is unknown")]
    Version(u8),
    #[error("syndrome {0:#04x} is unknown")]
    Syndrome(u8),
}

#[derive(Clone, Copy)]
enum ExtraKind {
    None,
    Immediate,
    Invalidate,
}

/// What the low five bits of an opcode stand for: operation, first, last and extra.
type Shape = (Operation, bool, bool, ExtraKind);

const SHAPES: [Option<Shape>; 32] = {
    use ExtraKind::{Immediate, Invalidate, None as Plain};
    use Operation::*;
    [
        Some((Send, true, false, Plain)),
        Some((Send, false, false, Plain)),
        Some((Send, false, true, Plain)),
        Some((Send, false, true, Immediate)),
        Some((Send, true, true, Plain)),
        Some((Send, true, true, Immediate)),
        Some((Write, true, false, Plain)),
        Some((Write, false, false, Plain)),
        Some((Write, false, true, Plain)),
        Some((Write, false, true, Immediate)),
        Some((Write, true, true, Plain)),
        Some((Write, true, true, Immediate)),
        Some((Read, true, true, Plain)),
        Some((ReadResponse, true, false, Plain)),
        Some((ReadResponse, false, false, Plain)),
        Some((ReadResponse, false, true, Plain)),
        Some((ReadResponse, true, true, Plain)),
        Some((Acknowledge, true, true, Plain)),
        Some((AtomicResponse, true, true, Plain)),
        Some((CompareSwap, true, true, Plain)),
        Some((FetchAdd, true, true, Plain)),
        None,
        Some((Send, false, true, Invalidate)),
        Some((Send, true, true, Invalidate)),
        None,
        None,
        None,
        None,
        Some((Flush, true, true, Plain)),
        Some((AtomicWrite, true, true, Plain)),
        None,
        None,
    ]
};

const fn shape_index(operation: Operation, first: bool, last: bool, extra: ExtraKind) -> usize {
    (operation as usize) << 4 | (first as usize) << 3 | (last as usize) << 2 | extra as usize
}

/// [`SHAPES`] turned round.
const CODES: [u8; 256] = {
    let mut codes = [0x1f; 256];
    let mut code = 0;
    while code < SHAPES.len() {
        if let Some((operation, first, last, extra)) = SHAPES[code] {
            codes[shape_index(operation, first, last, extra)] = code as u8;
        }
        code += 1;
    }
    codes
};

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u32, Malformed> {
        self.bytes().map(u32::from_be_bytes)
    }

    #[inline(always)]
    fn long(&mut self) -> Result<u64, Malformed> {
        self.bytes().map(u64::from_be_bytes)
    }
}

struct Writer<'a>(&'a mut [u8; Header::MAX_LENGTH], usize);

impl Writer<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.0[self.1..self.1 + N].copy_from_slice(&bytes);
        self.1 += N;
    }
}

impl Header {
    /// An XRC atomic has the longest headers.
    pub const MAX_LENGTH: usize = 44;

    /// Returns the headers and all that follows them, padding included.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        Self::parse_as(*bytes.first().ok_or(Malformed::Truncated)?, bytes)
    }

    /// Like [`parse`](Self::parse), for a caller that has read the opcode. With a constant one,
    /// the compiler leaves out all that cannot apply, here and in what uses the result.
    #[inline(always)]
    pub fn parse_as(opcode: u8, bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut reader = Reader(bytes);
        let [_, flags, pkey @ ..] = reader.bytes::<4>()?;
        let service = match (opcode & 0xe0, opcode & 0x1f) {
            (0x00, _) => Service::Rc,
            (0x20, 0..=11 | 22 | 23) => Service::Uc,
            (0x60, 4 | 5) => Service::Ud,
            (0xa0, _) => Service::Xrc,
            _ => return Err(Malformed::Opcode(opcode)),
        };
        let (operation, first, last, extra) =
            SHAPES[usize::from(opcode & 0x1f)].ok_or(Malformed::Opcode(opcode))?;
        if flags & 0x0f != 0 {
            return Err(Malformed::Version(flags & 0x0f));
        }
        let destination = Qpn::new(reader.word()?);
        let sequence = reader.word()?;
        let mut header = Self {
            service,
            operation,
            first,
            last,
            solicited: flags & 0x80 != 0,
            ack_request: sequence >> 31 != 0,
            padding: flags >> 4 & 3,
            pkey: PKey(u16::from_be_bytes(pkey)),
            destination,
            psn: Psn::new(sequence),
            ..Self::default()
        };
        if service == Service::Ud {
            header.qkey = QKey(reader.word()?);
            header.source = Qpn::new(reader.word()?);
        } else if header.names_shared_queue() {
            header.shared_queue = reader.word()? & 0xff_ffff;
        }
        if operation == Operation::Flush {
            let scope = reader.word()?;
            header.flush =
                FlushScope { placement: scope as u8 & 0xf, whole_region: scope & 0x30 != 0 };
        }
        if header.names_memory() {
            header.remote = RemoteAddress { address: reader.long()?, key: Key(reader.word()?) };
            if header.has_operands() {
                header.operand = reader.long()?;
                header.compare = reader.long()?;
            } else {
                header.length = reader.word()?;
            }
        } else if header.has_syndrome() {
            let word = reader.word()?;
            let syndrome = (word >> 24) as u8;
            header.syndrome = Syndrome::parse(syndrome).ok_or(Malformed::Syndrome(syndrome))?;
            header.message_count = word & 0xff_ffff;
            if operation == Operation::AtomicResponse {
                header.operand = reader.long()?;
            }
        }
        header.extra = match extra {
            ExtraKind::None => Extra::None,
            ExtraKind::Immediate => Extra::Immediate(reader.bytes()?),
            ExtraKind::Invalidate => Extra::Invalidate(Key(reader.word()?)),
        };
        Ok((header, reader.0))
    }

    /// Writes the headers and returns their length.
    #[inline(always)]
    pub fn emit(&self, buffer: &mut [u8; Self::MAX_LENGTH]) -> usize {
        let mut writer = Writer(buffer, 0);
        let flags = u8::from(self.solicited) << 7 | self.padding << 4;
        let [pkey_high, pkey_low] = self.pkey.0.to_be_bytes();
        writer.put([self.opcode(), flags, pkey_high, pkey_low]);
        writer.put(self.destination.get().to_be_bytes());
        writer.put((u32::from(self.ack_request) << 31 | self.psn.get()).to_be_bytes());
        if self.service == Service::Ud {
            writer.put(self.qkey.0.to_be_bytes());
            writer.put(self.source.get().to_be_bytes());
        } else if self.names_shared_queue() {
            writer.put(self.shared_queue.to_be_bytes());
        }
        if self.operation == Operation::Flush {
            writer.put([0, 0, 0, u8::from(self.flush.whole_region) << 4 | self.flush.placement]);
        }
        if self.names_memory() {
            writer.put(self.remote.address.to_be_bytes());
            writer.put(self.remote.key.0.to_be_bytes());
            if self.has_operands() {
                writer.put(self.operand.to_be_bytes());
                writer.put(self.compare.to_be_bytes());
            } else {
                writer.put(self.length.to_be_bytes());
            }
        } else if self.has_syndrome() {
            let count = self.message_count & 0xff_ffff;
            writer.put((u32::from(self.syndrome.byte()) << 24 | count).to_be_bytes());
            if self.operation == Operation::AtomicResponse {
                writer.put(self.operand.to_be_bytes());
            }
        }
        match self.extra {
            Extra::None => {}
            Extra::Immediate(data) => writer.put(data),
            Extra::Invalidate(key) => writer.put(key.0.to_be_bytes()),
        }
        writer.1
    }

    #[inline(always)]
    pub fn opcode(&self) -> u8 {
        let extra = match self.extra {
            Extra::None => ExtraKind::None,
            Extra::Immediate(_) => ExtraKind::Immediate,
            Extra::Invalidate(_) => ExtraKind::Invalidate,
        };
        self.service as u8 | CODES[shape_index(self.operation, self.first, self.last, extra)]
    }

    /// The whole packet up to its ICRC, with the padding that `payload` needs.
    pub fn around(&self, payload: &[u8]) -> Vec<u8> {
        let padding = payload.len().next_multiple_of(4) - payload.len();
        let mut headers = [0; Self::MAX_LENGTH];
        let length = Self { padding: padding as u8, ..*self }.emit(&mut headers);
        [&headers[..length], payload, &[0; 3][..padding]].concat()
    }

    /// The headers of packet `index` when a payload of many MTUs is cut into `count` packets.
    #[inline]
    #[must_use]
    pub fn piece(&self, index: u32, count: u32) -> Self {
        let ends = index + 1 == count;
        Self {
            first: self.first && index == 0,
            last: self.last && ends,
            solicited: self.solicited && ends,
            ack_request: self.ack_request && ends,
            extra: if ends { self.extra } else { Extra::None },
            psn: self.psn.plus(index),
            ..*self
        }
    }

    #[inline(always)]
    fn names_shared_queue(&self) -> bool {
        self.service == Service::Xrc && !self.operation.is_response()
    }

    #[inline(always)]
    fn names_memory(&self) -> bool {
        self.first && self.operation != Operation::Send && !self.operation.is_response()
    }

    #[inline(always)]
    fn has_operands(&self) -> bool {
        matches!(self.operation, Operation::CompareSwap | Operation::FetchAdd)
    }

    #[inline(always)]
    fn has_syndrome(&self) -> bool {
        self.operation.is_response() && (self.first || self.last)
    }
}

#[cfg(test)]
mod tests;
