//! How much a queue holds. Sizes round up as on mlx5, whose slack programs come to rely on.

use crate::error::require;
use crate::{Error, QpKind, limits};

/// mlx5 lays requests out in blocks of this many bytes, and their parts in segments.
const BLOCK: u32 = 64;
const SEGMENT: u32 = 16;
/// What stands before inline data.
const INLINE_HEADER: u32 = 4;

/// `struct ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacities {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// The bulkiest kind of request that a send queue has room for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bulkiest {
    Send,
    WriteOrRead,
    Atomic,
    #[default]
    Bind,
}

impl Bulkiest {
    /// The bytes of a request that hold neither SGEs nor data: mlx5's `sq_overhead`.
    fn overhead(self, kind: QpKind) -> u32 {
        let segments = match self {
            Self::Send => 1,
            Self::WriteOrRead => 2,
            Self::Atomic => 3,
            Self::Bind => 12,
        };
        match kind {
            QpKind::Ud => BLOCK,
            QpKind::XrcSend | QpKind::XrcReceive => (segments + 1) * SEGMENT,
            QpKind::Rc | QpKind::Uc => segments * SEGMENT,
        }
    }
}

impl Capacities {
    /// What a queue pair gets if it asks for these. It can be asked for in turn.
    pub(crate) fn granted(mut self, kind: QpKind, bulkiest: Bulkiest) -> Result<Self, Box<Error>> {
        self.check()?;
        self.round_sends(bulkiest.overhead(kind));
        self.round_receives();
        Ok(self)
    }

    /// As `mlx5_calc_sq_size` does.
    fn round_sends(&mut self, overhead: u32) {
        if self.max_send_wr == 0 {
            return;
        }
        let inline =
            if self.max_inline_data == 0 { 0 } else { INLINE_HEADER + self.max_inline_data };
        let request = (overhead + inline.max(self.max_send_sge * SEGMENT)).next_multiple_of(BLOCK);
        let queue = (self.max_send_wr * request).next_power_of_two();
        self.max_send_wr = (queue / request).min(limits::QUEUE_DEPTH);
        self.max_inline_data =
            (request - overhead).saturating_sub(INLINE_HEADER).min(limits::INLINE_BYTES);
    }

    /// As `mlx5_calc_rq_size` does.
    fn round_receives(&mut self) {
        let sges = self.max_recv_sge.next_power_of_two();
        (self.max_recv_wr, self.max_recv_sge) = match self.max_recv_wr {
            0 => (0, 0),
            asked => (asked.next_power_of_two().max(BLOCK / SEGMENT / sges), sges),
        };
    }

    fn check(&self) -> Result<(), Box<Error>> {
        for (name, asked, limit) in [
            ("max_send_wr", self.max_send_wr, limits::QUEUE_DEPTH),
            ("max_recv_wr", self.max_recv_wr, limits::QUEUE_DEPTH),
            ("max_send_sge", self.max_send_sge, limits::SGES),
            ("max_recv_sge", self.max_recv_sge, limits::SGES),
        ] {
            require!(
                asked <= limit,
                Invalid,
                "{name} is {asked}, above the device's limit of {limit}"
            );
        }
        let (asked, limit) = (self.max_inline_data, limits::INLINE_BYTES);
        require!(
            asked <= limit,
            InlineLimit,
            "max_inline_data is {asked}, above the device's limit of {limit}"
        );
        Ok(())
    }
}

/// For a CQ's entries, and an SRQ's receives and SGEs (`create_cq`, `mlx5_alloc_srq_buf`). Each has
/// room for a power of two, of which the device keeps one.
pub fn round_up_less_one(asked: u32, limit: u32) -> u32 {
    ((asked.max(1) + 1).next_power_of_two() - 1).min(limit)
}
