//! What a program does with its device.

use crate::world::{BASE, MEMORY, Side, World};
use softhca_device::*;
use transport::{
    Access, Action, AttributeMask as Mask, Attributes, Capacities, Completion, Pd, QpConfig,
    QpKind, QpState, Receives, SendFlags, SendRequest, Sge, Target,
};
use wire::packet::RemoteAddress;
use wire::{Address, Key, Mtu, Psn, Qpn};

const DEPTH: u32 = 64;

/// A program that has registered all its memory.
pub struct User<'a> {
    pub device: &'a Device<Side>,
    pub pd: Pd,
    pub key: Key,
}

pub fn users(world: &World) -> [User<'_>; 2] {
    world.devices.each_ref().map(|device| {
        let (pd, access) = (device.allocate_pd().unwrap(), Access::WRITING | Access::REMOTE_READ);
        let (backing, length) = (Backing::Program, MEMORY as u64);
        let all =
            Registration { backing, pd, address: BASE, length, iova: BASE, access, cpu: None };
        User { device, pd, key: device.register(&all).unwrap() }
    })
}

/// All that takes a queue pair to `state`. Its PSNs are about to wrap.
pub fn transition(state: QpState, peer: Qpn) -> (Attributes, Mask) {
    let attributes = Attributes {
        state,
        port: 1,
        access: Access::WRITING | Access::REMOTE_READ,
        address: Address { port: 1, ..Address::default() },
        path_mtu: Mtu::from_code(3).unwrap(),
        dest_qp: peer,
        sq_psn: Psn::new(0xff_fff0),
        rq_psn: Psn::new(0xff_fff0),
        timeout: 8,
        retry_cnt: 7,
        rnr_retry: 7,
        min_rnr_timer: 8,
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        ..Attributes::default()
    };
    let responder = Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
    let mask = match state {
        QpState::Init => Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS_FLAGS,
        QpState::Rtr => Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | responder,
        _ => Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC | retries,
    };
    (attributes, mask | Mask::STATE)
}

impl User<'_> {
    pub fn cq(&self) -> CqHandle {
        self.device.create_cq(4096, false, Cookie(0)).unwrap().0
    }

    pub fn qp(&self, send_cq: &CqHandle, recv_cq: &CqHandle) -> QpHandle {
        let capacities = Capacities {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (kind, pd, receives) = (QpKind::Rc, self.pd, Receives::Own);
        let (send_cq, recv_cq) = (send_cq.id, recv_cq.id);
        let config = QpConfig {
            kind,
            pd,
            send_cq,
            recv_cq,
            receives,
            capacities,
            bulkiest: <_>::default(),
            signal_all: true,
        };
        self.device.create_qp(config, Cookie(1)).unwrap().0
    }

    pub fn modify(&self, qp: QpHandle, state: QpState, peer: Qpn) -> Result {
        let (attributes, mask) = transition(state, peer);
        self.device.modify_qp(qp, &attributes, mask)
    }

    pub fn sge(&self, offset: usize, length: usize) -> [Sge; 1] {
        [Sge { address: BASE + offset as u64, length: length as u32, key: self.key.0 }]
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: BASE + offset as u64, key: self.key }
    }

    pub fn post(&self, qp: QpHandle, id: u64, action: Action, sges: [Sge; 1]) -> Result {
        let request = SendRequest { id, flags: SendFlags::empty(), action, target: Target::Peer };
        self.device.send(qp, |mut sender| sender.post(request, &sges))
    }

    /// Runs the world until the queue has `count` completions, and takes all that it has.
    pub fn wait_for(&self, world: &World, cq: &CqHandle, count: usize) -> Vec<Completion> {
        let mut found = Vec::new();
        while found.len() < count {
            world.step();
            let mut shard = self.device.lock_cq(cq).unwrap();
            shard.poll(cq.id, usize::MAX, |completion, _| found.push(*completion));
        }
        found
    }
}

/// Makes a connection whose ends complete to these queues.
pub fn connect(users: &[User<'_>; 2], cqs: [&CqHandle; 2]) -> [QpHandle; 2] {
    let qps = [0, 1].map(|side| users[side].qp(cqs[side], cqs[side]));
    for side in 0..2 {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            users[side].modify(qps[side], state, qps[1 - side].number).unwrap();
        }
    }
    qps
}
