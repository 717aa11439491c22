//! Answers what programs and the command line ask.

use crate::assembly::contradiction;
use crate::daemon::{Client, Daemon, Lifetime};
use crate::files::Context;
use crate::outbox::Enclosures;
use crate::poller::Serial;
use crate::status::program_behind;
use protocol::files::{DeviceFile, FileId, Operation};
use protocol::{DeviceDescription, FabricOptions, MemberId, NodeId, Reply, Request};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use std::rc::Rc;
use std::time::Instant;

/// Why a request fails.
#[derive(Debug)]
pub struct Refusal {
    errno: Errno,
    cause: String,
}

impl Refusal {
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self { errno, cause: cause.into() }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::new(errno, format!("the fabric's daemon failed: {errno}"))
    }
}

type Answer = Result<(Reply, Enclosures), Refusal>;

fn plain(reply: Reply) -> Answer {
    Ok((reply, Vec::new()))
}

impl Daemon {
    /// Answers one request of a client.
    pub(crate) fn serve(&mut self, serial: Serial) {
        let Some(client) = self.clients.get(&serial) else { return };
        let answer = match client.connection.try_receive() {
            Ok((Request::Down, _)) => return self.lifetime = Lifetime::Over,
            Ok((request, descriptors)) => self.answer(serial, request, descriptors),
            Err(Errno::AGAIN) => return,
            Err(errno @ Errno::MFILE) => Err(errno.into()),
            Err(_) => return self.disconnect(serial),
        };
        let (reply, enclosures) = answer.unwrap_or_else(|Refusal { errno, cause }| {
            (Reply::Refused { errno: errno.raw_os_error(), cause }, Vec::new())
        });
        self.publish();
        // A client waits for each reply, so only a broken one lets its socket fill.
        let descriptors: Vec<_> = enclosures.iter().map(AsFd::as_fd).collect();
        if self.client(serial).connection.try_send(&reply, &descriptors).is_err() {
            self.disconnect(serial);
        }
    }

    fn answer(&mut self, serial: Serial, request: Request, descriptors: Vec<OwnedFd>) -> Answer {
        match request {
            Request::Describe { node } => plain(Reply::Device(self.describe(node)?)),
            Request::Join { node } => self.join(serial, node, descriptors),
            Request::TakeQpBlock => {
                let member = self.member(serial)?;
                let block = self.members.take_block(member)?;
                self.align_network()?;
                plain(Reply::QpBlock(block))
            }
            Request::TakeOrders => {
                let member = self.member(serial)?;
                let orders =
                    self.faults.standing_orders(self.members.node_of(member).unwrap_or_default());
                let file = self
                    .journal
                    .capture
                    .as_ref()
                    .map(|file| fcntl_dupfd_cloexec(file, 0))
                    .transpose()?;
                Ok((Reply::Orders(orders), file.map(Rc::new).into_iter().collect()))
            }
            Request::Fault { spec, node, pid } => {
                self.inject(spec, node.as_deref(), pid)?;
                plain(Reply::Done)
            }
            Request::OpenNetwork => self.open_network(serial),
            Request::Link { peer } => {
                let member = self.member(serial)?;
                let (offer, enclosures) = self.members.link(member, peer)?;
                Ok((Reply::Link(offer), enclosures))
            }
            Request::Route { address } => {
                let member = self.member(serial)?;
                plain(Reply::Route(self.members.route(member, &address, &*self.ports.borrow())?))
            }
            Request::Subscribe { port, group } | Request::Unsubscribe { port, group } => {
                let member = self.member(serial)?;
                let subscribed = matches!(request, Request::Subscribe { .. });
                self.members.set_subscribed(member, port, group, subscribed)?;
                self.align_network()?;
                plain(Reply::Done)
            }
            Request::Open { node, device } => self.open(serial, node, device),
            Request::Operate { file, operation } => self.operate(file, operation),
            Request::RefreshCounters { node } => {
                self.trees.watch_counters(node);
                self.refresh_counters();
                plain(Reply::Done)
            }
            Request::Attach { options, node } => {
                self.attach(serial, &options, node.as_deref(), descriptors)
            }
            Request::Status { idle_nodes } => plain(Reply::Status(self.status(idle_nodes).into())),
            Request::Inspect { member } => {
                self.members.inspect(member, descriptors)?;
                plain(Reply::Done)
            }
            Request::Report { cause } => {
                let program = program_behind(&self.client(serial).connection);
                self.errors.record(program, cause);
                plain(Reply::Done)
            }
            Request::Up => {
                self.lifetime = Lifetime::UntilDown;
                plain(Reply::Done)
            }
            Request::Down => plain(Reply::Done),
        }
    }

