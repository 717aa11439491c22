//! Omni-Path's attributes. The modifier's top byte counts the ports or blocks that are wanted.

use super::{Answer, Query, RESPONSE_TIME};
use crate::subnet::Subnet;
use crate::topology::{PortId, highest_lid};
use wire::mad::Status;
use wire::mad::opa::{
    AggregateMember, FLIT, PortInfo, PortStateInfo, SwitchInfo, subnet_attribute as opa_attribute,
};
use wire::mad::smp::DATA_SIZE;
use wire::mad::subnet::attribute;
use wire::{Lid, PortState, Qpn};
use zerocopy::{FromBytes, IntoBytes};

const DATA_LANES: u8 = 8;
const SERVICE_LEVELS: u8 = 32;
const SPEED_25G: u16 = 2;
const WIDTH_4X: u16 = 8;
const FORMATS_9B_AND_16B: u16 = 2 | 8;
/// A port whose cable has no memory to ask about.
const FIXED_PORT: u8 = 2;
/// Omni-Path's own mode, as supported, enabled and active.
const LINK_MODES: u16 = 4 << 10 | 4 << 5 | 4;
/// A 16-bit CRC, likewise.
const CRC_MODES: u16 = 0x222;
/// The top four bits of a LID mark a multicast, and one more a collective.
const LID_RANGE_WIDTHS: u8 = 0x0c;
const LINEAR_ROUTING: u8 = 1;

impl Subnet {
    /// `data` is the SMP's, which even a Get of an aggregate uses.
    pub(super) fn answer_opa(&mut self, query: Query, data: &[u8]) -> Answer {
        match query.attribute {
            opa_attribute::AGGREGATE => self.aggregate(query, data),
            _ => self.answer_opa_attribute(query),
        }
    }

    fn answer_opa_attribute(&mut self, query: Query) -> Answer {
        let count = query.modifier >> 24;
        match query.attribute {
            attribute::NODE_DESCRIPTION => self.node_description(query),
            attribute::NODE_INFO if query.modifier == 0 => self.node_info::<4>(query),
            attribute::PORT_INFO if count == 1 => self.opa_port_info(query),
            attribute::PKEY_TABLE if count == 1 => {
                self.pkey_table(query, query.modifier & 0xff_ffff)
            }
            attribute::NODE_INFO | attribute::PORT_INFO | attribute::PKEY_TABLE => {
                Err(Status::BadField)
            }
            attribute::SWITCH_INFO => self.opa_switch_info(query),
            attribute::LINEAR_FORWARDING_TABLE => {
                query.read_only().and(self.switch(query))?;
                Ok(self.linear_entries(query, query.modifier & 0x3_ffff, count * DATA_SIZE as u32))
            }
            attribute::LED_INFO => self.led_info(query),
            opa_attribute::PORT_STATE_INFO => self.port_states(query, count),
            opa_attribute::SL_TO_SC_TABLE | opa_attribute::SC_TO_SL_TABLE => {
                query.read_only().map(|()| (0..SERVICE_LEVELS).collect())
            }
            _ => Err(Status::BadAttribute),
        }
    }

    /// Answers each member in its place, up to the first that fails.
    fn aggregate(&mut self, query: Query, data: &[u8]) -> Answer {
        let mut reply = data.to_vec();
        let mut rest = &mut reply[..];
        for _ in 0..query.modifier as u8 {
            let (member, after) =
                AggregateMember::mut_from_prefix(rest).map_err(|_| Status::BadField)?;
            let length = usize::from(member.failure_and_length.get() & AggregateMember::LENGTH);
            let room;
            (room, rest) = after.split_at_mut_checked(length * FLIT).ok_or(Status::BadField)?;
            let answer = self.answer_opa_attribute(Query {
                attribute: member.attribute_id.get(),
                modifier: member.attribute_modifier.get(),
                value: query.value.map(|_| &*room),
                ..query
            });
            match answer {
                Ok(value) if value.write_to_prefix(room).is_ok() => {}
                _ => {
                    member.failure_and_length |= AggregateMember::FAILED;
                    break;
                }
            }
        }
        Ok(reply)
    }

