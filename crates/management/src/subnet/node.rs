//! What a node and its ports hold.

use super::counters::Counters;
use super::forwarding::Switch;
use crate::topology::{Identity, NodePlan, PortId, PortPlan, Rates};
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use wire::mad::smp::DATA_SIZE;
use wire::mad::subnet::capability;
use wire::{Gid, Guid, Lid, LinkKind, Mtu, PKey, PortState};

/// InfiniBand's codes for the physical state of a port.
pub mod physical {
    pub const SLEEP: u8 = 1;
    pub const POLLING: u8 = 2;
    pub const DISABLED: u8 = 3;
    pub const LINK_UP: u8 = 5;
}

/// InfiniBand's code for eight data lanes.
pub const VL_CAP: u8 = 4;

pub struct Node {
    pub identity: Identity,
    ports: Vec<Port>,
    /// One for each port of a host, and one for a whole switch.
    endpoints: Vec<Endpoint>,
    pub(super) switch: Option<Box<Switch>>,
    /// SL-to-VL tables that have been set, by input and output port. No lane is ever congested,
    /// so these and the next are only kept to be read back.
    pub(super) lane_maps: FxHashMap<(u8, u8), [u8; 8]>,
    /// By port and block.
    pub(super) arbitration_tables: FxHashMap<(u8, u8), [u8; DATA_SIZE]>,
    pub(super) led_on: bool,
}

/// One end of a link.
pub struct Port {
    pub state: PortState,
    pub mtu: Mtu,
    /// While the link is down, the last rate that it had.
    pub rate: Rates,
    pub(super) peer: Option<PortId>,
    pub(super) plugged: bool,
    pub(super) disabled: bool,
    pub(super) supported: Rates,
    pub(super) enabled: Rates,
    pub(super) tuning: Tuning,
    pub(super) counters: Counters,
}

/// Settings of a link that a manager expects to read back, and that change nothing here.
#[derive(Clone, Copy, Default)]
pub(super) struct Tuning {
    pub operational_vls: u8,
    pub vl_high_limit: u8,
    pub vl_stall_count: u8,
    pub queue_lifetime: u8,
    pub error_thresholds: u8,
}

/// What packets are addressed to.
#[derive(Default)]
pub struct Endpoint {
    pub lid: Lid,
    pub lmc: u8,
    pub sm_lid: Lid,
    pub sm_service_level: u8,
    pub subnet_timeout: u8,
    pub capability_mask: u32,
    pub pkeys: Vec<PKey>,
    pub(super) subnet_prefix: u64,
    /// The port's own GUID, and then the aliases that a manager has given it.
    pub(super) guids: [Guid; 8],
    pub(super) m_key: u64,
    pub(super) m_key_protection: u8,
    pub(super) m_key_lease: u16,
    pub(super) m_key_violations: u16,
    pub(super) pkey_violations: u16,
    /// Omni-Path's record of the first packet refused for its P_Key.
    pub(super) refused: Refused,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Refused {
    /// Clearing the record leaves its other fields as they were.
    pub recorded: bool,
    pub pkey: PKey,
    pub slid: Lid,
}

impl Node {
    pub(super) fn new(NodePlan { identity, ports: plans }: NodePlan, link: LinkKind) -> Self {
        let is_switch = identity.is_switch();
        let addressed = if is_switch { &plans[..1] } else { &plans };
        let mut ports: Vec<_> = plans.iter().map(Port::new).collect();
        if is_switch {
            // Only an enhanced port 0 has states for a manager to take it through.
            let waits = identity.enhanced_port_0;
            ports[0].state = if waits { PortState::Init } else { PortState::Active };
        }
        Self {
            ports,
            endpoints: addressed.iter().map(|plan| Endpoint::new(plan, is_switch, link)).collect(),
            switch: is_switch.then(Box::default),
            identity,
            lane_maps: FxHashMap::default(),
            arbitration_tables: FxHashMap::default(),
            led_on: false,
        }
    }

    pub fn numbers(&self) -> RangeInclusive<u8> {
        let first = self.identity.first_port();
        first..=first + (self.ports.len() - 1) as u8
    }

    pub fn port(&self, number: u8) -> &Port {
        &self.ports[self.index(number)]
    }

    pub fn endpoint(&self, number: u8) -> &Endpoint {
        &self.endpoints[self.endpoint_index(number)]
    }

