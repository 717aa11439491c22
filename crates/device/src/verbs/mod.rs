//! The verbs, as methods of the [`Device`](crate::Device).
//!
//! Each does all that can fail before it changes anything.

pub mod addresses;
pub mod data;
pub mod memory;
pub mod queue_pairs;
pub mod queues;
mod xrc;
