//! One-sided requests that the initiator executes by itself, while the peer does nothing.
//!
//! The initiator runs the responder's check on what the peer has published. If anything is amiss
//! it declines, and the request goes down the ring for the owner to raise the error.

use super::copier::WORTH_A_WAKE_UP;
use super::hop::Hop;
use super::links::Link;
use super::summary::Seen;
use super::turns::Turns;
use super::views::Views;
use crate::resources::execute_atomic;
use crate::resources::keys;
use shm::Attention;
use shm::Direction;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use transport::{Access, RegionKind, Shortcut, Span};

/// Requests that follow each other this closely are a stream.
const STREAM_GAP: Duration = Duration::from_nanos(700);
/// A program that waits for each completion gains nothing from the ring.
const STREAM_DEPTH: u32 = 3;
/// The weight of recent requests at which a stream is better off in the ring.
const STREAM_WEIGHT: u32 = 16;

#[derive(Default)]
pub struct Shortcuts {
    views: Views,
    stream: Stream,
    turns: Turns,
}

/// Tells a stream of requests from single ones.
///
/// A system call is the quickest way for one request, but two cores that copy through the ring
/// move many more, unless the requests are long and the memory is on huge pages.
#[derive(Default)]
struct Stream {
    weight: u32,
    /// When the last request was done with, and how many frames had been pushed by then.
    last: (Duration, u32),
}

impl Stream {
    fn note(&mut self, shortcut: &Shortcut<'_>, pushed: u32) -> bool {
        let now = os::thread::now();
        let (then, pushed_then) = std::mem::replace(&mut self.last, (now, pushed));
        let own_frames = 1 + shortcut.length / shm::ring::LONGEST_BODY;
        let pipelined =
            self.weight >= STREAM_WEIGHT && pushed.wrapping_sub(pushed_then) > 2 * own_frames;
        // A long copy empties the caches, so the program is slower to post the next request.
        let gap = STREAM_GAP * own_frames;
        self.weight = if now - then < gap || pipelined {
            (self.weight + own_frames).min(2 * STREAM_WEIGHT)
        } else {
            self.weight / 2
        };
        self.weight >= STREAM_WEIGHT
    }
}

impl Link {
    pub fn take_shortcut(&mut self, shortcut: &Shortcut<'_>, hop: &Hop) -> bool {
        let Some(seen) = Seen::on(&self.board, hop.peer_index) else { return false };
        let (own, attributes) = (shortcut.qp, shortcut.qp.attributes());
        let peer = &seen.summary;
        let agreed = seen.expected_psn() == shortcut.psns.0
            && peer.state.receives()
            && peer.established
            && peer.is(own.config().kind)
            && (peer.peer, peer.mtu, peer.inbound_tag) == (own.number(), attributes.path_mtu, hop.outbound_tag)
            && peer.pkey.admits(own.pkey())
            && peer.granted.contains(shortcut.needed)
            // A responder with fewer read slots than its peer uses must get to say so.
            && (shortcut.needed == Access::REMOTE_WRITE || attributes.initiator_depth() <= peer.responder_depth);
        let key = shortcut.remote.key;
        let found = keys::on(&self.board, key);
        let (true, Some(found), Some(thread)) = (agreed, found, self.board.identity.thread())
        else {
            return false;
        };
        let owner = (peer.pd, attributes.dest_qp);
        let granted =
            found.region.grant_remote(shortcut.remote, shortcut.length, shortcut.needed, owner);
        let (Ok(target), RegionKind::Memory, 1..) = (granted, found.region.kind, shortcut.length)
        else {
            return false;
        };

        let (home, lease) = (self.home, &self.ours.lease);
        let still_granted = || found.is_current() && seen.is_current();
        let mappable = found.shared && self.board.identity.shares_ids_with(&home.board.identity);
        if mappable && !lease.maps_regions.load(Relaxed) {
            lease.maps_regions.store(true, Relaxed);
        }
        let done = if let Some(view) =
            mappable.then(|| self.shortcuts.views.of(key, &found, thread)).flatten()
        {
            let _held = lease.take_for_mapped(key, owner.1);
            still_granted() && copy_mapped(home, shortcut, view.translate(target.address))
        } else if shortcut.atomic.is_some() || self.peer_memory().is_none() {
            false
        } else {
            // In a stream over many queue pairs, each has only one request in flight.
            let goes_on =
                self.shortcuts.stream.weight >= STREAM_WEIGHT && self.outbox.may_have_backlog();
            let may_stream = (shortcut.unpolled >= STREAM_DEPTH || goes_on)
                && !mappable
                && !self.outruns_the_ring(key, shortcut.length)
                && self.peer != home.member;
            if may_stream && self.shortcuts.stream.note(shortcut, self.outbox.pushed()) {
                if shortcut.length >= WORTH_A_WAKE_UP || self.board.attention() != Attention::Asleep
                {
                    return false;
                }
                self.alert();
            }
            let writes = shortcut.needed == Access::REMOTE_WRITE;
            let direction = if writes { Direction::ToPeer } else { Direction::FromPeer };
            let copied = self.copy((direction, shortcut.local, target), key, still_granted);
            if may_stream {
                self.shortcuts.stream.last.0 = os::thread::now();
            }
            copied
        };
        if done {
            seen.advance_to(shortcut.psns.1);
            if shortcut.needed == Access::REMOTE_WRITE && self.peer != home.member {
                self.shortcuts.turns.offer(&self.ours.lease, &self.theirs.lease);
            }
        }
        done
    }

    /// Lets go of the memory of regions that the peer has deregistered.
    pub fn forget_stale_views(&mut self) {
        let mut views = std::mem::take(&mut self.shortcuts.views);
        views.retain(|key, stamp| self.key_is_current(key, stamp));
        self.shortcuts.views = views;
    }
}

/// Executes the request on the peer's memory, which is mapped here at `target`.
fn copy_mapped(home: &crate::home::Home, shortcut: &Shortcut<'_>, mut target: u64) -> bool {
    if let Some(operation) = shortcut.atomic {
        let aligned = (shortcut.remote.address | target).is_multiple_of(8);
        if aligned {
            home.memory
                .scatter(&execute_atomic(home, target, operation).to_ne_bytes(), shortcut.local);
        }
        return aligned;
    }
    // The null region has no bytes to copy.
    if shortcut.local.iter().any(|span| span.address == 0) {
        return false;
    }
    for &Span { address, length } in shortcut.local {
        let (from, to) = if shortcut.needed == Access::REMOTE_WRITE {
            (address, target)
        } else {
            (target, address)
        };
        home.memory.copy(from, to, length);
        target += u64::from(length);
    }
    true
}
