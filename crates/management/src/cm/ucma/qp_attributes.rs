//! The attributes with which librdmacm takes a QP through its states.
//!
//! The connection manager never touches the QP itself, which need not even exist.

use super::answers::address_vector;
use super::{Call, Response, abi};
use crate::cm::ib::{Exchange, State};
use crate::cm::rdma::{Identifier, Service};
use crate::cm::{Error, LocalPort};
use wire::cm::Transport;
use zerocopy::FromZeros;

/// `enum ibv_qp_state`.
pub mod state {
    pub const INIT: u32 = 1;
    pub const READY_TO_RECEIVE: u32 = 2;
    pub const READY_TO_SEND: u32 = 3;
    pub const ERROR: u32 = 6;
}

/// `enum ibv_qp_attr_mask`.
mod mask {
    pub const STATE: u32 = 1;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const DEST_QPN: u32 = 1 << 20;
}

/// `enum ibv_access_flags`.
const REMOTE_WRITE: u32 = 1 << 1;
const REMOTE_READ_AND_ATOMIC: u32 = 1 << 2 | 1 << 3;
const FLUSH: u32 = 1 << 8 | 1 << 9;

impl Call<'_> {
    pub(super) fn qp_attributes(&mut self, command: abi::Query) -> Result<Response, Error> {
        let id = self.manager.get(self.find(command.id)?);
        let device = id.device.ok_or(Error::Invalid("the identifier is bound to no device"))?;
        let state = command.subject;
        if state > state::ERROR {
            return Err(Error::Invalid("no QP state has this number"));
        }
        let initial = abi::QpAttributes {
            mask: mask::STATE | mask::PKEY_INDEX | mask::PORT,
            state,
            pkey_index: device.pkey_index,
            port: device.number,
            ..FromZeros::new_zeroed()
        };
        let attributes = match (id.service, self.manager.exchange_of(id)) {
            (Service::Datagram, _) => {
                abi::QpAttributes { mask: initial.mask | mask::QKEY, qkey: id.qkey().0, ..initial }
            }
            (_, None) if state == state::INIT => {
                abi::QpAttributes { mask: initial.mask | mask::ACCESS_FLAGS, ..initial }
            }
            (_, exchange) => exchange
                .and_then(|exchange| connected(id, &device, exchange, initial))
                .ok_or(Error::Invalid("the connection has not reached that state, or is over"))?,
        };
        self.respond(command.response, size_of_val(&attributes), |_| Ok(attributes))
    }
}

fn connected(
    id: &Identifier,
    device: &LocalPort,
    exchange: &Exchange,
    initial: abi::QpAttributes,
) -> Option<abi::QpAttributes> {
    let knows_peer = match exchange.state {
        State::RequestSent => false,
        State::RequestReceived | State::ReplySent | State::ReplyReceived | State::Established => {
            true
        }
        _ => return None,
    };
    let if_reliable = |mask| match id.service {
        Service::Connected(Transport::RELIABLE) => mask,
        _ => 0,
    };
    let local = &exchange.local;
    Some(match initial.state {
        // The rights are those of `cm_init_qp_init_attr`.
        state::INIT => abi::QpAttributes {
            mask: initial.mask | mask::ACCESS_FLAGS,
            access: match local.responder_resources {
                0 => REMOTE_WRITE,
                _ => REMOTE_WRITE | REMOTE_READ_AND_ATOMIC | FLUSH,
            },
            ..initial
        },
        // The RNR timer stays 0, which is 655 ms.
        state::READY_TO_RECEIVE if knows_peer => abi::QpAttributes {
            mask: mask::STATE
                | (mask::AV | mask::PATH_MTU | mask::DEST_QPN | mask::RQ_PSN)
                | if_reliable(mask::MAX_DEST_RD_ATOMIC | mask::MIN_RNR_TIMER),
            address: address_vector(&exchange.path.address(device)),
            path_mtu: exchange.path.mtu.code().into(),
            destination_qpn: exchange.remote.qpn.get(),
            receive_psn: exchange.receive_psn.get(),
            max_dest_rd_atomic: local.responder_resources,
            ..initial
        },
        state::READY_TO_SEND if knows_peer => abi::QpAttributes {
            mask: mask::STATE
                | mask::SQ_PSN
                | if_reliable(
                    mask::TIMEOUT | mask::RETRY_CNT | mask::RNR_RETRY | mask::MAX_QP_RD_ATOMIC,
                ),
            send_psn: exchange.send_psn.get(),
            timeout: id.ack_timeout.unwrap_or(exchange.ack_timeout()).0,
            retry_count: local.retry_count,
            rnr_retry_count: exchange.remote.rnr_retry_count,
            max_rd_atomic: local.initiator_depth,
            ..initial
        },
        _ => return None,
    })
}
