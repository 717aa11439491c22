//! The tables that an InfiniBand manager fills, a block at a time.

use super::{Answer, Query};
use crate::subnet::Subnet;
use crate::subnet::forwarding::{LINEAR_CAP, MULTICAST_CAP, NO_PORT, PortMask};
use wire::mad::Status;
use wire::mad::smp::DATA_SIZE;
use wire::mad::subnet::SwitchInfo;
use wire::{Guid, Lid, PortChange};

/// Service levels take the eight lanes in turn.
const DEFAULT_LANE_MAP: [u8; 8] = [0x01, 0x23, 0x45, 0x67, 0x01, 0x23, 0x45, 0x67];
const MASKS_IN_BLOCK: u32 = 32;

impl Subnet {
    pub(super) fn switch_info(&mut self, query: Query) -> Answer {
        let enhanced_port_0 = self.node(query.port.node).identity.enhanced_port_0;
        let switch = self.switch(query)?;
        if let Some(wanted) = query.value()?.map(SwitchInfo::parse) {
            if wanted.linear_top >= LINEAR_CAP {
                return Err(Status::BadField);
            }
            switch.linear_top = Lid(wanted.linear_top.into());
            switch.multicast_top = wanted.multicast_top;
            switch.default_ports = wanted.default_ports;
            switch.lifetime = wanted.lifetime;
            switch.port_state_change &= !wanted.port_state_change;
        }
        let info = SwitchInfo {
            linear_cap: LINEAR_CAP,
            multicast_cap: MULTICAST_CAP,
            linear_top: switch.linear_top.to_short(),
            default_ports: switch.default_ports,
            lifetime: switch.lifetime,
            port_state_change: switch.port_state_change,
            enhanced_port_0,
            multicast_top: switch.multicast_top,
        };
        Ok(info.emit().into())
    }

    pub(super) fn linear_table(&mut self, query: Query) -> Answer {
        self.switch(query)?;
        if query.modifier >= u32::from(LINEAR_CAP) / DATA_SIZE as u32 {
            return Err(Status::BadField);
        }
        let Some(entries) = query.value::<DATA_SIZE>()? else {
            return Ok(self.linear_entries(query, query.modifier, DATA_SIZE as u32));
        };
        self.hand_over();
        let table = &mut self.switch(query)?.linear;
        let start = query.modifier as usize * DATA_SIZE;
        table.resize(table.len().max(start + DATA_SIZE), NO_PORT);
        table[start..][..DATA_SIZE].copy_from_slice(entries);
        Ok(entries.into())
    }

    /// The modifier's top four bits choose 16 ports, and its low nine 32 LIDs.
    pub(super) fn multicast_table(&mut self, query: Query) -> Answer {
        let last_port = *self.node(query.port.node).numbers().end();
        let table = &mut self.switch(query)?.multicast;
        let (group, first) = (query.modifier >> 28, (query.modifier & 0x1ff) * MASKS_IN_BLOCK);
        if group > u32::from(last_port / 16) || first >= MULTICAST_CAP.into() {
            return Err(Status::BadField);
        }
        let group = group as usize;
        if let Some(value) = query.value::<DATA_SIZE>()? {
            for (&bits, index) in value.as_chunks().0.iter().zip(first..) {
                let mut mask = table.remove(&index).unwrap_or_default();
                mask[group] = u16::from_be_bytes(bits);
                table.extend((mask != PortMask::default()).then_some((index, mask)));
            }
        }
        let bits = |index| table.get(&index).map_or(0, |mask| mask[group]).to_be_bytes();
        Ok((first..first + MASKS_IN_BLOCK).flat_map(bits).collect())
    }

    pub(super) fn guid_info(&mut self, query: Query) -> Answer {
        if query.modifier != 0 {
            return Err(Status::BadField);
        }
        if let Some(value) = query.value::<DATA_SIZE>()? {
            let guids = &mut self.endpoint_mut(query.port).guids;
            let before = *guids;
            for (guid, &bytes) in guids.iter_mut().zip(value.as_chunks().0).skip(1) {
                *guid = Guid(u64::from_be_bytes(bytes));
            }
            if *guids != before {
                self.raise(query.port, PortChange::Gids);
            }
        }
        Ok(self.endpoint(query.port).guids.iter().flat_map(|guid| guid.0.to_be_bytes()).collect())
    }

    pub(super) fn lane_map(&mut self, query: Query) -> Answer {
        let [.., input, output] = query.modifier.to_be_bytes();
        let ports = (self.own_port(query, input)?, self.own_port(query, output)?);
        let maps = &mut self.node_mut(query.port.node).lane_maps;
        match query.value()? {
            Some(&DEFAULT_LANE_MAP) => drop(maps.remove(&ports)),
            Some(&map) => drop(maps.insert(ports, map)),
            None => {}
        }
        Ok(maps.get(&ports).unwrap_or(&DEFAULT_LANE_MAP).into())
    }

    pub(super) fn arbitration_table(&mut self, query: Query) -> Answer {
        let [0, block @ 1..=4, _, port] = query.modifier.to_be_bytes() else {
            return Err(Status::BadField);
        };
        let key = (self.own_port(query, port)?, block);
        let tables = &mut self.node_mut(query.port.node).arbitration_tables;
        tables.extend(query.value()?.map(|&table| (key, table)));
        Ok(tables.get(&key).unwrap_or(&[0; _]).into())
    }

    /// The port that a modifier names on a switch. A host answers for the one that was asked.
    fn own_port(&self, query: Query, number: u8) -> Result<u8, Status> {
        let number = if self.is_switch(query.port.node) { number } else { 0 };
        Ok(self.named_port(query, number)?.number)
    }
}
