//! The character devices that the daemon serves, in the terms that both sides use.

use serde::{Deserialize, Serialize};

/// A file under `/dev/infiniband`. Management files are numbered from 0, one for each port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceFile {
    RdmaCm,
    Umad(u8),
    Issm(u8),
    /// Programs look for it, but the library takes the place of its commands.
    Uverbs,
}

impl DeviceFile {
    pub fn named(name: &str) -> Option<Self> {
        match name.split_at_checked(4)? {
            ("rdma", "_cm") => Some(Self::RdmaCm),
            ("uver", "bs0") => Some(Self::Uverbs),
            ("umad", number) => number.parse().ok().map(Self::Umad),
            ("issm", number) => number.parse().ok().map(Self::Issm),
            _ => None,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::RdmaCm => "rdma_cm".into(),
            Self::Uverbs => "uverbs0".into(),
            Self::Umad(number) => format!("umad{number}"),
            Self::Issm(number) => format!("issm{number}"),
        }
    }

    /// The major and minor device numbers, as Linux assigns them.
    pub fn numbers(self) -> (u32, u32) {
        match self {
            Self::RdmaCm => (10, 121),
            Self::Umad(number) => (231, number.into()),
            Self::Issm(number) => (231, 64 + u32::from(number)),
            Self::Uverbs => (231, 192),
        }
    }
}

/// One open of a device file, shared by its duplicates in every process: the inode number of the
/// socket that stands for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId(pub u32);

/// A system call on a device file, with the program's memory copied in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    Write(#[serde(with = "serde_bytes")] Vec<u8>),
    Read {
        capacity: u32,
    },
    Ioctl {
        request: u32,
        argument: Vec<u8>,
    },
    /// No system call. It succeeds if the next `rdma_cm` event is a disconnection, and makes the file
    /// readable anew.
    PutOffDisconnection,
}

/// What came of an [`Operation`]. A failure can have bytes for the program too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// 0 for success.
    pub errno: i32,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl From<rustix::io::Result<Vec<u8>>> for Outcome {
    fn from(result: rustix::io::Result<Vec<u8>>) -> Self {
        match result {
            Ok(bytes) => Self { errno: 0, bytes },
            Err(errno) => Self { errno: errno.raw_os_error(), bytes: Vec::new() },
        }
    }
}

/// What the bytes of an [`Outcome`] hold after a write to [`DeviceFile::RdmaCm`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CommandResult {
    /// Where in the program's memory `bytes` belong.
    pub address: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Why the command failed, or why the event that it fetched reports a failure.
    pub cause: Option<String>,
    pub foreseen: Vec<Foreseen>,
}

/// The answer to a query that has not been made yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Foreseen {
    /// The command, the identifier and the subject.
    pub query: [u32; 3],
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl CommandResult {
    pub fn into_outcome(self, errno: i32) -> Outcome {
        Outcome { errno, bytes: postcard::to_allocvec(&self).expect("a vector can grow") }
    }

    pub fn of(outcome: &Outcome) -> rustix::io::Result<Self> {
        postcard::from_bytes(&outcome.bytes).map_err(|_| rustix::io::Errno::PROTO)
    }
}
