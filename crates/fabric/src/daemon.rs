//! The event loop, and what keeps a fabric alive.

use crate::assembly::{StartError, assemble, create_arena, open_journal, with_defaults};
use crate::faults::Faults;
use crate::files::{Context, Drivers, Files};
use crate::journal::Journal;
use crate::members::Members;
use crate::network::Network;
use crate::poller::{Poller, Ready, Serial, Source};
use crate::ports::SharedPorts;
use crate::refusal::Refusal;
use crate::status::RecentErrors;
use crate::sysfs::Trees;
use crate::traffic::{Account, Totals};
use crate::xrc::XrcDomains;
use os::control::{Connection, Listener, PROMPT_ANSWER};
use protocol::files::FileId;
use protocol::status::Program;
use protocol::{FabricOptions, MemberId, NodeId, Request};
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};
use wire::Counter;

/// How long to stop accepting when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How long programs have to destroy their `rdma_cm` identifiers when the fabric is taken down.
const TIME_TO_CLEAR_UP: Duration = Duration::from_secs(1);
/// More than a socket holds, yet a program that never pauses cannot starve the others.
const MOST_MESSAGES_AT_ONCE: usize = 1024;

pub(crate) struct Client {
    pub connection: Connection,
    /// A program that `run` started, or one of its descendants, holds the other end.
    pub attached: bool,
    /// With the program as it was when it joined, for it may be gone before its last words are read.
    pub member: Option<(MemberId, Program)>,
}

impl Client {
    pub fn member_id(&self) -> Option<MemberId> {
        self.member.as_ref().map(|(member, _)| *member)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// Waiting for whoever started it.
    New,
    WhileUsed,
    UntilDown,
    /// It has been taken down. Until then, programs may clear up.
    EndsBy(Instant),
}

/// Fields drop in order: the files go before the name is free, and the name before a client
/// learns that the fabric has ended.
pub struct Daemon {
    pub(crate) trees: Trees,
    pub(crate) ports: SharedPorts,
    pub(crate) drivers: Drivers,
    pub(crate) members: Members,
    pub(crate) xrc: XrcDomains,
    pub(crate) files: Files,
    pub(crate) network: Option<Network>,
    pub(crate) errors: RecentErrors,
    pub(crate) faults: Faults,
    pub(crate) journal: Rc<Journal>,
    listener: Listener,
    pub(crate) clients: FxHashMap<Serial, Client>,
    processes: FxHashMap<Serial, OwnedFd>,
    pub(crate) poller: Poller,
    pub(crate) options: FabricOptions,
    pub(crate) lifetime: Lifetime,
    last_serial: Serial,
    accept_resumes: Option<Instant>,
}

impl Daemon {
    /// Sets up a fabric whose files go in a new directory under `parent`.
    pub fn new(
        listener: Listener,
        options: FabricOptions,
        parent: &Path,
    ) -> Result<Self, StartError> {
        let options = with_defaults(options);
        let journal = Rc::new(open_journal(&options)?);
        let (ports, drivers) = assemble(&options, &journal)?;
        let poller = Poller::new()?;
        poller.watch_input(&listener, Source::Listener)?;
        if let Some(descriptor) = ports.borrow().descriptor() {
            poller.watch_input(descriptor, Source::Ports)?;
        }
        let interface = ports.borrow().network_interface().zip(options.netdev.as_deref());
        let network = interface
            .map(|(index, name)| Network::open(index, name, journal.clone()))
            .transpose()?;
        if let Some(network) = &network {
            poller.watch_input(network, Source::Network)?;
        }
        let mut daemon = Self {
            trees: Trees::new(parent)?,
            ports,
            drivers,
            members: Members::new(create_arena()?, Totals::new(journal.clone()))?,
            faults: Faults::new(options.seed),
            journal,
            xrc: XrcDomains::default(),
            files: Files::default(),
            network,
            errors: RecentErrors::default(),
            listener,
            clients: FxHashMap::default(),
            processes: FxHashMap::default(),
            poller,
            options,
            lifetime: Lifetime::New,
            last_serial: 0,
            accept_resumes: None,
        };
        for spec in daemon.options.faults.clone().unwrap_or_default() {
            daemon.add_initial_fault(&spec).map_err(StartError::Options)?;
        }
        Ok(daemon)
    }

