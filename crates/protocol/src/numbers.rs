//! What the daemon hands out.

use serde::{Deserialize, Serialize};

/// A process that has opened the device. A fabric never reuses an id, and 0 is nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberId(pub u32);

/// One of a member's ways in and out. Queue pairs in different lanes share no queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane(pub u8);

impl Lane {
    pub const COUNT: usize = 32;

    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A member's lane: what a queue pair's packets are addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Station {
    pub member: MemberId,
    pub lane: Lane,
}
