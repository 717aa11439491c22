//! The verbs, as methods of the [`Adapter`](crate::Adapter).

pub mod addresses;
pub mod data;
pub mod memory;
pub mod queue_pairs;
pub mod queues;
