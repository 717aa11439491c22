//! The P_Key checks on MADs. Adapters check their verbs traffic themselves.

use super::Subnet;
use super::counters::Count;
use super::node::Refused;
use crate::topology::PortId;
use wire::mad::{Class, MadHeader, Method};
use wire::{Lid, PKey};

impl Subnet {
    /// Omni-Path's check on an SMP for the sender's own port. `pkey` is `None` for an index past
    /// the table, which is refused without a trace.
    pub(super) fn admits_local_smp(&mut self, port: PortId, slid: Lid, pkey: Option<PKey>) -> bool {
        match pkey {
            Some(PKey::DEFAULT | PKey::LIMITED_DEFAULT) => return true,
            Some(pkey) => self.record_refusal(port, slid, pkey),
            None => {}
        }
        false
    }

    /// The index in the receiver's table of the key that lets in a MAD from another port.
    pub(super) fn admit(
        &mut self,
        port: PortId,
        header: &MadHeader,
        slid: Lid,
        pkey: PKey,
    ) -> Option<u16> {
        let table = &self.endpoint(port).pkeys;
        let exact = table.iter().position(|&own| own == pkey);
        let admitting = exact
            .filter(|_| pkey.admits(pkey))
            .or_else(|| table.iter().position(|own| own.admits(pkey)));
        let is_query = matches!(header.method, Method::GET | Method::SET);
        let index = match header.class {
            class if class.is_subnet() && !(header.is_opa() && is_query) => admitting.or(Some(0)),
            class if class.is_subnet() => admitting.filter(|_| pkey == PKey::DEFAULT),
            // A port that may manage has no use for limited queries, and one that may not has
            // no other way to ask its own PMA.
            Class::PERFORMANCE if header.is_opa() && pkey == PKey::LIMITED_DEFAULT => {
                if is_query && table.contains(&PKey::DEFAULT) {
                    return None;
                }
                admitting.or(exact)
            }
            _ => admitting,
        };
        if index.is_none() && self.link.takes_opa_mads() {
            self.record_refusal(port, slid, pkey);
        } else if index.is_none() {
            let violations = &mut self.endpoint_mut(port).pkey_violations;
            *violations = violations.saturating_add(1);
            self.report_bad_pkey(port, slid, pkey);
        }
        index.map(|index| index as u16)
    }

    /// The first refusal stays on record until the PMA clears it.
    fn record_refusal(&mut self, port: PortId, slid: Lid, pkey: PKey) {
        let port = if self.is_switch(port.node) { PortId { number: 0, ..port } } else { port };
        self.port_mut(port).counters.add(Count::ConstraintErrors, 1);
        let record = &mut self.endpoint_mut(port).refused;
        if !record.recorded {
            *record = Refused { recorded: true, pkey, slid };
        }
    }
}