    pub(super) fn has_port(&self, number: u8) -> bool {
        self.numbers().contains(&number)
    }

    pub(super) fn has_port_guid(&self, guid: Guid) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.guids[0] == guid)
    }

    /// Whether the port's endpoint is its own, and not that of the switch around it.
    pub(super) fn is_end_port(&self, number: u8) -> bool {
        self.switch.is_none() || number == 0
    }

    pub(super) fn port_mut(&mut self, number: u8) -> &mut Port {
        let index = self.index(number);
        &mut self.ports[index]
    }

    pub(super) fn endpoint_mut(&mut self, number: u8) -> &mut Endpoint {
        let index = self.endpoint_index(number);
        &mut self.endpoints[index]
    }

    fn index(&self, number: u8) -> usize {
        usize::from(number - self.identity.first_port())
    }

    fn endpoint_index(&self, number: u8) -> usize {
        if self.switch.is_some() { 0 } else { self.index(number) }
    }
}

impl Port {
    fn new(plan: &PortPlan) -> Self {
        let supported = plan.best_rate.and_below();
        Self {
            state: PortState::Down,
            mtu: Mtu::B4096,
            rate: plan.best_rate,
            peer: plan.peer,
            plugged: true,
            disabled: false,
            supported,
            enabled: supported,
            tuning: Tuning { operational_vls: VL_CAP, ..Tuning::default() },
            counters: Counters::default(),
        }
    }

    pub fn physical_state(&self) -> u8 {
        self.physical_state_in(self.state)
    }

    pub(super) fn physical_state_in(&self, state: PortState) -> u8 {
        match state {
            PortState::Down if self.disabled => physical::DISABLED,
            PortState::Down => physical::POLLING,
            _ => physical::LINK_UP,
        }
    }

    /// The port at the other end, while the link is up.
    pub(super) fn neighbor(&self) -> Option<PortId> {
        self.peer.filter(|_| self.state != PortState::Down)
    }
}

impl Endpoint {
    fn new(plan: &PortPlan, is_switch: bool, link: LinkKind) -> Self {
        let mut capability_mask = capability::MASK_NOTICE;
        if !is_switch {
            capability_mask |= capability::CONNECTION_MANAGEMENT | capability::VENDOR_CLASSES;
        }
        let (mut pkeys, table_length) = if link.takes_opa_mads() {
            (vec![PKey(0x8001), PKey::LIMITED_DEFAULT, PKey::DEFAULT], 16)
        } else {
            capability_mask |= capability::TRAPS
                | capability::SL_MAPPING
                | capability::LED_INFO
                | capability::SYSTEM_IMAGE_GUID
                | capability::EXTENDED_SPEEDS
                | capability::MASK_2
                | if is_switch { 0 } else { capability::CLIENT_REREGISTRATION };
            (vec![PKey::DEFAULT], 32)
        };
        pkeys.resize(table_length, PKey(0));
        let mut guids = [Guid(0); 8];
        guids[0] = plan.guid;
        Self {
            lid: plan.lid,
            lmc: plan.lmc,
            capability_mask,
            pkeys,
            subnet_prefix: Gid::DEFAULT_PREFIX,
            guids,
            ..Self::default()
        }
    }

    /// The whole GID table. An unused entry holds [`Gid::ZERO`].
    pub fn gids(&self, link: LinkKind) -> [Gid; 8] {
        let mut gids = self.guids.map(|guid| match guid {
            Guid(0) => Gid::ZERO,
            Guid(guid) => Gid::new(self.subnet_prefix, guid),
        });
        if link.takes_opa_mads() {
            gids[1] = Gid::opa(self.subnet_prefix, self.lid);
        }
        gids
    }

    pub(super) fn owns(&self, lid: Lid) -> bool {
        self.lid != Lid::NONE && lid.0 >> self.lmc == self.lid.0 >> self.lmc
    }

    /// The bits by which an LMC lets `lid` differ from the base LID.
    pub(super) fn path_bits(&self, lid: Lid) -> u8 {
        (lid.0 & ((1 << self.lmc) - 1)) as u8
    }

    pub(super) fn source_lid(&self, path_bits: u8) -> Lid {
        Lid(self.lid.0 | u32::from(self.path_bits(Lid(path_bits.into()))))
    }
}
