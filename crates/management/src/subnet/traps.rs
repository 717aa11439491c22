//! What InfiniBand nodes tell their subnet manager unasked.

use super::{Mad, Peer, Subnet};
use crate::topology::PortId;
use wire::mad::subnet::{Notice, attribute, capability};
use wire::mad::{Class, MAD_SIZE, MadHeader, Method};
use wire::{Address, Lid, PKey, Qpn};
use zerocopy::IntoBytes;

/// A trap's number and severity.
struct Trap(u16, u8);

const URGENT: u8 = 1;
const SECURITY: u8 = 2;
const INFORMATIONAL: u8 = 4;

const LINK_STATE_CHANGED: Trap = Trap(128, URGENT);
const CAPABILITIES_CHANGED: Trap = Trap(144, INFORMATIONAL);
const BAD_M_KEY: Trap = Trap(256, SECURITY);
const BAD_PKEY: Trap = Trap(257, SECURITY);

impl Subnet {
    /// Says whether a subnet manager runs behind a host's port.
    pub fn set_is_manager(&mut self, port: PortId, is_manager: bool) {
        let mask = &mut self.endpoint_mut(port).capability_mask;
        *mask = *mask & !capability::IS_SM | if is_manager { capability::IS_SM } else { 0 };
        let mask = mask.to_be_bytes();
        self.note_change();
        let details = [&[0; 2][..], &self.lid_bytes(port), &[0; 2], &mask];
        self.trap(port, CAPABILITIES_CHANGED, &details.concat());
    }

    pub(super) fn report_link_change(&mut self, port: PortId) {
        if self.is_switch(port.node) {
            self.trap(port, LINK_STATE_CHANGED, &self.lid_bytes(port));
        }
    }

    pub(super) fn report_bad_m_key(&mut self, smp: &Mad, header: &MadHeader, m_key: u64) {
        let details = [
            &[0; 2][..],
            &smp.peer.address.dlid.to_short().to_be_bytes(),
            &[0xff, 0xff, header.method.0, 0],
            header.attribute_id.as_bytes(),
            header.attribute_modifier.as_bytes(),
            &m_key.to_be_bytes(),
        ];
        self.trap(smp.port, BAD_M_KEY, &details.concat());
    }

    pub(super) fn report_bad_pkey(&mut self, port: PortId, slid: Lid, pkey: PKey) {
        let qp = Qpn::GENERAL_SERVICES.get().to_be_bytes();
        let details = [
            &[0; 2][..],
            &slid.to_short().to_be_bytes(),
            &self.lid_bytes(port),
            &u32::from(pkey.0).to_be_bytes(),
            &qp,
            &qp,
        ];
        self.trap(port, BAD_PKEY, &details.concat());
    }

    fn lid_bytes(&self, port: PortId) -> [u8; 2] {
        self.endpoint(port).lid.to_short().to_be_bytes()
    }

    fn trap(&mut self, port: PortId, Trap(trap_number, severity): Trap, details: &[u8]) {
        let endpoint = self.endpoint(port);
        if endpoint.sm_lid == Lid::NONE || endpoint.capability_mask & capability::TRAPS == 0 {
            return;
        }
        let mut notice = Notice {
            generic: true,
            severity,
            node_type: self.node(port.node).identity.kind as u32,
            trap_number,
            issuer_lid: endpoint.lid.to_short(),
            details: [0; _],
        };
        notice.details[..details.len()].copy_from_slice(details);
        let address = Address { port: port.number, dlid: endpoint.sm_lid, ..Address::default() };
        let header =
            MadHeader::new(Class::SUBNET, 1, Method::TRAP, self.traps_sent, attribute::NOTICE);
        let mut bytes =
            [header.as_bytes(), &endpoint.m_key.to_be_bytes(), &[0; 32], &notice.emit()].concat();
        bytes.resize(MAD_SIZE, 0);
        self.traps_sent += 1;
        self.emit(Mad { port, peer: Peer { address, ..Peer::default() }, bytes });
    }
}
