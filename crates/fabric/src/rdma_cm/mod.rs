//! The driver of `/dev/infiniband/rdma_cm`: it feeds the connection manager and carries its MADs.

mod directory;

use crate::files::{Context, Driver, Files};
use crate::journal::{Ends, Journal};
use crate::ports::SharedPorts;
use crate::status::program_with;
use directory::FabricDirectory;
use management::cm::{ChannelId, Datagram, Manager, Response, Summary};
use protocol::files::{CommandResult, DeviceFile, FileId, Foreseen, Operation, Outcome};
use protocol::status::Endpoint;
use protocol::{NodeId, Reach};
use rustc_hash::FxHashMap;
use rustix::io::{Errno, Result};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;
use wire::{Counter, Qpn};

pub struct RdmaCm {
    manager: Manager,
    directory: FabricDirectory,
    outbound: VecDeque<Datagram>,
    journal: Rc<Journal>,
}

impl RdmaCm {
    pub fn new(ports: SharedPorts, journal: Rc<Journal>) -> Self {
        let manager = Manager::new(Instant::now(), fastrand::u64(..));
        Self { manager, directory: FabricDirectory::new(ports), outbound: VecDeque::new(), journal }
    }

    /// Carries what the manager has sent, and wakes the programs that have events.
    fn settle(&mut self, cx: &mut Context) {
        while let Some(datagram) = self.manager.next_datagram() {
            self.carry(&datagram);
        }
        while let Some((channel, readable)) = self.manager.next_stirred_channel() {
            cx.files.set_readable(FileId(channel.0), readable);
        }
    }

    /// A MAD obeys the fabric's routes as data does, and is lost where data would be.
    fn carry(&mut self, datagram: &Datagram) {
        match self.directory.reach(&datagram.path) {
            Some(Reach::Port { node, port }) => {
                let ends = Ends {
                    from: self.directory.locate(datagram.path.sgid),
                    to: Some((node, port)),
                };
                self.journal.note_on_path(ends, &datagram.path, &datagram.mad);
                self.manager
                    .receive(datagram, &self.directory)
                    .expect("our own MADs are well formed");
            }
            Some(Reach::Network) => self.outbound.push_back(datagram.clone()),
            _ => {}
        }
    }

    fn execute(&mut self, file: FileId, command: &[u8]) -> Outcome {
        match self.manager.execute(ChannelId(file.0), command, &self.directory) {
            Ok(Response { address, bytes, cause, foreseen }) => {
                let foreseen = foreseen.into_iter().map(|(query, bytes)| Foreseen { query, bytes });
                CommandResult { address, bytes, cause, foreseen: foreseen.collect() }
                    .into_outcome(0)
            }
            Err(error) => {
                let cause = (!error.is_routine()).then(|| error.to_string());
                CommandResult { cause, ..CommandResult::default() }.into_outcome(error.errno())
            }
        }
    }
}

impl Driver for RdmaCm {
    fn open(&mut self, _: &mut Context, file: FileId, node: NodeId, _: DeviceFile) -> Result<()> {
        self.manager.open(ChannelId(file.0), node);
        Ok(())
    }

    fn operate(&mut self, cx: &mut Context, file: FileId, operation: Operation) -> Outcome {
        self.manager.advance(cx.now);
        let outcome = match operation {
            Operation::Write(command) => self.execute(file, &command),
            Operation::Read { .. } => Err(Errno::INVAL).into(),
            Operation::Ioctl { .. } => Err(Errno::NOTTY).into(),
            Operation::PutOffDisconnection => {
                let is_next = self.manager.put_off_disconnection(ChannelId(file.0));
                is_next.then(Vec::new).ok_or(Errno::NOMSG).into()
            }
        };
        self.settle(cx);
        outcome
    }

    fn next_outbound(&mut self) -> Option<Datagram> {
        self.outbound.pop_front()
    }

    fn next_count(&mut self) -> Option<(NodeId, Counter)> {
        Some((self.manager.next_wait_for_listener()?, Counter::ListenerWait))
    }

    fn take_inbound(&mut self, cx: &mut Context, datagram: &Datagram) -> bool {
        // Requests from this host may reach more than those from others.
        if self.directory.locate(datagram.path.sgid).is_some() {
            return false;
        }
        self.manager.advance(cx.now);
        let taken = self.manager.receive(datagram, &self.directory).is_ok();
        self.settle(cx);
        taken
    }

    fn follow_ports(&mut self, cx: &mut Context) {
        self.manager.advance(cx.now);
        self.manager.follow_interfaces(&self.directory);
        self.settle(cx);
    }

    fn remove_device(&mut self, cx: &mut Context, opener: Option<u32>) {
        self.manager.advance(cx.now);
        self.manager.remove_device(|channel| {
            opener.is_none_or(|opener| cx.files.opener(FileId(channel.0)) == opener)
        });
        self.settle(cx);
    }

    fn awaits_clearing_up(&self) -> bool {
        self.manager.has_orphans()
    }

    fn close(&mut self, cx: &mut Context, file: FileId) {
        self.manager.advance(cx.now);
        self.manager.close(ChannelId(file.0));
        self.settle(cx);
    }

    fn deadline(&self) -> Option<Instant> {
        self.manager.deadline()
    }

    fn expire(&mut self, cx: &mut Context) {
        self.manager.advance(cx.now);
        self.manager.pursue_searches(&self.directory);
        self.settle(cx);
    }

    fn endpoints(&self, files: &Files) -> Vec<Endpoint> {
        let mut programs = FxHashMap::default();
        let endpoint = |summary: Summary| {
            let pid = files.opener(FileId(summary.channel.0));
            Endpoint {
                program: programs.entry(pid).or_insert_with(|| program_with(pid)).clone(),
                port_space: summary.space.name().into(),
                state: summary.state.into(),
                address: summary.source.to_string(),
                peer: summary.destination.map(|address| address.to_string()),
                qp: summary.qpn.map(Qpn::get),
            }
        };
        self.manager.summaries().map(endpoint).collect()
    }
}
