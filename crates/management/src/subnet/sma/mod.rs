//! The subnet management agent (SMA) that every node has.
//!
//! This file serves what InfiniBand and Omni-Path have in common.

mod opa;
mod port_info;
mod tables;

use super::forwarding::Switch;
use super::{Mad, Subnet};
use crate::topology::PortId;
use wire::mad::smp::{DATA_SIZE, Smp};
use wire::mad::subnet::{NodeInfo, attribute};
use wire::mad::{MadHeader, Method, Status};
use wire::{Lid, PKey, PortChange};
use zerocopy::IntoBytes;

/// How long a manager should wait for an answer: 4.096 µs times two to this power, about 0.27 s.
pub const RESPONSE_TIME: u8 = 16;

/// One Get or Set.
#[derive(Clone, Copy)]
struct Query<'a> {
    /// Where the SMP came in.
    port: PortId,
    attribute: u16,
    modifier: u32,
    /// The new value, in a Set.
    value: Option<&'a [u8]>,
    /// The asker does not know the M_Key, and is not to learn it.
    hides_m_key: bool,
}

/// The attribute's value, after any change.
type Answer = Result<Vec<u8>, Status>;

impl<'a> Query<'a> {
    fn value<const SIZE: usize>(&self) -> Result<Option<&'a [u8; SIZE]>, Status> {
        self.value.map(|value| value.first_chunk().ok_or(Status::BadField)).transpose()
    }

    fn read_only(&self) -> Result<(), Status> {
        self.value.map_or(Ok(()), |_| Err(Status::BadAttribute))
    }
}

impl Subnet {
    pub(super) fn serve_smp(&mut self, mut mad: Mad) {
        let header = mad.header();
        let Some(smp) = Smp::new(&mad.bytes) else { return };
        let (offset, m_key) = (smp.data_offset(), smp.m_key());
        let is_set = header.method == Method::SET;

        let endpoint = self.endpoint_mut(mad.port);
        let knows_m_key = endpoint.m_key == 0 || endpoint.m_key == m_key;
        if !knows_m_key && (is_set || endpoint.m_key_protection >= 2) {
            endpoint.m_key_violations = endpoint.m_key_violations.saturating_add(1);
            return self.report_bad_m_key(&mad, &header, m_key);
        }
        let query = Query {
            port: mad.port,
            attribute: header.attribute_id.get(),
            modifier: header.attribute_modifier.get(),
            value: is_set.then(|| &mad.bytes[offset..]),
            hides_m_key: !knows_m_key && endpoint.m_key_protection == 1,
        };
        let answer = match header.base_version {
            version if version != header.class_version => Err(Status::BadVersion),
            MadHeader::OPA_VERSION => self.answer_opa(query, &mad.bytes[offset..]),
            // By this one answer, tools learn that the port is Omni-Path's.
            _ if self.link.takes_opa_mads() && query.attribute != attribute::NODE_INFO => {
                Err(Status::BadAttribute)
            }
            _ => self.answer_infiniband(query),
        };
        let outcome = answer.and_then(|mut value| {
            if !header.is_opa() {
                value.resize(DATA_SIZE, 0);
                mad.bytes[offset..][..DATA_SIZE].copy_from_slice(&value);
            } else if offset + value.len() <= wire::mad::opa::MAD_SIZE {
                mad.bytes.splice(offset.., value);
            } else {
                return Err(Status::BadField);
            }
            Ok(())
        });
        if is_set {
            self.note_change();
        }
        self.emit(mad.answered(outcome));
    }

    fn answer_infiniband(&mut self, query: Query) -> Answer {
        match query.attribute {
            attribute::NODE_DESCRIPTION => self.node_description(query),
            attribute::NODE_INFO => self.node_info::<0>(query),
            attribute::SWITCH_INFO => self.switch_info(query),
            attribute::GUID_INFO => self.guid_info(query),
            attribute::PORT_INFO => self.port_info(query),
            attribute::EXTENDED_PORT_INFO => self.extended_port_info(query),
            attribute::PKEY_TABLE => self.pkey_table(query, query.modifier),
            attribute::SL_TO_VL_TABLE => self.lane_map(query),
            attribute::VL_ARBITRATION_TABLE => self.arbitration_table(query),
            attribute::LINEAR_FORWARDING_TABLE => self.linear_table(query),
            attribute::MULTICAST_FORWARDING_TABLE => self.multicast_table(query),
            attribute::LED_INFO => self.led_info(query),
            _ => Err(Status::BadAttribute),
        }
    }

