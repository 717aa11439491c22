//! The reliable multi-packet protocol (RMPP), which carries a long MAD in acknowledged segments.

use wire::mad::rmpp::{self, RmppHeader};
use wire::mad::{MAD_SIZE, MadHeader, opa};
use zerocopy::IntoBytes;

/// How many segments a receiver asks for at a time.
const WINDOW: u32 = 64;
/// Well above the largest table that an SA can send.
pub const LONGEST_MESSAGE: usize = 64 << 20;

/// The length of one MAD with this header's version.
pub fn segment_size(header: &MadHeader) -> usize {
    if header.is_opa() { opa::MAD_SIZE } else { MAD_SIZE }
}

/// How a class's messages divide into segments.
#[derive(Clone, Copy)]
struct Shape {
    /// The length of the headers that every segment repeats.
    headers: usize,
    /// The room for data after them.
    room: usize,
}

impl Shape {
    fn of(mad: &[u8]) -> Option<Self> {
        let header = MadHeader::of(mad)?;
        let headers = rmpp::data_offset(header.class).filter(|&length| length <= mad.len())?;
        Some(Self { headers, room: segment_size(header) - headers })
    }

    /// The class's own header counts as payload in each segment.
    fn class_header(self) -> usize {
        self.headers - RmppHeader::END
    }
}

fn stamp(mad: &mut [u8], kind: u8, flags: u8, segment: u32, length_or_window: u32) {
    let header = RmppHeader {
        version: RmppHeader::VERSION,
        kind,
        flags: RmppHeader::ACTIVE | flags,
        status: 0,
        segment: segment.into(),
        length_or_window: length_or_window.into(),
    };
    mad[MadHeader::SIZE..RmppHeader::END].copy_from_slice(header.as_bytes());
}

/// The sender's progress through a message. Segments count from 1.
pub struct Sender {
    shape: Shape,
    total: u32,
    acknowledged: u32,
    sent: u32,
    window_end: u32,
}

impl Sender {
    pub fn new(message: &[u8]) -> Option<Self> {
        let shape = Shape::of(message).filter(|_| message.len() <= LONGEST_MESSAGE)?;
        let total = (message.len() - shape.headers).div_ceil(shape.room).max(1) as u32;
        Some(Self { shape, total, acknowledged: 0, sent: 0, window_end: 1 })
    }

    pub fn is_done(&self) -> bool {
        self.acknowledged == self.total
    }

    pub fn next_segment(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        if self.sent >= self.window_end.min(self.total) {
            return None;
        }
        let (headers, data) = message.split_at(self.shape.headers);
        let piece = data.chunks(self.shape.room).nth(self.sent as usize).unwrap_or_default();
        self.sent += 1;
        let class_header = self.shape.class_header();
        let (mut flags, mut length) = (0, 0);
        if self.sent == self.total {
            (flags, length) = (RmppHeader::LAST, class_header + piece.len());
        }
        if self.sent == 1 {
            flags |= RmppHeader::FIRST;
            length = self.total as usize * class_header + data.len();
        }
        let mut segment = [headers, piece].concat();
        stamp(&mut segment, RmppHeader::DATA, flags, self.sent, length as u32);
        Some(segment)
    }

    /// Takes an ACK, and returns whether it told anything new.
    pub fn acknowledge(&mut self, ack: &RmppHeader) -> bool {
        let (segment, window_end) = (ack.segment.get(), ack.length_or_window.get());
        if segment > self.sent || segment < self.acknowledged || window_end < segment {
            return false;
        }
        let is_news = segment > self.acknowledged || window_end > self.window_end;
        (self.acknowledged, self.window_end) = (segment, window_end.max(self.window_end));
        is_news
    }

    /// Goes back to the first segment that has not been acknowledged.
    pub fn rewind(&mut self) {
        self.sent = self.acknowledged;
    }
}

#[derive(Default)]
pub struct Receiver {
    message: Vec<u8>,
    received: u32,
    window_end: u32,
}

#[derive(Default)]
pub struct Progress {
    pub ack: Option<Vec<u8>>,
    /// The whole message, with the headers of its first segment.
    pub message: Option<Vec<u8>>,
}

impl Receiver {
    /// Takes a DATA segment. One that is early is dropped, and one that is old acknowledged again.
    pub fn receive(&mut self, segment: &[u8], header: &RmppHeader) -> Progress {
        let number = header.segment.get();
        let is_first = header.flags & RmppHeader::FIRST != 0;
        let Some(shape) = Shape::of(segment) else { return Progress::default() };
        if number > self.received + 1 || is_first != (number == 1) {
            return Progress::default();
        }
        let mut is_whole = false;
        if number > self.received && self.message.len() < LONGEST_MESSAGE {
            self.received = number;
            is_whole = header.flags & RmppHeader::LAST != 0;
            let length = (header.length_or_window.get() as usize).checked_sub(shape.class_header());
            let end = length.filter(|_| is_whole).map_or(usize::MAX, |data| shape.headers + data);
            let start = if is_first { 0 } else { shape.headers };
            self.message.extend(&segment[start..end.min(segment.len())]);
            if number >= self.window_end {
                self.window_end = number + WINDOW;
            } else if !is_whole {
                return Progress::default();
            }
        }
        let mut ack = segment[..shape.headers].to_vec();
        stamp(&mut ack, RmppHeader::ACK, 0, self.received, self.window_end);
        if let Some(header) = MadHeader::of_mut(&mut ack) {
            header.method = header.method.reversed();
        }
        Progress { ack: Some(ack), message: is_whole.then(|| std::mem::take(&mut self.message)) }
    }
}
