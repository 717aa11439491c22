//! The state table: which attributes each transition needs and allows.

use crate::error::require;
use crate::{AttributeMask as Mask, Error, ErrorKind, QpKind, QpState};

/// The required and the optional attributes, if the transition exists.
fn rule(kind: QpKind, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let none = Mask::empty();
    // Reliable QPs take what UC takes, and more.
    let by_kind = |datagram: Mask, connected: Mask, reliable: Mask| match kind {
        QpKind::Ud => datagram,
        QpKind::Uc => connected,
        _ => connected | reliable,
    };
    let initial = Mask::PKEY_INDEX | Mask::PORT | by_kind(Mask::QKEY, Mask::ACCESS_FLAGS, none);
    let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let connection = Mask::ALT_PATH | Mask::ACCESS_FLAGS;
    let running = Mask::CUR_STATE
        | by_kind(Mask::QKEY, connection | Mask::PATH_MIG_STATE, Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, Reset) => (none, none),
        (Reset, Init) => (initial, none),
        (Reset, _) => return None,
        (_, Error) => (none, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            by_kind(none, peer, responder),
            Mask::PKEY_INDEX | by_kind(Mask::QKEY, connection, none),
        ),
        (Rtr, Rts) => (Mask::SQ_PSN | by_kind(none, none, requester), running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => {
            let connected = connection | Mask::AV | Mask::PATH_MIG_STATE;
            (
                none,
                Mask::PKEY_INDEX
                    | by_kind(Mask::QKEY, connected, Mask::PORT | requester | responder),
            )
        }
        (Sqe, Rts) => (none, Mask::CUR_STATE | by_kind(Mask::QKEY, Mask::ACCESS_FLAGS, none)),
        _ => return None,
    })
}

/// An XRC queue pair has one role, and ignores the attributes of the other.
fn ignored(kind: QpKind) -> Mask {
    match kind {
        QpKind::XrcSend => Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
        QpKind::XrcReceive => Mask::MAX_QP_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY,
        _ => Mask::empty(),
    }
}

/// Checks a transition, and returns the attributes that take effect.
pub(crate) fn check(
    kind: QpKind,
    from: QpState,
    to: QpState,
    mask: Mask,
) -> Result<Mask, Box<Error>> {
    let unknown = mask.bits() & !Mask::all().bits();
    require!(unknown == 0, Unsupported, "the attribute mask has unknown bits {unknown:#x}");
    let Some((required, optional)) = rule(kind, from, to) else {
        return Err(Error::new(ErrorKind::Invalid, || format!("no QP can go from {from} to {to}")));
    };
    let mask = mask - ignored(kind);
    let missing = required - ignored(kind) - mask;
    let forbidden = mask - required - optional - Mask::STATE - Mask::RATE_LIMIT;
    let faults: Vec<String> = [("lacks", missing), ("must not have", forbidden)]
        .iter()
        .filter(|(_, attributes)| !attributes.is_empty())
        .map(|(verb, attributes)| format!("{verb} {attributes}"))
        .collect();
    require!(
        faults.is_empty(),
        Invalid,
        "{kind} from {from} to {to}: the mask {}",
        faults.join(" and ")
    );
    let unbuilt = mask & (Mask::ALT_PATH | Mask::RATE_LIMIT);
    require!(unbuilt.is_empty(), Unsupported, "the device does not support {unbuilt}");
    Ok(mask)
}

#[cfg(test)]
mod tests {
    use super::*;
    use QpState::*;

    #[test]
    fn required_masks_are_the_kernels() {
        let required = |kind, from, to| (rule(kind, from, to).unwrap().0 | Mask::STATE).bits();
        let kinds = [QpKind::Ud, QpKind::Uc, QpKind::Rc];
        assert_eq!(kinds.map(|kind| required(kind, Reset, Init)), [0x71, 0x39, 0x39]);
        assert_eq!(kinds.map(|kind| required(kind, Init, Rtr)), [1, 0x101181, 0x129181]);
        assert_eq!(kinds.map(|kind| required(kind, Rtr, Rts)), [0x10001, 0x10001, 0x12e01]);
    }

    #[test]
    fn a_refusal_names_the_missing_and_the_forbidden() {
        let mask = Mask::STATE | Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY;
        assert_eq!(
            check(QpKind::Rc, Reset, Init, mask).unwrap_err().cause,
            "RC from RESET to INIT: the mask lacks IBV_QP_ACCESS_FLAGS and must not have IBV_QP_QKEY"
        );
        assert!(check(QpKind::Rc, Rtr, Rtr, Mask::STATE).is_err());
        assert!(check(QpKind::Rc, Reset, Error, Mask::STATE).is_err());
    }
}
