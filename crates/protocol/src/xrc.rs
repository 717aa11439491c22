//! XRC domains that a file names, and that therefore span processes.
//!
//! The daemon owns such a domain's receiving queue pairs. Each member of the domain has a copy of
//! each, and executes the requests for its own SRQs.

use serde::{Deserialize, Serialize};
use transport::{Attributes, QpEvent};
use wire::Qpn;

/// A fabric never reuses one, and 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DomainId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
}

/// What `O_CREAT` and `O_EXCL` ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opening {
    Existing,
    Either,
    New,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Domain`]. A member leaves once, however often it has joined.
    Join(FileIdentity, Opening),
    Leave(DomainId),
    /// Answered by [`Reply::Receiver`]. The member has a handle for it.
    Create(DomainId),
    /// Takes another handle.
    Open(DomainId, Qpn),
    /// A receiver goes with its last handle.
    Close(Qpn),
    /// Passes a change on to every copy.
    Change(Qpn, Change),
    /// Moves every copy to the error state, unless the receiver has been reset since one failed.
    Fail(Qpn),
    /// Answered by [`Reply::News`]. The fabric's epoch changes when there is some.
    TakeNews,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Domain(DomainId),
    Receiver(Qpn),
    News(Vec<News>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct News {
    pub domain: DomainId,
    pub receiver: Qpn,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Change {
    Created,
    Modified(Attributes),
    Event(QpEvent),
    Destroyed,
}
