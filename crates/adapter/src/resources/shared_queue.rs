//! A shared receive queue.

use super::Users;
use crate::Cookie;
use std::collections::VecDeque;
use transport::{Pd, ReceiveQueue};
use wire::Qpn;

pub struct SharedQueue {
    pub receives: ReceiveQueue,
    pub pd: Pd,
    pub cookie: Cookie,
    /// Falling below this raises an event and disarms it; 0 is disarmed.
    pub limit: u32,
    pub users: Users,
    /// An XRC queue's number. It is drawn from the QP numbers, so no other process has it.
    pub number: Option<Qpn>,
    /// Queue pairs whose peers wait for a receive here, longest first.
    pub starving: VecDeque<Qpn>,
}
