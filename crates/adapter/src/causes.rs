//! Says why something failed: on standard error, and to the daemon for `softhca status`.

use crate::daemon::Daemon;
use crate::direct::summary::Seen;
use crate::paths::Paths;
use crate::queue_pairs::Qp;
use crate::resources::keys;
use protocol::{Reach, Request};
use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Action, Denial, Failure, QpKind, QpState, Status};

/// This many lines may come at once; after that, one a second.
const BURST: u64 = 10;

/// Prints one line about a failure, unless the user wants quiet or there have been too many.
#[cold]
pub fn report(subject: &str, cause: impl Display) {
    say(format_args!("{subject}: {cause}"));
}

fn say(line: std::fmt::Arguments<'_>) {
    /// The second up to which earlier lines have used the allowance.
    static SPENT_UNTIL: AtomicU64 = AtomicU64::new(0);
    static SUPPRESSED: AtomicU64 = AtomicU64::new(0);
    let second = os::thread::now().as_secs() + BURST;
    let spend = |spent: u64| (spent < second).then(|| spent.max(second - BURST) + 1);
    if SPENT_UNTIL.fetch_update(Relaxed, Relaxed, spend).is_err() {
        SUPPRESSED.fetch_add(1, Relaxed);
        return;
    }
    let cause = match SUPPRESSED.swap(0, Relaxed) {
        0 => line.to_string(),
        count => format!("{line} (and {count} more not shown)"),
    };
    // There is nowhere else to say that either of these failed.
    if std::env::var_os(protocol::environment::QUIET).is_none() {
        let _ =
            rustix::io::write(rustix::stdio::stderr(), format!("softhca: {cause}\n").as_bytes());
    }
    // The adapter's own connection may be in use, and the failure may come before there is one.
    let _ = Daemon::connect().and_then(|daemon| daemon.tell(Request::Report { cause }));
}

/// Reports a queue pair's failure, with what only the view of both ends can add.
pub fn explain(qp: &Qp, failure: &Failure, paths: &mut Paths) {
    let (qpn, cause) = (qp.core.number(), &failure.cause);
    let what = match (&failure.request, failure.status) {
        (Some((action, _)), Some(status)) => {
            format!("{} failed with {status}: ", action.completion_kind())
        }
        (None, Some(status)) => format!("a receive failed with {status}: "),
        (_, None) => String::new(),
    };
    let finding = match (&failure.request, failure.status) {
        (Some(_), Some(Status::RetryExceeded)) => why_silent(qp, paths),
        (Some((action, length)), Some(Status::RemoteAccess | Status::RemoteInvalidRequest)) => {
            why_refused(qp, action, *length, paths)
        }
        _ => None,
    };
    let finding = finding.map(|finding| format!(": {finding}")).unwrap_or_default();
    say(format_args!("QP {qpn}: {what}{cause}{finding}"));
}

fn why_silent(qp: &Qp, paths: &mut Paths) -> Option<String> {
    let (own, attributes) = (qp.core.number(), qp.core.attributes());
    let known = paths.routes.get(qp.path.as_ref()?, &paths.daemon);
    let (tag, gids) = (known.outbound_tag, known.route.gids);
    match &known.route.reach {
        Reach::Port { .. } => {}
        Reach::Nowhere { cause } => return Some(cause.clone()),
        Reach::Group { .. } => {
            return Some("a connected QP cannot have a multicast address".into());
        }
        Reach::Network => return None,
    }
    let link = paths.link_to_peer(qp).map(|(link, index)| (&paths.links[link], index));
    let Some(seen) =
        link.and_then(|(link, index)| Seen::on(&link.board, index).filter(|_| link.is_alive()))
    else {
        return Some("no such QP is at that address: dest_qp_num is wrong, or the QP or its process has gone".into());
    };
    let (peer, expected, sent) = (seen.summary, seen.expected_psn(), qp.core.unacknowledged_psn());
    let kind = qp.core.config().kind;
    Some(if !peer.is(if kind == QpKind::XrcSend { QpKind::XrcReceive } else { kind }) {
        "it is another type of QP".into()
    } else if matches!(peer.state, QpState::Reset | QpState::Init | QpState::Error) {
        format!("it is in state {}", peer.state)
    } else if peer.peer != own {
        format!(
            "it is connected to QP {}, not to this one; check dest_qp_num at both ends",
            peer.peer
        )
    } else if peer.inbound_tag != tag {
        let sending = match (gids, attributes.address.global) {
            (Some((from, to)), Some(global)) => {
                format!("from {from} (sgid_index {}) to {to}", global.sgid_index)
            }
            _ => format!("to LID {}", attributes.address.dlid),
        };
        format!(
            "this QP sends {sending}, which is not the address that the peer is connected to, reversed"
        )
    } else if !peer.pkey.admits(qp.core.pkey()) {
        format!(
            "its P_Key, {:#06x}, does not admit this QP's, {:#06x}",
            peer.pkey.0,
            qp.core.pkey().0
        )
    } else if paths.faulty {
        "faults are being injected into the fabric's packets".into()
    } else if expected != sent {
        format!("it expects PSN {expected}; this QP's sq_psn must equal the peer's rq_psn")
    } else {
        return None;
    })
}

fn why_refused(qp: &Qp, action: &Action, length: u32, paths: &mut Paths) -> Option<String> {
    let (link, index) = paths.link_to_peer(qp)?;
    let link = &paths.links[link];
    let (peer, attributes) = (Seen::on(&link.board, index)?.summary, qp.core.attributes());
    let (own_mtu, peer_mtu) = (attributes.path_mtu.bytes(), peer.mtu.bytes());
    if own_mtu != peer_mtu && length > own_mtu.min(peer_mtu) {
        return Some(format!(
            "path_mtu is {own_mtu} here and {peer_mtu} there; both ends must set the same"
        ));
    }
    let Some((remote, needed)) = action.remote() else {
        return Some(format!("its receive may be too short for {length} bytes"));
    };
    if !peer.granted.contains(needed) {
        return Some(format!(
            "its QP does not grant {needed}: see qp_access_flags and max_dest_rd_atomic there"
        ));
    }
    if needed == transport::Access::REMOTE_ATOMIC && !remote.address.is_multiple_of(8) {
        return Some(format!(
            "an atomic's address, {:#x}, must be a multiple of 8",
            remote.address
        ));
    }
    let region = keys::on(&link.board, remote.key).ok_or(Denial::Unknown(remote.key));
    let granted = region.and_then(|found| {
        // Behind XRC the domain is the shared queue's, which the peer does not publish.
        let pd = if peer.is(QpKind::XrcReceive) { found.region.pd } else { peer.pd };
        found.region.grant_remote(remote, length, needed, (pd, attributes.dest_qp))
    });
    granted.err().map(|denial| denial.to_string())
}
