//! The direct path, between processes of one fabric.
//!
//! Packets cross a pair's rings as [`frames`]. A one-sided request may instead take a
//! [`shortcut`]: its initiator checks the peer's [`summary`] and keys, and copies by itself.
//! A long message may be one of the [`loans`], which its receiver copies. Both use the [`copier`].

mod copier;
pub mod frames;
pub mod hop;
pub mod intake;
pub mod links;
mod loans;
pub mod pace;
mod shortcut;
pub mod summary;
mod turns;
mod views;
