//! The body of each message. Alternate paths and end-to-end contexts are sent as zeros.

use super::{
    BODY_SIZE, CommId, LookupStatus, RejectReason, ServiceId, Subject, TimeCode, Transport,
};
use crate::layout::layout;
use crate::{Gid, Guid, PKey, Psn, QKey, Qpn};

layout! {
    /// REQ: asks for a connection.
    pub struct Request[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        service: ServiceId = (8, 0, 64),
        node_guid: Guid = (16, 0, 64),
        qpn: Qpn = (32, 0, 24),
        responder_resources: u8 = (35, 0, 8),
        initiator_depth: u8 = (39, 0, 8),
        /// How long the sender waits for an answer.
        remote_response_time: TimeCode = (43, 0, 5),
        transport: Transport = (43, 5, 2),
        flow_control: bool = (43, 7, 1),
        /// The first PSN that the sender expects to receive.
        psn: Psn = (44, 0, 24),
        /// How long the receiver should wait for one.
        local_response_time: TimeCode = (47, 0, 5),
        retry_count: u8 = (47, 5, 3),
        pkey: PKey = (48, 0, 16),
        mtu_code: u8 = (50, 0, 4),
        /// For the receiver's QP.
        rnr_retry_count: u8 = (50, 5, 3),
        max_retries: u8 = (51, 0, 4),
        srq: bool = (51, 4, 1),
        local_lid: u16 = (52, 0, 16),
        remote_lid: u16 = (54, 0, 16),
        local_gid: Gid = (56, 0, 128),
        remote_gid: Gid = (72, 0, 128),
        flow_label: u32 = (88, 0, 20),
        rate: u8 = (91, 2, 6),
        traffic_class: u8 = (92, 0, 8),
        hop_limit: u8 = (93, 0, 8),
        service_level: u8 = (94, 0, 4),
        subnet_local: bool = (94, 4, 1),
        /// Twice the path's packet lifetime.
        ack_timeout: TimeCode = (95, 0, 5),
        private_data: [u8; 92] = (140, 0, 92 * 8),
    }

    /// MRA: the message has arrived, but the answer will take longer.
    pub struct Receipt[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        subject: Subject = (8, 0, 2),
        service_time: TimeCode = (9, 0, 5),
    }

    /// REJ: refuses or abandons a connection.
    pub struct Reject[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        subject: Subject = (8, 0, 2),
        information_length: u8 = (9, 0, 7),
        reason: RejectReason = (10, 0, 16),
        /// The start of the additional information, as [`RejectReason::TIMEOUT`] uses it.
        node_guid: Guid = (12, 0, 64),
        private_data: [u8; 148] = (84, 0, 148 * 8),
    }

    /// REP: accepts a request.
    pub struct Reply[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        qpn: Qpn = (12, 0, 24),
        /// The first PSN that the sender expects to receive.
        psn: Psn = (20, 0, 24),
        responder_resources: u8 = (24, 0, 8),
        initiator_depth: u8 = (25, 0, 8),
        ack_delay: TimeCode = (26, 0, 5),
        flow_control: bool = (26, 7, 1),
        /// For the receiver's QP.
        rnr_retry_count: u8 = (27, 0, 3),
        srq: bool = (27, 3, 1),
        node_guid: Guid = (28, 0, 64),
        private_data: [u8; 196] = (36, 0, 196 * 8),
    }

    /// RTU: confirms a reply.
    pub struct ReadyToUse[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
    }

    /// DREQ: ends a connection.
    pub struct DisconnectRequest[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
        remote_qpn: Qpn = (8, 0, 24),
    }

    /// DREP: confirms the end.
    pub struct DisconnectReply[BODY_SIZE] {
        local_id: CommId = (0, 0, 32),
        remote_id: CommId = (4, 0, 32),
    }

    /// SIDR_REQ: asks which UD queue pair provides a service.
    pub struct LookupRequest[BODY_SIZE] {
        request_id: CommId = (0, 0, 32),
        pkey: PKey = (4, 0, 16),
        service: ServiceId = (8, 0, 64),
        private_data: [u8; 216] = (16, 0, 216 * 8),
    }

    /// SIDR_REP: names it.
    pub struct LookupReply[BODY_SIZE] {
        request_id: CommId = (0, 0, 32),
        status: LookupStatus = (4, 0, 8),
        qpn: Qpn = (8, 0, 24),
        service: ServiceId = (12, 0, 64),
        qkey: QKey = (20, 0, 32),
        private_data: [u8; 136] = (96, 0, 136 * 8),
    }
}
