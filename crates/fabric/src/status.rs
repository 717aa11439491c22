//! Describes the fabric for `softhca status` and `softhca top`.

use crate::daemon::Daemon;
use crate::traffic::PortTraffic;
use os::control::Connection;
use protocol::status::{
    ErrorRecord, FabricStatus, NodeStatus, PortStatus, ProcessStatus, Program, Traffic,
};
use protocol::{LinkKind, NodeId, PortDescription};
use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;
use wire::{Counter, Gid};

/// The causes of the latest failures, which outlive their programs.
#[derive(Default)]
pub struct RecentErrors(VecDeque<(Instant, Program, String)>);

impl RecentErrors {
    const KEPT: usize = 64;

    pub fn record(&mut self, program: Program, cause: String) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), program, cause));
    }

    fn records(&self) -> Vec<ErrorRecord> {
        let record = |(time, program, cause): (Instant, _, _)| ErrorRecord {
            seconds_ago: time.elapsed().as_secs(),
            program,
            cause,
        };
        self.0.iter().cloned().map(record).collect()
    }
}

pub fn program_with(pid: u32) -> Program {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    Program {
        pid,
        command: String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into(),
    }
}

pub fn program_behind(connection: &Connection) -> Program {
    program_with(connection.peer_pid())
}

impl From<PortTraffic> for Traffic {
    fn from(PortTraffic { sent, received }: PortTraffic) -> Self {
        Self {
            sent_packets: sent.packets,
            sent_bytes: sent.bytes,
            received_packets: received.packets,
            received_bytes: received.bytes,
        }
    }
}

impl Daemon {
    pub(crate) fn status(&mut self, idle_nodes: bool) -> FabricStatus {
        self.refresh_counters();
        let mut processes: Vec<_> = (self.clients.values())
            .filter_map(|client| {
                let member = client.member_id()?;
                let (node, traffic) = self.members.traffic(member)?;
                let program = program_behind(&client.connection);
                Some(ProcessStatus {
                    member,
                    program,
                    node,
                    traffic: traffic.into(),
                    objects: None,
                })
            })
            .collect();
        processes.sort_by_key(|process| process.member);

        let mut nodes: BTreeSet<_> = self.trees.nodes().collect();
        if idle_nodes {
            nodes.extend(self.ports.borrow().hosts());
        }
        let endpoints = self.drivers.all().flat_map(|driver| driver.endpoints(&self.files));
        let (listeners, connections) =
            endpoints.partition(|endpoint| endpoint.state == "listening");
        let link = match self.options.link {
            None | Some(LinkKind::Roce) => "roce",
            Some(LinkKind::InfiniBand) => "ib",
            Some(LinkKind::OmniPath) => "opa",
        };
        FabricStatus {
            daemon_pid: std::process::id(),
            link: link.into(),
            netdev: self.options.netdev.clone(),
            nodes: nodes.into_iter().filter_map(|node| self.node_status(node)).collect(),
            processes,
            listeners,
            connections,
            errors: self.errors.records(),
        }
    }

    fn node_status(&self, node: NodeId) -> Option<NodeStatus> {
        let (ports, totals) = (self.ports.borrow(), &self.members.totals);
        let device = ports.describe(node)?;
        let port_status = |(port, number): (&PortDescription, u8)| PortStatus {
            number,
            state: format!("{:?}", port.state).to_lowercase(),
            mtu: port.mtu.bytes(),
            lid: port.lid.0,
            gids: (0..=u8::MAX)
                .zip(&port.gids)
                .filter(|(_, entry)| entry.gid != Gid::ZERO)
                .map(|(index, entry)| (index, entry.gid.to_string()))
                .collect(),
            traffic: totals.port(node, number).into(),
        };
        Some(NodeStatus {
            id: node,
            name: ports.node_name(node),
            guid: format!("{:#018x}", device.node_guid.0),
            ports: device.ports.iter().zip(1..=u8::MAX).map(port_status).collect(),
            counters: (Counter::ALL.iter())
                .map(|&counter| (counter.name().into(), totals.count(node, counter)))
                .collect(),
        })
    }
}
