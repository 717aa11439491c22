//! Keeps the fabric's faults, and passes them on to the members that they are for.

use crate::daemon::{Client, Daemon};
use crate::refusal::Refusal;
use protocol::faults::{Fault, Orders, Spec};
use protocol::{MemberId, NodeId};
use rustix::io::Errno;

pub struct Faults {
    seed: u64,
    /// What members that join later get too, on one node or on all.
    standing: Vec<(Option<NodeId>, Spec)>,
    concern_packets: bool,
}

impl Faults {
    pub fn new(seed: Option<u64>) -> Self {
        let seed = seed.unwrap_or_else(|| fastrand::u64(..));
        Self { seed, standing: Vec::new(), concern_packets: false }
    }

    /// For a member that has just joined.
    pub fn standing_orders(&self, node: NodeId) -> Orders {
        let applying =
            self.standing.iter().filter(|(only, _)| only.is_none_or(|only| only == node));
        self.orders(applying.map(|(_, spec)| spec.clone()).collect())
    }

    fn orders(&self, specs: Vec<Spec>) -> Orders {
        Orders { specs, seed: self.seed, concern_packets: self.concern_packets }
    }
}

impl Daemon {
    /// A fault from the fabric's options, which every member gets when it joins.
    pub(crate) fn add_initial_fault(&mut self, spec: &Spec) -> Result<(), String> {
        match spec.fault {
            Fault::Link { ref node, port, up } => {
                self.ports.borrow_mut().set_link(node.as_deref(), port, up)?
            }
            // A process that has only just joined has no queue to break.
            Fault::Qp { status: None, .. } | Fault::CqError { .. } => {
                self.faults
                    .standing
                    .push((None, Spec { after: spec.after.max(1), ..spec.clone() }));
                self.faults.concern_packets = true;
            }
            _ => {
                self.faults.standing.push((None, spec.clone()));
                self.faults.concern_packets |= spec.concerns_packets();
            }
        }
        Ok(())
    }

    /// A fault for a live fabric: for one process, those on one host, or all.
    pub(crate) fn inject(
        &mut self,
        spec: Spec,
        host: Option<&str>,
        pid: Option<u32>,
    ) -> Result<(), Refusal> {
        let missing = |cause: String| Refusal::new(Errno::SRCH, cause);
        if let Fault::Link { node, port, up } = &spec.fault {
            return self
                .ports
                .borrow_mut()
                .set_link(node.as_deref().or(host), *port, *up)
                .map_err(missing);
        }
        let node = host
            .map(|name| self.ports.borrow().find_node(Some(name)))
            .transpose()
            .map_err(missing)?;
        let targets = self.targets(&spec.fault, node, pid);
        let is_event =
            matches!(spec.fault, Fault::Qp { .. } | Fault::CqError { .. } | Fault::Fatal);
        if targets.is_empty() && (is_event || pid.is_some()) {
            return Err(missing(
                "no process of the fabric has the device open and fits the fault".into(),
            ));
        }
        let faults = &mut self.faults;
        faults.concern_packets |= spec.concerns_packets();
        if (&spec.fault, node, pid) == (&Fault::Clear, None, None) {
            (faults.standing, faults.concern_packets) = (Vec::new(), false);
        } else if !is_event && pid.is_none() {
            faults.standing.push((node, spec.clone()));
        }
        // The others must hear too, since they send what the targets receive.
        self.members.give_orders(|member| {
            faults.orders(targets.contains(&member).then(|| spec.clone()).into_iter().collect())
        });
        Ok(())
    }

    fn targets(&self, fault: &Fault, node: Option<NodeId>, pid: Option<u32>) -> Vec<MemberId> {
        let qp = match *fault {
            Fault::Qp { qp, .. } | Fault::CqError { qp } => qp,
            _ => None,
        };
        let fits = |client: &Client| {
            client.member_id().filter(|&member| {
                pid.is_none_or(|pid| client.connection.peer_pid() == pid)
                    && node.is_none_or(|node| self.members.node_of(member) == Some(node))
                    && qp.is_none_or(|qp| {
                        self.members.page().owner_of(qp).is_some_and(|owner| owner.member == member)
                    })
            })
        };
        self.clients.values().filter_map(fits).collect()
    }
}
