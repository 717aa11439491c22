//! The XRC domains that files name, and their receivers. `protocol::xrc` has the plan.

use crate::members::Members;
use crate::refusal::Refusal;
use protocol::xrc::{Change, DomainId, FileIdentity, News, Opening, Reply, Request};
use protocol::{MemberId, NodeId, QpBlock};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use shm::SharedReceiver;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Release};
use transport::{Attributes, QpEvent, QpState};
use wire::Qpn;

struct Domain {
    node: NodeId,
    file: FileIdentity,
    members: Vec<MemberId>,
}

struct Receiver {
    domain: DomainId,
    attributes: Attributes,
    /// The member that has each handle.
    handles: Vec<MemberId>,
    is_established: bool,
}

#[derive(Default)]
pub struct XrcDomains {
    domains: FxHashMap<DomainId, Domain>,
    receivers: BTreeMap<Qpn, Receiver>,
    unread: FxHashMap<MemberId, Vec<News>>,
    last_id: u64,
    /// Numbers go round, so that one stays unused for as long as possible.
    next_place: u32,
}

impl XrcDomains {
    pub fn answer(
        &mut self,
        member: MemberId,
        request: Request,
        members: &Members,
    ) -> Result<Reply, Refusal> {
        match request {
            Request::Join(file, opening) => {
                return self.join(member, (file, opening), members).map(Reply::Domain);
            }
            Request::Create(domain) => {
                return self.create(member, domain, members).map(Reply::Receiver);
            }
            Request::TakeNews => {
                return Ok(Reply::News(self.unread.remove(&member).unwrap_or_default()));
            }
            Request::Leave(domain) => self.leave(member, domain, members),
            Request::Open(domain, qpn) => {
                let receiver = self.receivers.get_mut(&qpn).filter(|found| found.domain == domain);
                receiver.ok_or_else(|| no_such_receiver(qpn))?.handles.push(member);
            }
            Request::Close(qpn) => {
                let handles = &mut self.receiver(qpn)?.handles;
                handles.iter().position(|&holder| holder == member).map(|at| handles.remove(at));
                self.review(qpn, members);
            }
            Request::Change(qpn, change) => self.change(qpn, change, members)?,
            Request::Fail(qpn) => self.fail(qpn, members)?,
        }
        Ok(Reply::Done)
    }

    pub fn forget(&mut self, member: MemberId, members: &Members) {
        let joined = self.domains.iter().filter(|(_, domain)| domain.members.contains(&member));
        for domain in Vec::from_iter(joined.map(|(&id, _)| id)) {
            self.leave(member, domain, members);
        }
        self.unread.remove(&member);
    }

    /// The errors are those of `ib_uverbs_open_xrcd`.
    fn join(
        &mut self,
        member: MemberId,
        (file, opening): (FileIdentity, Opening),
        members: &Members,
    ) -> Result<DomainId, Refusal> {
        let node = members.node_of(member).unwrap_or_default();
        let found =
            self.domains.iter().find(|(_, domain)| (domain.node, domain.file) == (node, file));
        let id = match (found.map(|(&id, _)| id), opening) {
            (Some(_), Opening::New) => {
                let cause = "the file names an XRC domain already, and O_EXCL is set";
                return Err(Refusal::new(Errno::INVAL, cause));
            }
            (None, Opening::Existing) => {
                let cause = "the file names no XRC domain, and O_CREAT is not set";
                return Err(Refusal::new(Errno::AGAIN, cause));
            }
            (Some(id), _) => id,
            (None, _) => {
                self.last_id += 1;
                DomainId(self.last_id)
            }
        };
        let domain = self.domains.entry(id).or_insert(Domain { node, file, members: Vec::new() });
        if !domain.members.contains(&member) {
            domain.members.push(member);
            let own = self.receivers.iter().filter(|(_, receiver)| receiver.domain == id);
            self.unread.entry(member).or_default().extend(own.flat_map(|(&qpn, receiver)| {
                [Change::Created, Change::Modified(receiver.attributes)].map(|change| News {
                    domain: id,
                    receiver: qpn,
                    change,
                })
            }));
            members.stir(&[member]);
        }
        Ok(id)
    }