    fn describe(&self, node: NodeId) -> Result<DeviceDescription, Refusal> {
        let missing = || Refusal::new(Errno::NODEV, format!("the fabric has no host {}", node.0));
        self.ports.borrow().describe(node).ok_or_else(missing)
    }

    fn join(&mut self, serial: Serial, node: NodeId, descriptors: Vec<OwnedFd>) -> Answer {
        self.describe(node)?;
        if self.client(serial).member.is_some() {
            return Err(Errno::ISCONN.into());
        }
        let (member, enclosures) = self.members.join(&self.poller, node, descriptors)?;
        self.client(serial).member = Some(member);
        Ok((Reply::Joined { member }, enclosures))
    }

    fn open_network(&mut self, serial: Serial) -> Answer {
        let member = self.member(serial)?;
        let Some(network) = &mut self.network else { return plain(Reply::Done) };
        let (interface, socket) = (network.interface(), network.admit(member)?);
        self.align_network()?;
        Ok((Reply::Network { interface }, vec![Rc::new(socket)]))
    }

    fn attach(
        &mut self,
        serial: Serial,
        wanted: &FabricOptions,
        node: Option<&str>,
        pidfds: Vec<OwnedFd>,
    ) -> Answer {
        if let Some(option) = contradiction(&self.options, wanted) {
            let cause = format!(
                "the fabric is in use and was not started with this {option}; \
                 choose another with --fabric, or end it with `softhca down`"
            );
            return Err(Refusal::new(Errno::BUSY, cause));
        }
        let found = self.ports.borrow().find_node(node);
        let node = found.map_err(|cause| Refusal::new(Errno::NODEV, cause))?;
        let root = self.trees.root_of(node, &*self.ports.borrow(), &self.members.totals).map_err(
            |error| Refusal::new(Errno::IO, format!("cannot write the sysfs tree: {error}")),
        )?;
        for pidfd in pidfds {
            self.watch_process(pidfd)?;
        }
        self.client(serial).attached = true;
        if self.lifetime == Lifetime::New {
            self.lifetime = Lifetime::WhileUsed;
        }
        plain(Reply::Attached { node, root })
    }

    fn open(&mut self, serial: Serial, node: NodeId, device: DeviceFile) -> Answer {
        let opener = self.client(serial).connection.peer_pid();
        let driver = self.drivers.of(device)?;
        let (file, descriptor) = self.files.insert(&self.poller, device, opener)?;
        let mut cx = Context { now: Instant::now(), files: &mut self.files };
        if let Err(errno) = driver.open(&mut cx, file, node, device) {
            self.files.remove(file);
            return Err(errno.into());
        }
        Ok((Reply::Done, vec![Rc::new(descriptor)]))
    }

    fn operate(&mut self, file: FileId, operation: Operation) -> Answer {
        let device = self.files.device(file)?;
        if device != DeviceFile::RdmaCm {
            self.receive_messages(file);
            self.members.settle(&mut *self.ports.borrow_mut());
        }
        let mut cx = Context { now: Instant::now(), files: &mut self.files };
        let outcome = self.drivers.of(device)?.operate(&mut cx, file, operation);
        plain(Reply::Operated { outcome, recall: self.files.recall_token(file) })
    }

    fn client(&mut self, serial: Serial) -> &mut Client {
        self.clients.get_mut(&serial).expect("a client stays while it is being served")
    }

    fn member(&mut self, serial: Serial) -> Result<MemberId, Refusal> {
        let outsider = || Refusal::new(Errno::NOTCONN, "the process has not joined the fabric");
        self.client(serial).member.ok_or_else(outsider)
    }
}
