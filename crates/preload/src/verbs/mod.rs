//! libibverbs, as programs link to it. This only converts: what a verb means is the adapter's.
//!
//! A verb's parameters are typed as what C must pass: a reference for a pointer that has to be
//! valid, and an [`object::Object`] for a pointer that an earlier verb returned. So `unsafe` is
//! left for the pointers inside structs, for which the verbs' manual pages are the contract.
//!
//! `exports.map` gives each exported verb its version. The header's inline functions reach the
//! rest through the tables in [`context`].
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod absent;
mod addresses;
mod buffers;
mod builder;
mod call;
mod completions;
mod context;
mod dma_handles;
mod domains;
mod event_queue;
mod events;
mod interruption;
mod kernel;
mod names;
mod object;
mod process;
mod queries;
mod queue_pairs;
mod regions;
mod requests;
mod routine;
mod shared_queues;
mod turn;
mod windows;

pub use process::has_unpolled_completions;
