//! One-sided requests that the initiator executes by itself, while the peer does nothing.
//!
//! The initiator runs the responder's checks on what the peer has published. If anything is amiss
//! it declines, and the request goes down the ring for the owner to raise the error.

use super::copier::{self, WORTH_A_WAKE_UP, WORTH_SHARING, execute_atomic};
use super::link::Link;
use super::peer::Peer;
use crate::accelerations::Setting;
use crate::accounts::Accounts;
use device::{Allowance, Found, Seen};
use pinning::ProgramMemory;
use shm::{Attention, Direction, Subject};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use transport::{Access, RegionKind, Shortcut, SourceTag, Span, Spans};
use wire::{Counter, Key};

/// Why a request takes the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decline {
    SwitchedOff,
    /// The peer has something to do first: to hear of the link, of the fabric's latest change, or of
    /// the connection's first request.
    NotInStep,
    /// The responder would refuse it, or must be the one to check it.
    NotAdmitted,
    /// Neither a mapping nor a system call reaches the memory.
    OutOfReach,
    /// It is part of a stream, for which the ring is faster.
    InStream,
}

impl Decline {
    pub fn counter(self) -> Counter {
        match self {
            Self::SwitchedOff => Counter::ShortcutSwitchedOff,
            Self::NotInStep => Counter::ShortcutNotInStep,
            Self::NotAdmitted => Counter::ShortcutNotAdmitted,
            Self::OutOfReach => Counter::ShortcutOutOfReach,
            Self::InStream => Counter::ShortcutInStream,
        }
    }
}

/// Whether even a stream of such requests, on the peer's region under `key`, is better off here.
#[inline]
pub fn outruns_the_ring(link: &Link, key: Key, length: u32) -> bool {
    let pays =
        || length >= WORTH_SHARING && link.peer.key(key).is_some_and(|found| found.is_huge());
    link.home.accelerations.shortcuts.applies(pays) && copier::peer_memory(link).is_some()
}

/// A request that the peer would execute, and where.
struct Grant<'a> {
    seen: Seen<'a>,
    found: Found<'a>,
    target: Span,
}

#[inline(always)]
fn admit<'a>(
    peer: &'a Peer,
    index: u32,
    request: &Shortcut<'_>,
    source: SourceTag,
) -> Result<Grant<'a>, Decline> {
    let seen = peer.qp(index).and_then(Seen::in_record).ok_or(Decline::NotAdmitted)?;
    let (summary, attributes) = (&seen.summary, request.qp.attributes());
    let agrees = summary.check(request.qp, source).is_ok()
        && (seen.expected_psn(), summary.mtu) == (request.psns.0, attributes.path_mtu)
        && summary.granted.contains(request.needed)
        // A responder with fewer read slots than its peer uses must get to say so.
        && (request.needed == Access::REMOTE_WRITE || attributes.initiator_depth() <= summary.responder_depth);
    let found = peer.key(request.remote.key).filter(|_| agrees).ok_or(Decline::NotAdmitted)?;
    let owner = (summary.pd, attributes.dest_qp);
    let granted = found.region.grant_remote(request.remote, request.length, request.needed, owner);
    match (granted, found.region.kind, request.length) {
        _ if !summary.established => Err(Decline::NotInStep),
        _ if !found.is_in_place() => Err(Decline::OutOfReach),
        (Ok(target), RegionKind::Memory, 1..) => Ok(Grant { seen, found, target }),
        _ => Err(Decline::NotAdmitted),
    }
}