    /// Serves until the fabric is unused or taken down.
    pub fn run(mut self) -> std::io::Result<()> {
        let mut batch = Vec::new();
        self.accept();
        while self.is_needed() {
            self.wait(&mut batch)?;
            // What a program closed must be gone before its next request, or its successor's.
            batch.retain(|&ready| !self.handle_ending(ready));
            if !self.is_needed() {
                // Other hosts must hear that the last program's connections have ended.
                self.publish();
                break;
            }
            for ready in &batch {
                self.handle(ready.source);
            }
            self.expire();
            self.publish();
        }
        Ok(())
    }

    /// Replaces `batch` by the next one. Requests come in runs, so after one it does not sleep at once.
    fn wait(&mut self, batch: &mut Vec<Ready>) -> rustix::io::Result<()> {
        let was_asked = batch.iter().any(|ready| matches!(ready.source, Source::Client(_)));
        let look = || {
            self.poller.wait(Some(Duration::ZERO), batch).ok()?;
            (!batch.is_empty()).then_some(())
        };
        if was_asked && os::wait::linger(PROMPT_ANSWER, look).is_some() {
            return Ok(());
        }
        let timeout = self.deadline().map(|due| due.saturating_duration_since(Instant::now()));
        self.poller.wait(timeout, batch)
    }

    fn is_needed(&self) -> bool {
        match self.lifetime {
            Lifetime::New => !self.clients.is_empty(),
            Lifetime::WhileUsed => {
                !(self.processes.is_empty() && self.members.is_empty() && self.files.is_empty())
                    || self.clients.values().any(|client| client.attached)
            }
            Lifetime::UntilDown => true,
            Lifetime::EndsBy(end) => {
                Instant::now() < end
                    && self.drivers.rdma_cm.iter().any(|driver| driver.awaits_clearing_up())
            }
        }
    }

    /// Ends the fabric. As in `cma_process_remove`, those who use the device hear first.
    pub(crate) fn wind_up(&mut self) {
        self.lifetime = Lifetime::EndsBy(Instant::now() + TIME_TO_CLEAR_UP);
        self.remove_device(None);
    }

    /// The device is gone for one process, or for all.
    pub(crate) fn remove_device(&mut self, process: Option<u32>) {
        let cx = &mut Context { now: Instant::now(), files: &mut self.files };
        self.drivers.all().for_each(|driver| driver.remove_device(cx, process));
    }

    /// Returns whether `ready` told of an ending.
    fn handle_ending(&mut self, ready: Ready) -> bool {
        match ready.source {
            Source::Client(serial) if ready.hung_up => self.disconnect(serial),
            Source::File(file) if ready.hung_up => self.close_file(file),
            Source::Process(serial) => {
                if let Some(pidfd) = self.processes.remove(&serial) {
                    self.poller.forget(pidfd);
                }
            }
            _ => return false,
        }
        true
    }

    fn handle(&mut self, source: Source) {
        match source {
            Source::Listener => self.accept(),
            Source::Ports => self.ports.borrow_mut().refresh(),
            Source::Network => self.receive_from_network(),
            Source::Client(serial) => self.serve(serial),
            Source::File(file) => self.receive_messages(file),
            Source::Process(_) => {}
        }
    }

