//! Why a request failed, as far as a look at both ends can show. Nothing here is a guess.

use crate::key_table::KeyTable;
use crate::summary::{Life, Mismatch, Notes, Seen};
use shm::Record;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use transport::{
    Access, Denial, FailedRequest, Failure, QpKind, QpState, QueuePair, Rejection, SourceTag,
    Status,
};
use wire::{Gid, Lid, Mtu, PKey, Psn, Qpn};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Finding {
    /// In the words of whoever knows: the fabric, or the system.
    #[error("{0}")]
    Unreachable(String),
    #[error("a connected QP cannot have a multicast address")]
    Multicast,
    #[error("its process has ended")]
    ProcessEnded,
    #[error(
        "no process at that address has that QP number: dest_qp_num is wrong, or its process ended before this QP was connected"
    )]
    NoOwner,
    #[error("no QP has had that number: dest_qp_num is wrong")]
    NeverExisted,
    #[error("it has been destroyed")]
    Destroyed,
    #[error("it is another type of QP")]
    OtherType,
    #[error("it is in state {0}")]
    State(QpState),
    #[error("it is connected to QP {0}, not to this one; check dest_qp_num at both ends")]
    OtherPeer(Qpn),
    #[error("there is no way back: the address that it is connected to leads nowhere")]
    NoWayBack,
    #[error(
        "this QP sends from {from} (sgid_index {index}) to {to}, which is not the address that the peer is connected to, reversed"
    )]
    OtherGids { from: Gid, index: u8, to: Gid },
    #[error(
        "this QP sends to LID {0}, which is not the address that the peer is connected to, reversed"
    )]
    OtherLid(Lid),
    #[error("its P_Key, {:#06x}, does not admit this QP's, {:#06x}", theirs.0, ours.0)]
    PKey { theirs: PKey, ours: PKey },
    #[error("it expects PSN {0}; this QP's sq_psn must equal the peer's rq_psn")]
    Psn(Psn),
    #[error("faults are being injected into the fabric's packets")]
    Faults,
    #[error("path_mtu is {} here and {} there; both ends must set the same", ours.bytes(), theirs.bytes())]
    Mtu { ours: Mtu, theirs: Mtu },
    #[error("its receive is too short for {0} bytes")]
    ShortReceive(u32),
    #[error("its QP does not grant {0}: see qp_access_flags and max_dest_rd_atomic there")]
    NotGranted(Access),
    #[error("an atomic's address, {0:#x}, must be a multiple of 8")]
    Misaligned(u64),
    #[error("{0}")]
    Denied(Denial),
}

/// A queue pair's peer, where a port can see it.
pub struct Peer<'a> {
    pub record: &'a Record,
    /// The record's, or the one that a shared receiver's copies have in common.
    pub cursor: &'a AtomicU64,
    pub keys: KeyTable<'a>,
    /// The tag and the GIDs that it sees on our packets.
    pub source: SourceTag,
    pub gids: Option<(Gid, Gid)>,
}

/// Whether the failure is that the peer did not answer.
pub fn is_silence(failure: &Failure) -> bool {
    failure.request.is_some() && failure.status == Some(Status::RetryExceeded)
}

pub fn examine(qp: &QueuePair, failure: &Failure, peer: &Peer<'_>) -> Option<Finding> {
    match failure.status? {
        Status::RetryExceeded => why_silent(qp, &failure.request?, peer),
        Status::RemoteAccess | Status::RemoteInvalidRequest => {
            why_refused(qp, &failure.request?, peer)
        }
        _ => None,
    }
}

/// The line that the user reads.
pub(crate) fn describe(qpn: Qpn, failure: &Failure, finding: Option<Finding>) -> String {
    let what = match (failure.request, failure.status) {
        (Some(request), Some(status)) => {
            format!("{} failed with {status}: ", request.action.completion_kind())
        }
        (None, Some(status)) => format!("a receive failed with {status}: "),
        (_, None) => String::new(),
    };
    let finding = finding.map(|finding| format!(": {finding}")).unwrap_or_default();
    format!("QP {qpn}: {what}{}{finding}", failure.cause)
}

fn why_silent(qp: &QueuePair, request: &FailedRequest, peer: &Peer<'_>) -> Option<Finding> {
    if Notes::in_record(peer.record).is_none() {
        let is_fresh = Life::in_record(peer.record) == Life::NONE;
        return Some(if is_fresh { Finding::NeverExisted } else { Finding::Destroyed });
    }
    let seen = Seen::in_record(peer.record)?;
    let (theirs, address) = (seen.summary.admission, qp.attributes().address);
    let Err(mismatch) = seen.summary.check(qp, peer.source) else {
        // With any PSN that was in flight, or the one after, it would have answered.
        let (expected, (oldest, frontier)) =
            (Psn::new(peer.cursor.load(Acquire) as u32), request.psns);
        return (expected.since(oldest) < 0 || expected.since(frontier) > 0)
            .then_some(Finding::Psn(expected));
    };
    Some(match mismatch {
        Mismatch::OtherPeer => Finding::OtherPeer(seen.summary.peer),
        Mismatch::Rejects(Rejection::State) => Finding::State(theirs.state),
        Mismatch::Rejects(Rejection::Service) => Finding::OtherType,
        Mismatch::Rejects(Rejection::PKey) => {
            Finding::PKey { theirs: theirs.pkey, ours: qp.pkey() }
        }
        Mismatch::Rejects(Rejection::Source) => match (peer.gids, address.global) {
            _ if theirs.source == SourceTag::NOWHERE => Finding::NoWayBack,
            (Some((from, to)), Some(global)) => {
                Finding::OtherGids { from, index: global.sgid_index, to }
            }
            _ => Finding::OtherLid(address.dlid),
        },
    })
}

fn why_refused(qp: &QueuePair, request: &FailedRequest, peer: &Peer<'_>) -> Option<Finding> {
    let (summary, attributes) = (Seen::in_record(peer.record)?.summary, qp.attributes());
    let (ours, theirs, length) = (attributes.path_mtu, summary.mtu, request.length);
    if Notes::in_record(peer.record)?.had_short_receive {
        return Some(Finding::ShortReceive(length));
    } else if ours != theirs && length > ours.bytes().min(theirs.bytes()) {
        return Some(Finding::Mtu { ours, theirs });
    }
    let (remote, needed) = request.action.remote()?;
    if !summary.granted.contains(needed) {
        return Some(Finding::NotGranted(needed));
    } else if needed == Access::REMOTE_ATOMIC && !remote.address.is_multiple_of(8) {
        return Some(Finding::Misaligned(remote.address));
    }
    let granted = peer.keys.find(remote.key).ok_or(Denial::Unknown(remote.key)).and_then(|found| {
        // Behind XRC the domain is the shared queue's, which the peer does not publish.
        let is_xrc = summary.admission.kind == QpKind::XrcReceive;
        let pd = if is_xrc { found.region.pd } else { summary.pd };
        found.region.grant_remote(remote, length, needed, (pd, attributes.dest_qp))
    });
    granted.err().map(Finding::Denied)
}
