//! Answers what programs and the command line ask.

use crate::assembly::contradiction;
use crate::daemon::{Client, Daemon, Lifetime};
use crate::files::Context;
use crate::poller::Serial;
use crate::ports::Resolution;
use crate::refusal::Refusal;
use crate::status::program_behind;
use protocol::files::{DeviceFile, FileId, Operation};
use protocol::{DeviceDescription, FabricOptions, MemberId, NodeId, Reply, Request};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use std::time::Instant;

/// No newcomer is admitted without this many descriptors to spare, so that `status` and `down` get in.
const SPARE_DESCRIPTORS: usize = 4;

type Answer = Result<(Reply, Option<OwnedFd>), Refusal>;

fn plain(reply: Reply) -> Answer {
    Ok((reply, None))
}

impl Daemon {
    /// Answers one request of a client.
    pub(crate) fn serve(&mut self, serial: Serial) {
        let Some(client) = self.clients.get(&serial) else { return };
        let answer = match client.connection.try_receive() {
            Ok((Request::Down, _)) => return self.wind_up(),
            Ok((Request::DeviceFailed, _)) => {
                return self.remove_device(Some(client.connection.peer_pid()));
            }
            Ok((Request::Report { cause }, _)) if let Some((_, program)) = &client.member => {
                return self.errors.record(program.clone(), cause);
            }
            Ok((request, descriptors)) => self.answer(serial, request, descriptors),
            Err(Errno::AGAIN) => return,
            Err(errno @ Errno::MFILE) => Err(errno.into()),
            Err(_) => return self.disconnect(serial),
        };
        let (reply, enclosure) = answer.unwrap_or_else(|refusal| (refusal.into(), None));
        self.publish();
        // A client waits for each reply, so only a broken one lets its socket fill.
        let descriptors: Vec<_> = enclosure.iter().map(AsFd::as_fd).collect();
        if self.client(serial).connection.try_send(&reply, &descriptors).is_err() {
            self.disconnect(serial);
        }
    }

    fn answer(&mut self, serial: Serial, request: Request, descriptors: Vec<OwnedFd>) -> Answer {
        let is_newcomer = matches!(
            request,
            Request::Describe { .. }
                | Request::Join { .. }
                | Request::Attach { .. }
                | Request::Open { .. }
                | Request::RefreshCounters { .. }
        );
        if is_newcomer && self.member(serial).is_err() {
            let connection = &self.client(serial).connection;
            (0..SPARE_DESCRIPTORS)
                .map(|_| fcntl_dupfd_cloexec(connection, 0))
                .collect::<Result<Vec<_>, _>>()?;
        }
        match request {
            Request::Describe { node } => plain(Reply::Device(self.describe(node)?)),
            Request::Join { node } => self.join(serial, node),
            Request::TakeQpBlock => {
                let member = self.member(serial)?;
                let block = self.members.take_block(member)?;
                self.align_network().inspect_err(|_| self.members.give_back_block(member))?;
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
                Ok((Reply::Orders(orders), file))
            }
            Request::Fault { spec, node, pid } => {
                self.inject(spec, node.as_deref(), pid)?;
                plain(Reply::Done)
            }
            Request::OpenNetwork => self.open_network(serial),
            Request::TakeNotice => {
                let member = self.member(serial)?;
                let notice = self.members.take_notice(member)?;
                Ok(notice.map_or((Reply::Done, None), |(notice, socket)| {
                    (Reply::Notice(notice), socket)
                }))
            }
            Request::Resolve { address } => {
                let member = self.member(serial)?;
                let (ports, node) = (self.ports.borrow(), self.members.node_of(member));
                match ports.resolve(node.unwrap_or_default(), &address)? {
                    Resolution::Pending => plain(Reply::Done),
                    Resolution::Found { hop_limit } => {
                        let route = self.members.route(member, &address, &*ports)?;
                        plain(Reply::Resolved { route, hop_limit })
                    }
                }
            }
            Request::Routes { addresses } => {
                let member = self.member(serial)?;
                let ports = self.ports.borrow();
                let routes =
                    addresses.iter().map(|address| self.members.route(member, address, &*ports));
                plain(Reply::Routes(routes.collect::<Result<_, _>>()?))
            }
            Request::Xrc(request) => {
                let (member, holder) = (self.member(serial)?, self.xrc.any_holder());
                let reply = self.xrc.answer(member, request, &self.members)?;
                if self.xrc.any_holder() != holder {
                    // At worst, a request for no SRQ gets no NAK.
                    let _ = self.align_network();
                }
                plain(Reply::Xrc(reply))
            }
            Request::Subscribe(subscription) => {
                let member = self.member(serial)?;
                self.members.set_subscribed(member, subscription, true);
                self.align_network()
                    .inspect_err(|_| self.members.set_subscribed(member, subscription, false))?;
                plain(Reply::Done)
            }
            Request::Unsubscribe(subscription) => {
                let member = self.member(serial)?;
                self.members.set_subscribed(member, subscription, false);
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
            Request::Down | Request::DeviceFailed => plain(Reply::Done),
        }
    }

    fn describe(&self, node: NodeId) -> Result<DeviceDescription, Refusal> {
        let missing = || Refusal::new(Errno::NODEV, format!("the fabric has no host {}", node.0));
        self.ports.borrow().describe(node).ok_or_else(missing)
    }

    fn join(&mut self, serial: Serial, node: NodeId) -> Answer {
        self.describe(node)?;
        if self.client(serial).member.is_some() {
            return Err(Errno::ISCONN.into());
        }
        let arena = fcntl_dupfd_cloexec(self.members.arena(), 0)?;
        let (member, client) = (self.members.join(node)?, self.client(serial));
        client.member = Some((member, program_behind(&client.connection)));
        Ok((Reply::Joined { member }, Some(arena)))
    }

    fn open_network(&mut self, serial: Serial) -> Answer {
        let member = self.member(serial)?;
        let Some(network) = &mut self.network else { return plain(Reply::Done) };
        let (interface, socket) = (network.interface(), network.admit(member)?);
        self.align_network()?;
        Ok((Reply::Network { interface }, Some(socket)))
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
        Ok((Reply::Done, Some(descriptor)))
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
        self.client(serial).member_id().ok_or_else(outsider)
    }
}
