//! The messages of InfiniBand's connection manager (IBTA volume 1, chapter 12).
//!
//! Each is one MAD, sent between QP1s. "Local" in a field's name means the message's sender.

mod ip_header;
mod messages;
mod path_record;
#[cfg(test)]
mod tests;

pub use ip_header::IpHeader;
pub use messages::{
    DisconnectReply, DisconnectRequest, LookupReply, LookupRequest, ReadyToUse, Receipt, Reject,
    Reply, Request,
};
pub use path_record::PathRecord;

use crate::layout::fields;
use crate::mad::{Class, MAD_SIZE, MadHeader, Method};
use std::time::Duration;
use zerocopy::IntoBytes;

const CLASS_VERSION: u8 = 2;
const BODY_SIZE: usize = MAD_SIZE - MadHeader::SIZE;

/// One side's name for a connection or a lookup. Zero stands for one that is not known yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

/// What a request asks for. `rdma_cm` builds it from a port space and a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServiceId(pub u64);

impl ServiceId {
    pub const fn new(port_space: u16, port: u16) -> Self {
        Self((port_space as u64) << 16 | port as u64)
    }

    pub const fn port(self) -> u16 {
        self.0 as u16
    }
}

/// A time of 4.096 µs × 2^n, with n up to 31.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimeCode(pub u8);

impl TimeCode {
    pub const MAX: Self = Self(31);

    pub fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.min(Self::MAX).0)
    }
}

/// Which message a [`Receipt`] or a [`Reject`] answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Request = 0,
    Reply = 1,
    Other = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The sender gave up waiting. Its node GUID is the additional information.
    pub const TIMEOUT: Self = Self(4);
    pub const INVALID_COMM_ID: Self = Self(6);
    pub const NO_LISTENER: Self = Self(8);
    pub const INVALID_TRANSPORT: Self = Self(9);
    /// The sender's QP still belongs to an earlier connection.
    pub const STALE: Self = Self(10);
    pub const INVALID_GID: Self = Self(12);
    pub const INVALID_MTU: Self = Self(26);
    /// The application said no.
    pub const CONSUMER: Self = Self(28);
    pub const VENDOR_OPTION: Self = Self(35);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupStatus(pub u8);

impl LookupStatus {
    pub const FOUND: Self = Self(0);
    pub const NO_LISTENER: Self = Self(1);
    pub const REJECTED: Self = Self(2);
}

/// The kind of queue pair that a [`Request`] would connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transport(pub u8);

impl Transport {
    pub const RELIABLE: Self = Self(0);
    pub const UNRELIABLE: Self = Self(1);
}

fields! {
    CommId: u32 = CommId, |id| id.0;
    ServiceId: u64 = ServiceId, |id| id.0;
    TimeCode: u8 = TimeCode, |time| time.0;
    RejectReason: u16 = RejectReason, |reason| reason.0;
    LookupStatus: u8 = LookupStatus, |status| status.0;
    Transport: u8 = Transport, |transport| transport.0;
    Subject: u8 = |code| match code {
        0 => Subject::Request,
        1 => Subject::Reply,
        _ => Subject::Other,
    }, |subject| subject as u8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("a connection MAD has {MAD_SIZE} bytes, not {0}")]
    Length(usize),
    #[error("the MAD is not a Send of the connection class, version {CLASS_VERSION}")]
    Header,
    #[error("connection attribute {0:#x} is not supported")]
    Attribute(u16),
}

macro_rules! message {
    ($($variant:ident = $attribute:literal,)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Message { $($variant($variant),)* }

        $(impl From<$variant> for Message {
            fn from(body: $variant) -> Self {
                Self::$variant(body)
            }
        })*

        impl Message {
            fn from_body(attribute: u16, body: &[u8; BODY_SIZE]) -> Result<Self, ParseError> {
                match attribute {
                    $($attribute => Ok($variant::parse(body).into()),)*
                    _ => Err(ParseError::Attribute(attribute)),
                }
            }

            fn to_body(&self) -> (u16, [u8; BODY_SIZE]) {
                match self { $(Self::$variant(body) => ($attribute, body.emit()),)* }
            }
        }
    };
}

message! {
    Request = 0x10,
    Receipt = 0x11,
    Reject = 0x12,
    Reply = 0x13,
    ReadyToUse = 0x14,
    DisconnectRequest = 0x15,
    DisconnectReply = 0x16,
    LookupRequest = 0x17,
    LookupReply = 0x18,
}

impl Message {
    /// The transaction id and the message of a whole MAD.
    pub fn parse(mad: &[u8]) -> Result<(u64, Self), ParseError> {
        let (Some(header), Some(body), MAD_SIZE) =
            (MadHeader::of(mad), mad.last_chunk(), mad.len())
        else {
            return Err(ParseError::Length(mad.len()));
        };
        let kind = (header.base_version, header.class, header.class_version, header.method);
        if kind != (MadHeader::INFINIBAND_VERSION, Class::CONNECTION, CLASS_VERSION, Method::SEND) {
            return Err(ParseError::Header);
        }
        Ok((header.transaction_id.get(), Self::from_body(header.attribute_id.get(), body)?))
    }

    pub fn emit(&self, transaction_id: u64) -> [u8; MAD_SIZE] {
        let (attribute, body) = self.to_body();
        let header = MadHeader::new(
            Class::CONNECTION,
            CLASS_VERSION,
            Method::SEND,
            transaction_id,
            attribute,
        );
        let mut mad = [0; MAD_SIZE];
        mad[..MadHeader::SIZE].copy_from_slice(header.as_bytes());
        mad[MadHeader::SIZE..].copy_from_slice(&body);
        mad
    }
}