    fn leave(&mut self, member: MemberId, id: DomainId, members: &Members) {
        let Some(domain) = self.domains.get_mut(&id) else { return };
        domain.members.retain(|&other| other != member);
        let is_deserted = domain.members.is_empty();
        self.unread.entry(member).or_default().retain(|news| news.domain != id);
        let mut held = Vec::new();
        for (&qpn, receiver) in self.receivers.iter_mut().filter(|(_, found)| found.domain == id) {
            let handles = receiver.handles.extract_if(.., |holder| *holder == member).count();
            held.extend((handles > 0).then_some(qpn));
        }
        held.into_iter().for_each(|qpn| self.review(qpn, members));
        if is_deserted {
            self.domains.remove(&id);
        }
    }

    fn create(
        &mut self,
        member: MemberId,
        domain: DomainId,
        members: &Members,
    ) -> Result<Qpn, Refusal> {
        let (first, count) = (QpBlock(QpBlock::SHARED.start), QpBlock::SHARED_NUMBERS);
        let full = || {
            let cause =
                format!("a fabric can have at most {count} receivers in XRC domains with files");
            Refusal::new(Errno::NOMEM, cause)
        };
        let place = (0..count)
            .map(|step| (self.next_place + step) % count)
            .find(|&place| !self.receivers.contains_key(&first.qpn(place)))
            .ok_or_else(full)?;
        self.next_place = place + 1;
        let (qpn, attributes, handles) = (first.qpn(place), Attributes::default(), vec![member]);
        self.receivers.insert(qpn, Receiver { domain, attributes, handles, is_established: false });
        self.change(qpn, Change::Created, members)?;
        self.review(qpn, members);
        Ok(qpn)
    }

    /// Shows senders who has a handle for a receiver, or destroys it if nobody has.
    fn review(&mut self, qpn: Qpn, members: &Members) {
        let Receiver { domain, ref handles, .. } = self.receivers[&qpn];
        let holder = handles.first().and_then(|&member| Some((member, members.node_of(member)?)));
        members.page().show_receiver(qpn, domain, holder);
        if handles.is_empty() {
            self.receivers.remove(&qpn);
            self.spread(News { domain, receiver: qpn, change: Change::Destroyed }, members);
        }
    }

    fn change(&mut self, qpn: Qpn, change: Change, members: &Members) -> Result<(), Refusal> {
        let receiver = self.receiver(qpn)?;
        let is_established = &mut receiver.is_established;
        match change {
            // Each copy has a first packet.
            Change::Event(QpEvent::Established) if std::mem::replace(is_established, true) => {
                return Ok(());
            }
            Change::Modified(attributes) => receiver.attributes = attributes,
            _ => {}
        }
        let Attributes { state, rq_psn, .. } = receiver.attributes;
        if let (Change::Created | Change::Modified(_), QpState::Reset | QpState::Rtr, Some(shown)) =
            (change, state, members.page().receiver(qpn))
        {
            receiver.is_established = false;
            shown.cursor.store(rq_psn.get().into(), Release);
        }
        let domain = receiver.domain;
        self.spread(News { domain, receiver: qpn, change }, members);
        Ok(())
    }

    fn fail(&mut self, qpn: Qpn, members: &Members) -> Result<(), Refusal> {
        let attributes = self.receiver(qpn)?.attributes;
        let cursor = members.page().receiver(qpn).map_or(0, |shown| shown.cursor.load(Acquire));
        if !attributes.state.receives() || cursor & SharedReceiver::FAILED == 0 {
            return Ok(());
        }
        self.change(
            qpn,
            Change::Modified(Attributes { state: QpState::Error, ..attributes }),
            members,
        )
    }

    fn spread(&mut self, news: News, members: &Members) {
        let Some(domain) = self.domains.get(&news.domain) else { return };
        for &member in &domain.members {
            self.unread.entry(member).or_default().push(news);
        }
        members.stir(&domain.members);
    }

    fn receiver(&mut self, qpn: Qpn) -> Result<&mut Receiver, Refusal> {
        self.receivers.get_mut(&qpn).ok_or_else(|| no_such_receiver(qpn))
    }

    /// Any member that has a handle for a receiver.
    pub fn any_holder(&self) -> Option<MemberId> {
        self.receivers.values().find_map(|receiver| receiver.handles.first().copied())
    }
}

fn no_such_receiver(qpn: Qpn) -> Refusal {
    Refusal::new(Errno::INVAL, format!("QP {qpn} is not a receiver in this XRC domain"))
}
