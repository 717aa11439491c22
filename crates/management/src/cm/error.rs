//! Why a command fails. The errno values are those that Linux gives.

use super::SocketAddress;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{length} bytes of private data do not fit: this message holds {limit}")]
    PrivateData { length: usize, limit: usize },
    #[error("no identifier has the handle {0}")]
    UnknownHandle(u32),
    #[error("the response needs {0} bytes")]
    ResponseTooShort(usize),
    #[error("{0} is not an address of this device")]
    NotLocal(SocketAddress),
    #[error("{0} is in use")]
    InUse(SocketAddress),
    #[error("{wanted} overlaps {held}, which is in use")]
    Overlap { wanted: SocketAddress, held: SocketAddress },
    #[error("every ephemeral port is in use")]
    NoFreePort,
    #[error("no event is waiting")]
    NoEvent,
    #[error("the identifier has no connection")]
    NotConnected,
    #[error("the connection is established already")]
    AlreadyEstablished,
    #[error("the identifier's device has been removed")]
    Removed,
    #[error("{0} is not implemented")]
    Unimplemented(&'static str),
}

impl Error {
    pub fn errno(&self) -> i32 {
        match self {
            Self::Invalid(_) | Self::PrivateData { .. } | Self::NotConnected => libc::EINVAL,
            Self::UnknownHandle(_) => libc::ENOENT,
            Self::ResponseTooShort(_) => libc::ENOSPC,
            Self::InUse(_) => libc::EADDRINUSE,
            Self::NotLocal(_) | Self::Overlap { .. } | Self::NoFreePort => libc::EADDRNOTAVAIL,
            Self::NoEvent => libc::EAGAIN,
            Self::AlreadyEstablished => libc::EISCONN,
            Self::Removed => libc::ENXIO,
            Self::Unimplemented(_) => libc::ENOSYS,
        }
    }

    /// Correct programs meet it all the time, so it needs no explaining.
    pub fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::NoEvent | Self::NotConnected | Self::AlreadyEstablished | Self::Removed
        )
    }
}

/// Pads private data to the size that its message carries.
pub(super) fn padded<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    let (head, rest) = bytes.split_at_mut(header.len());
    head.copy_from_slice(header);
    let too_long = Error::PrivateData { length: data.len(), limit: rest.len() };
    rest.get_mut(..data.len()).ok_or(too_long)?.copy_from_slice(data);
    Ok(bytes)
}