    fn opa_port_info(&mut self, query: Query) -> Answer {
        let id = self.named_port(query, query.modifier as u8)?;
        if let Some(wanted) = query.value()?.map(PortInfo::parse) {
            self.set_opa_port_info(id, &wanted)?;
        }
        let (port, endpoint) = (self.port(id), self.endpoint(id));
        let neighbor = port.neighbor().map(|peer| (peer.number, &self.node(peer.node).identity));
        let PortStateInfo { physical_state, state, transmit_width, receive_width } =
            self.port_state(id);
        let info = PortInfo {
            lid: endpoint.lid.0,
            lmc: endpoint.lmc,
            sm_lid: endpoint.sm_lid.0,
            sm_service_level: endpoint.sm_service_level,
            subnet_timeout: endpoint.subnet_timeout,
            subnet_prefix: endpoint.subnet_prefix,
            capability_mask: endpoint.capability_mask,
            m_key_violations: endpoint.m_key_violations,
            pkey_violations: endpoint.pkey_violations,
            led_on: self.node(id.node).led_on,
            configuration_started: port.state == PortState::Active,
            physical_state,
            state,
            neighbor_normal: neighbor.is_some(),
            neighbor_port: neighbor.map_or(0, |(number, _)| number),
            neighbor_guid: neighbor.map_or(0, |(_, node)| node.guid.0),
            neighbor_is_switch: neighbor.is_some_and(|(_, node)| node.is_switch()),
            management_allowed: true,
            neighbor_mtus: [port.mtu.code() * 0x11; _],
            mtu_cap: port.mtu.code(),
            port_type: FIXED_PORT,
            collective_and_multicast_widths: LID_RANGE_WIDTHS,
            vl_cap: DATA_LANES,
            operational_vls: DATA_LANES,
            sa_qp: Qpn::GENERAL_SERVICES.get(),
            speeds_supported: SPEED_25G,
            speeds_enabled: SPEED_25G,
            speed_active: SPEED_25G,
            widths_supported: WIDTH_4X,
            widths_enabled: WIDTH_4X,
            width_active: transmit_width,
            downgrades_supported: WIDTH_4X,
            downgrades_enabled: WIDTH_4X,
            transmit_width,
            receive_width,
            link_modes: LINK_MODES,
            crc_modes: CRC_MODES,
            formats_supported: FORMATS_9B_AND_16B,
            formats_enabled: FORMATS_9B_AND_16B,
            response_time: RESPONSE_TIME,
            local_port: query.port.number,
        };
        Ok(info.emit().into())
    }

    /// Takes the states and the LIDs. The rest is the subnet's own to configure.
    fn set_opa_port_info(&mut self, id: PortId, wanted: &PortInfo) -> Result<(), Status> {
        let states = self.check_states(id, wanted.state, wanted.physical_state)?;
        if self.node(id.node).is_end_port(id.number) {
            let unicast = 1..=highest_lid(self.link).0;
            if !unicast.contains(&wanted.lid) || wanted.sm_lid > *unicast.end() || wanted.lmc > 7 {
                return Err(Status::BadField);
            }
            self.set_lids(id, Lid(wanted.lid), wanted.lmc, Lid(wanted.sm_lid));
        }
        self.apply_states(id, states);
        Ok(())
    }

    fn port_states(&self, query: Query, count: u32) -> Answer {
        query.read_only()?;
        let mut reply = Vec::new();
        for number in (query.modifier as u8..=u8::MAX).take(count as usize) {
            reply.extend(self.port_state(self.named_port(query, number)?).emit());
        }
        Ok(reply)
    }

    fn port_state(&self, id: PortId) -> PortStateInfo {
        let (state, physical_state) = self.shown_states(id);
        let width = if state == PortState::Down as u8 { 0 } else { WIDTH_4X };
        PortStateInfo { physical_state, state, transmit_width: width, receive_width: width }
    }

    fn opa_switch_info(&mut self, query: Query) -> Answer {
        query.read_only()?;
        let linear_cap = highest_lid(self.link).0 + 1;
        let enhanced_port_0 = self.node(query.port.node).identity.enhanced_port_0;
        let switch = self.switch(query)?;
        let info = SwitchInfo {
            linear_cap,
            linear_top: switch.linear_top.0,
            lifetime: switch.lifetime,
            port_state_change: switch.port_state_change,
            routing_modes_supported: LINEAR_ROUTING,
            routing_mode_enabled: LINEAR_ROUTING,
            enhanced_port_0,
            collective_and_multicast_widths: LID_RANGE_WIDTHS,
        };
        Ok(info.emit().into())
    }
}
