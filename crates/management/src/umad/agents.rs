//! Who has registered for which MADs.

use super::FileKey;
use crate::subnet::Mad;
use crate::topology::PortId;
use rustc_hash::FxHashMap;
use wire::Qpn;
use wire::mad::{Class, MadHeader, rmpp};

/// Linux's limits on what can be registered.
const HIGHEST_CLASS: u8 = 0x4f;
const HIGHEST_CLASS_VERSION: u8 = 0x82;

/// The top half of the transaction id in each of an agent's requests, by which responses find it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AgentId(u32);

impl AgentId {
    pub fn stamp(self, transaction: u64) -> u64 {
        u64::from(self.0) << 32 | transaction & 0xffff_ffff
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Agent {
    pub file: FileKey,
    /// The number by which its file knows it.
    pub slot: u32,
    pub port: PortId,
    pub qp: u32,
    /// `None` for an agent that only asks.
    pub service: Option<Service>,
    /// A bit for each method of the service whose requests it takes.
    pub methods: u128,
    /// Whether long messages are cut up and put together for it.
    pub kernel_rmpp: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    class: Class,
    version: u8,
    oui: Option<[u8; 3]>,
}

impl Service {
    pub fn new(class: Class, version: u8, oui: [u8; 3]) -> Self {
        Self { class, version, oui: class.has_oui().then_some(oui) }
    }

    pub fn can_use_rmpp(self) -> bool {
        rmpp::data_offset(self.class).is_some()
    }

    fn exists(self) -> bool {
        (self.class.0 <= HIGHEST_CLASS || self.class.is_subnet())
            && self.version <= HIGHEST_CLASS_VERSION
            && self.oui != Some([0; 3])
    }
}

impl Agent {
    pub fn qp_carries(&self, class: Class) -> bool {
        self.qp == if class.is_subnet() { Qpn::SUBNET } else { Qpn::GENERAL_SERVICES }.get()
    }

    fn serves(&self, service: Service, methods: u128) -> bool {
        self.service == Some(service) && self.methods & methods != 0
    }
}

#[derive(Default)]
pub struct Agents {
    agents: FxHashMap<AgentId, Agent>,
    by_port: FxHashMap<PortId, Vec<AgentId>>,
    last: AgentId,
}

impl Agents {
    /// `None` if the agent makes no sense, or wants requests that another already takes.
    pub fn add(&mut self, agent: Agent) -> Option<AgentId> {
        let is_sound = match agent.service {
            None => agent.qp <= Qpn::GENERAL_SERVICES.get(),
            Some(service) => {
                let is_taken = self.server(agent.port, service, agent.methods).is_some();
                service.exists() && agent.qp_carries(service.class) && !is_taken
            }
        };
        if !is_sound {
            return None;
        }
        let mut ids = (1..=u32::MAX).map(|step| AgentId(self.last.0.wrapping_add(step)));
        self.last = ids.find(|id| id.0 != 0 && !self.agents.contains_key(id))?;
        self.agents.insert(self.last, agent);
        self.by_port.entry(agent.port).or_default().push(self.last);
        Some(self.last)
    }

    pub fn remove(&mut self, id: AgentId) {
        if let Some(agent) = self.agents.remove(&id) {
            self.by_port.entry(agent.port).or_default().retain(|&other| other != id);
        }
    }

    pub fn get(&self, id: AgentId) -> Option<&Agent> {
        self.agents.get(&id)
    }

    /// The agent that a MAD which has arrived is for.
    pub fn recipient(&self, mad: &Mad, header: &MadHeader) -> Option<(AgentId, &Agent)> {
        let id = if header.method.is_response() {
            AgentId((header.transaction_id.get() >> 32) as u32)
        } else {
            let oui = rmpp::oui(&mad.bytes).unwrap_or_default();
            let service = Service::new(header.class, header.class_version, oui);
            self.server(mad.port, service, 1 << header.method.0)?
        };
        Some((id, self.get(id).filter(|agent| agent.port == mad.port)?))
    }

    fn server(&self, port: PortId, service: Service, methods: u128) -> Option<AgentId> {
        let ids = self.by_port.get(&port)?;
        ids.iter().copied().find(|id| self.agents[id].serves(service, methods))
    }
}