    /// One at a time, so that connections which have closed give their descriptors back first.
    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(connection) => {
                let serial = self.next_serial();
                if self.poller.watch_input(&connection, Source::Client(serial)).is_ok() {
                    self.clients
                        .insert(serial, Client { connection, attached: false, member: None });
                }
            }
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {
                self.poller.forget(&self.listener);
                self.accept_resumes = Some(Instant::now() + ACCEPT_PAUSE);
            }
            Err(_) => {}
        }
    }

    pub(crate) fn disconnect(&mut self, serial: Serial) {
        self.members.forget_abandoned_inspections();
        if let Some(Client { member: Some((member, program)), connection, .. }) =
            self.clients.remove(&serial)
        {
            let reports =
                std::iter::from_fn(|| connection.try_receive().ok()).take(MOST_MESSAGES_AT_ONCE);
            for (request, _) in reports {
                if let Request::Report { cause } = request {
                    self.errors.record(program.clone(), cause);
                }
            }
            let owed = self.members.account(member).and_then(Account::owed_ack);
            if let (Some(network), Some((envelope, header))) = (&mut self.network, owed) {
                network.send_packet(envelope, &header, &[], &mut self.members.totals);
            }
            self.xrc.forget(member, &self.members);
            self.members.depart(member, &mut *self.ports.borrow_mut());
            self.trees.show_counters(&self.members.totals);
            if let Some(network) = &mut self.network {
                network.dismiss(member);
            }
            // At worst, some packets go on arriving where nobody reads them.
            let _ = self.align_network();
        }
    }

    /// Makes the network deliver what the members now own and subscribe to.
    pub(crate) fn align_network(&mut self) -> Result<(), Refusal> {
        let Some(network) = &mut self.network else { return Ok(()) };
        network.steer(self.members.owners(), self.xrc.any_holder()).map_err(|errno| {
            let blocks = self.members.owners().count();
            Refusal::new(errno, format!("the kernel cannot steer packets to the fabric's {blocks} blocks of QP numbers: {errno}"))
        })?;
        Ok(network.join_only(&self.members.groups())?)
    }

    fn receive_from_network(&mut self) {
        let (Some(network), Some(driver)) = (&mut self.network, &mut self.drivers.rdma_cm) else {
            return;
        };
        let Some(device) = self.ports.borrow().describe(NodeId(0)) else { return };
        let mut cx = Context { now: Instant::now(), files: &mut self.files };
        for datagram in network.receive(&device.ports[0], &mut self.members.totals) {
            if !driver.take_inbound(&mut cx, &datagram) {
                self.members.totals.add_count(NodeId(0), Counter::Malformed, 1);
            }
        }
    }

    /// Keeps the fabric alive for as long as a process, whatever descriptors it closes.
    pub(crate) fn watch_process(&mut self, pidfd: OwnedFd) -> rustix::io::Result<()> {
        let serial = self.next_serial();
        self.poller.watch_input(&pidfd, Source::Process(serial))?;
        self.processes.insert(serial, pidfd);
        Ok(())
    }

    /// Hands a management file's posted messages to its driver, with the counters up to date.
    pub(crate) fn receive_messages(&mut self, file: FileId) {
        let Ok(driver) = self.files.device(file).and_then(|device| self.drivers.of(device)) else {
            return;
        };
        let mut cx = Context { now: Instant::now(), files: &mut self.files };
        for _ in 0..MOST_MESSAGES_AT_ONCE {
            let Some(message) = cx.files.next_message(file) else { break };
            self.members.settle(&mut *self.ports.borrow_mut());
            driver.receive(&mut cx, file, message);
        }
    }

    fn close_file(&mut self, file: FileId) {
        self.receive_messages(file);
        if let Some(Ok(driver)) = self.files.remove(file).map(|device| self.drivers.of(device)) {
            driver.close(&mut Context { now: Instant::now(), files: &mut self.files }, file);
        }
    }

    fn deadline(&mut self) -> Option<Instant> {
        let counters = self.trees.counters_due().filter(|_| !self.members.is_empty());
        let drivers = self.drivers.all().filter_map(|driver| driver.deadline());
        let end = if let Lifetime::EndsBy(end) = self.lifetime { Some(end) } else { None };
        drivers.chain(counters).chain(self.accept_resumes).chain(end).min()
    }

    fn expire(&mut self) {
        let now = Instant::now();
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|due| due <= now);
        for driver in self.drivers.all().filter(|driver| is_due(driver.deadline())) {
            driver.expire(&mut Context { now, files: &mut self.files });
        }
        if is_due(self.trees.counters_due()) {
            self.refresh_counters();
        }
        if is_due(self.accept_resumes) {
            let watched = self.poller.watch_input(&self.listener, Source::Listener);
            self.accept_resumes = watched.is_err().then(|| now + ACCEPT_PAUSE);
        }
    }

    pub(crate) fn refresh_counters(&mut self) {
        if let Some(network) = &mut self.network {
            network.count_overflows(&mut self.members.totals);
        }
        self.members.settle(&mut *self.ports.borrow_mut());
        self.trees.show_counters(&self.members.totals);
    }

    /// Lets programs see what has changed: first the ports, then the events that may tell of it.
    pub(crate) fn publish(&mut self) {
        let changes = self.ports.borrow_mut().take_changes();
        if let Some(events) = changes {
            self.trees.show_ports(&*self.ports.borrow());
            self.members.announce(&events);
            let cx = &mut Context { now: Instant::now(), files: &mut self.files };
            self.drivers.all().for_each(|driver| driver.follow_ports(cx));
        }
        self.files.flush(&self.poller);
        while let Some((node, counter)) = self.drivers.all().find_map(|driver| driver.next_count())
        {
            self.members.totals.add_count(node, counter, 1);
        }
        if let (Some(network), Some(driver)) = (&mut self.network, &mut self.drivers.rdma_cm) {
            while let Some(datagram) = driver.next_outbound() {
                network.send(&datagram, &mut self.members.totals);
            }
        }
    }

    fn next_serial(&mut self) -> Serial {
        self.last_serial = self.last_serial.wrapping_add(1);
        self.last_serial
    }
}