/// Executes the next piece of a request for the queue pair at `index` in the peer's table, which
/// sees our packets come from `source`. Returns how many of the request's bytes are done.
pub fn take(
    link: &mut Link,
    accounts: &Accounts,
    (index, source): (u32, SourceTag),
    request: &Shortcut<'_>,
) -> Result<u32, Decline> {
    let (home, key) = (link.home, request.remote.key);
    if home.accelerations.shortcuts == Setting::Off {
        return Err(Decline::SwitchedOff);
    }
    link.peer.map_keys().map_err(|_| Decline::OutOfReach)?;
    let is_in_step = link.peer.board.epoch.load(Acquire) == home.tables.fabric.epoch();
    let lease =
        &link.inbox.as_ref().filter(|_| is_in_step).ok_or(Decline::NotInStep)?.channel().lease;
    let identity = &link.peer.board.identity;
    let thread = identity.thread().ok_or(Decline::NotAdmitted)?;
    let Grant { seen, found, target } = admit(&link.peer, index, request, source)?;

    let bytes = request.copied..request.length.min(request.copied + Allowance::BYTES);
    let mut piece = Spans::new();
    let local = if bytes.len() == request.length as usize {
        request.local
    } else {
        piece.extend(Span::parts(request.local, bytes.clone()));
        &piece
    };
    let (target, subject) =
        (target.part(bytes.clone()), Subject(key, request.qp.attributes().dest_qp));
    let still_granted = || found.is_in_place() && seen.is_current();
    let writes = request.needed == Access::REMOTE_WRITE;

    let views = home.accelerations.views;
    let mappable =
        found.shared && views != Setting::Off && identity.shares_ids_with(&home.board.identity);
    if mappable && lease.maps_regions.load(Relaxed) == 0 {
        lease.maps_regions.store(1, Relaxed);
    }
    let is_copied = if let Some(view) =
        mappable.then(|| link.views.of(key, &found, thread, views)).flatten()
    {
        let _held = lease.take_for_mapped(subject);
        let is_copied = still_granted()
            && copy_mapped(link.memory, request, local, view.translate(target.address));
        is_copied.then(|| accounts.count(Counter::MappedCopy)).is_some()
    } else if request.atomic.is_some() || copier::peer_memory(link).is_none() {
        false
    } else {
        let may_stream = link.stream.is_possible(request.unpolled, link.outbox.may_have_backlog())
            && !mappable
            && request.copied == 0
            && !outruns_the_ring(link, key, request.length)
            && !link.leads_home();
        if may_stream && link.stream.note(request.length, link.outbox.pushed()) {
            if request.length >= WORTH_A_WAKE_UP || link.mailbox.attention() != Attention::Asleep {
                return Err(Decline::InStream);
            }
            link.wake();
        }
        let direction = if writes { Direction::ToPeer } else { Direction::FromPeer };
        let is_copied =
            copier::copy((link, accounts), (direction, local, target), subject, still_granted);
        if may_stream {
            link.stream.note_copied();
        }
        is_copied
    };
    if !is_copied {
        return Err(Decline::OutOfReach);
    }
    if bytes.end == request.length {
        seen.advance_to(request.psns.1);
        if writes && !link.leads_home() {
            link.turns.offer(lease, &link.outbox.channel().lease);
        }
    }
    Ok(bytes.end)
}

/// Executes the request on the peer's memory, which is mapped here at `target`.
fn copy_mapped(
    memory: ProgramMemory,
    request: &Shortcut<'_>,
    local: &[Span],
    mut target: u64,
) -> bool {
    if let Some(operation) = request.atomic {
        let aligned = (request.remote.address | target).is_multiple_of(8);
        if aligned {
            memory.scatter(
                &execute_atomic(memory, Span::unpinned(target, 8), operation).to_ne_bytes(),
                local,
            );
        }
        return aligned;
    }
    // The null region has no bytes to copy.
    if local.iter().any(|span| span.address == 0) {
        return false;
    }
    memory.in_place(local, |pages| {
        for &Span { address, length, .. } in local {
            let (from, to) = if request.needed == Access::REMOTE_WRITE {
                (address, target)
            } else {
                (target, address)
            };
            pages.copy(from, to, length);
            target += u64::from(length);
        }
        true
    })
}