    fn node_description(&self, query: Query) -> Answer {
        query.read_only()?;
        let text = &self.node(query.port.node).identity.description;
        let mut bytes = text.as_bytes()[..text.floor_char_boundary(DATA_SIZE)].to_vec();
        bytes.resize(DATA_SIZE, 0);
        Ok(bytes)
    }

    fn node_info<const GAP: usize>(&self, query: Query) -> Answer {
        query.read_only()?;
        let (node, endpoint) = (self.node(query.port.node), self.endpoint(query.port));
        let version = match self.link.takes_opa_mads() {
            true => MadHeader::OPA_VERSION,
            false => MadHeader::INFINIBAND_VERSION,
        };
        let [_, vendor_id @ ..] = node.identity.vendor_id.to_be_bytes();
        let info = NodeInfo {
            base_version: version,
            class_version: version,
            node_type: node.identity.kind as u8,
            port_count: *node.numbers().end(),
            reserved: [0; GAP],
            system_image_guid: node.identity.system_image_guid.0.into(),
            node_guid: node.identity.guid.0.into(),
            port_guid: endpoint.guids[0].0.into(),
            partition_cap: (endpoint.pkeys.len() as u16).into(),
            device_id: node.identity.device_id.into(),
            revision: 0.into(),
            local_port: query.port.number,
            vendor_id,
        };
        Ok(info.as_bytes().into())
    }

    /// `selector` has a switch's port in its upper half, and the block in its lower. Only end
    /// ports have a table, and it fits in one block.
    fn pkey_table(&mut self, query: Query, selector: u32) -> Answer {
        if selector & 0xffff != 0 || self.is_switch(query.port.node) && selector != 0 {
            return Err(Status::BadField);
        }
        let table = &mut self.endpoint_mut(query.port).pkeys;
        if let Some(value) = query.value::<DATA_SIZE>()? {
            let keys = value.as_chunks().0.iter().map(|&key| PKey(u16::from_be_bytes(key)));
            let keys: Vec<_> = keys.take(table.len()).collect();
            if std::mem::replace(table, keys) != *table {
                self.raise(query.port, PortChange::PKeys);
            }
        }
        let keys = self.endpoint(query.port).pkeys.iter();
        let mut bytes: Vec<_> = keys.flat_map(|key| key.0.to_be_bytes()).collect();
        bytes.resize(DATA_SIZE, 0);
        Ok(bytes)
    }

    fn led_info(&mut self, query: Query) -> Answer {
        let led_on = &mut self.node_mut(query.port.node).led_on;
        if let Some([bits]) = query.value()? {
            *led_on = bits >> 7 != 0;
        }
        Ok(vec![u8::from(*led_on) << 7])
    }

    /// The entries for `count` LIDs, from the start of block `block`.
    fn linear_entries(&self, query: Query, block: u32, count: u32) -> Vec<u8> {
        let first = block * DATA_SIZE as u32;
        (first..first + count).map(|lid| self.linear_entry(query.port.node, Lid(lid))).collect()
    }

    fn switch(&mut self, query: Query) -> Result<&mut Switch, Status> {
        self.node_mut(query.port.node).switch.as_deref_mut().ok_or(Status::BadAttribute)
    }

    /// The port that a modifier names. On a host, 0 is the one by which the SMP came.
    fn named_port(&self, query: Query, number: u8) -> Result<PortId, Status> {
        match number {
            _ if self.node(query.port.node).has_port(number) => Ok(PortId { number, ..query.port }),
            0 => Ok(query.port),
            _ => Err(Status::BadField),
        }
    }

    fn set_lids(&mut self, port: PortId, lid: Lid, lmc: u8, sm_lid: Lid) {
        let endpoint = self.endpoint_mut(port);
        let has_new_manager = std::mem::replace(&mut endpoint.sm_lid, sm_lid) != sm_lid;
        if (endpoint.lid, endpoint.lmc) != (lid, lmc) {
            (endpoint.lid, endpoint.lmc) = (lid, lmc);
            self.raise(port, PortChange::Lid);
            self.reroute();
        }
        if has_new_manager {
            self.raise(port, PortChange::SubnetManager);
        }
    }
}
