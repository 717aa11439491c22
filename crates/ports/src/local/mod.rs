//! Between processes of one fabric.
//!
//! Two lanes that talk have a [`link`], whose rings carry packets as [`frames`]. That is the plain
//! path. A one-sided request may instead take a [`shortcut`]: its initiator checks what the peer has
//! published, and copies by itself. A long message may be one of the [`loans`], which its receiver
//! copies. Both use the [`copier`].

mod batching;
pub mod copier;
pub mod frames;
pub mod hop;
pub mod intake;
pub mod link;
pub mod links;
mod loans;
pub mod peer;
pub mod revocation;
mod shortcut;
mod stream;
mod turns;
mod views;
