//! What verbs mean: queue pairs, keys and reliability, without I/O or a clock.
//!
//! A [`QueuePair`] has three roles. Its *requester* turns posted work into packets, its
//! *completer* turns responses into completions, and its *responder* executes the peer's requests.
//! It reaches memory and queues through a [`Device`], and sends through a [`Carrier`].
//!
//! A packet here may carry many MTUs of payload and so stand for many PSNs. Shared memory moves
//! such a packet whole and a network cuts it up, so both paths run the same logic.
//!
//! The caller's part: after [`QueuePair::post_send`], [`QueuePair::receive`],
//! [`QueuePair::modify`] or [`QueuePair::tick`], call [`QueuePair::transmit`]; and call `tick`
//! about once a millisecond, or at the deadline it last returned, while
//! [`QueuePair::needs_tick`].
#![forbid(unsafe_code)]

mod admission;
mod attributes;
mod capacities;
mod completer;
mod completion;
mod congestion;
mod error;
mod memory;
mod payload;
mod posting;
mod queue_pair;
mod receive_queue;
mod replies;
mod requester;
mod responder;
mod slots;
mod surroundings;
mod timer;
mod transitions;
mod work;

pub mod limits;

pub use admission::{Admission, Rejection, SourceTag};
pub use attributes::{AttributeMask, Attributes, QpKind, QpState};
pub use capacities::{Bulkiest, Capacities, round_up_less_one};
pub use completion::{Completion, CompletionKind, Origin, Slot};
pub use congestion::{CongestionWindow, Feedback};
pub use error::{Error, ErrorKind, FailedRequest, Failure};
pub use memory::{Access, Denial, Pd, Region, RegionKind, Sge, Spans};
pub use payload::{Borrower, Payload};
pub use queue_pair::{PortFacts, QpConfig, QueuePair, Receives};
pub use receive_queue::ReceiveQueue;
pub use slots::Slots;
pub use surroundings::{
    Arrival, AtomicOperation, Carrier, Cq, Device, Packet, QpEvent, Shortcut, Srq, SrqBinding, Xrcd,
};
pub use timer::Patience;
pub use wire::Span;
pub use wire::Status;
pub use work::{Action, Bind, Datagram, Path, SendFlags, SendRequest, Target};
