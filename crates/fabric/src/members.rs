//! The processes that have opened the device: their QP numbers, links and multicast groups.

use crate::outbox::{Enclosures, Outbox};
use crate::poller::{Poller, Source};
use crate::ports::{PortEvent, Ports};
use crate::requests::Refusal;
use crate::traffic::{Account, PortTraffic, Totals};
use os::control::Connection;
use os::memory::empty_memfd;
use protocol::faults::Orders;
use protocol::{LinkOffer, MemberId, NodeId, Notice, QpBlock, Reach, Route};
use rustc_hash::FxHashMap;
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use shm::{BlockOwner, FabricPage, Segment};
use std::collections::BTreeMap;
use std::rc::Rc;
use wire::{Address, Gid};

const FIRST_BLOCK: u16 = 1;
const BLOCKS: u16 = QpBlock::COUNT as u16 - 2;

struct Member {
    node: NodeId,
    board: Rc<OwnedFd>,
    doorbell: Rc<OwnedFd>,
    notices: Outbox,
    account: Account,
    blocks: Vec<QpBlock>,
    /// The segment shared with each peer.
    links: FxHashMap<MemberId, Rc<OwnedFd>>,
    groups: Vec<(u8, Gid)>,
}

impl Member {
    /// What a peer needs in order to reach this member, `id`, through `segment`.
    fn offer(&self, id: MemberId, segment: &Rc<OwnedFd>) -> (LinkOffer, Enclosures) {
        let enclosures = [segment, &self.board, &self.doorbell].map(Rc::clone);
        (LinkOffer { peer: id, node: self.node }, enclosures.into())
    }
}

pub struct Members {
    page: Segment<FabricPage>,
    page_memfd: Rc<OwnedFd>,
    members: BTreeMap<MemberId, Member>,
    last_id: u32,
    /// Blocks go round, so that a dead member's QP numbers stay unused for as long as possible.
    next_block: u16,
    pub totals: Totals,
}

impl Members {
    pub fn new(totals: Totals) -> rustix::io::Result<Self> {
        let (page, memfd) = Segment::create("softhca-fabric")?;
        Ok(Self {
            page,
            page_memfd: Rc::new(memfd),
            members: BTreeMap::new(),
            last_id: 0,
            next_block: 0,
            totals,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn join(
        &mut self,
        poller: &Poller,
        node: NodeId,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(MemberId, Enclosures), Refusal> {
        let [board, ledger, doorbell] = descriptors.try_into().map_err(|_| Errno::INVAL)?;
        let id = MemberId(self.last_id.checked_add(1).ok_or(Errno::NOSPC)?);
        let (ours, theirs) = Connection::pair()?;
        poller.watch_room(&ours, Source::Notices(id))?;
        let member = Member {
            node,
            board: Rc::new(board),
            doorbell: Rc::new(doorbell),
            notices: Outbox::new(ours),
            account: Account::new(Segment::map(ledger)?),
            blocks: Vec::new(),
            links: FxHashMap::default(),
            groups: Vec::new(),
        };
        self.last_id = id.0;
        self.members.insert(id, member);
        Ok((id, vec![self.page_memfd.clone(), Rc::new(theirs.into())]))
    }

    pub fn depart(&mut self, id: MemberId, ports: &mut dyn Ports) {
        let Some(mut member) = self.members.remove(&id) else { return };
        member.account.settle(member.node, &mut self.totals, ports);
        for block in member.blocks {
            self.page.set_owner(block, None);
        }
        if !member.groups.is_empty() {
            self.page.advance_epoch();
        }
        for peer in member.links.keys() {
            if let Some(peer) = self.members.get_mut(peer) {
                peer.links.remove(&id);
                peer.notices.post(Notice::Departed(id), Vec::new());
            }
        }
    }

    pub fn take_block(&mut self, id: MemberId) -> Result<QpBlock, Refusal> {
        let block = (0..BLOCKS)
            .map(|step| QpBlock(FIRST_BLOCK + (self.next_block + step) % BLOCKS))
            .find(|&block| self.page.owner(block).is_none())
            .ok_or_else(|| Refusal::new(Errno::NOMEM, "the fabric has no QP numbers left"))?;
        self.next_block = block.0 - FIRST_BLOCK + 1;
        let blocks = &mut self.member(id)?.blocks;
        let ordinal = blocks.len() as u32;
        blocks.push(block);
        self.page.set_owner(block, Some(BlockOwner { member: id, ordinal }));
        Ok(block)
    }

    pub fn link(
        &mut self,
        id: MemberId,
        peer: MemberId,
    ) -> Result<(LinkOffer, Enclosures), Refusal> {
        let segment = match self.member(peer)?.links.get(&id) {
            Some(segment) => segment.clone(),
            None => {
                let segment = Rc::new(empty_memfd("softhca-link")?);
                let member = self.member(id)?;
                member.links.insert(peer, segment.clone());
                let (offer, enclosures) = member.offer(id, &segment);
                if peer != id {
                    let peer = self.member(peer)?;
                    peer.links.insert(id, segment.clone());
                    peer.notices.post(Notice::Link(offer), enclosures);
                }
                segment
            }
        };
        Ok(self.member(peer)?.offer(peer, &segment))
    }

    pub fn route(
        &mut self,
        id: MemberId,
        address: &Address,
        ports: &dyn Ports,
    ) -> Result<Route, Refusal> {
        let node = self.member(id)?.node;
        let mut route = ports.route(node, address);
        if let (Reach::Group { members, .. }, Some(global)) = (&mut route.reach, address.global) {
            let hears = |member: &Member| {
                member.groups.iter().any(|&(port, group)| {
                    group == global.dgid && ports.floods(node, address, (member.node, port))
                })
            };
            members
                .extend(self.members.iter().filter(|(_, member)| hears(member)).map(|(id, _)| id));
        }
        route.meter = self.member(id)?.account.meter(address, &route.reach);
        Ok(route)
    }

    pub fn set_subscribed(
        &mut self,
        id: MemberId,
        port: u8,
        group: Gid,
        subscribed: bool,
    ) -> Result<(), Refusal> {
        let groups = &mut self.member(id)?.groups;
        groups.retain(|&entry| entry != (port, group));
        groups.extend(subscribed.then_some((port, group)));
        self.page.advance_epoch();
        Ok(())
    }

    /// Who has each block of QP numbers.
    pub fn owners(&self) -> impl Iterator<Item = (QpBlock, MemberId)> {
        self.members
            .iter()
            .flat_map(|(&id, member)| member.blocks.iter().map(move |&block| (block, id)))
    }

    /// The multicast groups that have a subscriber.
    pub fn groups(&self) -> Vec<Gid> {
        self.members.values().flat_map(|member| &member.groups).map(|&(_, group)| group).collect()
    }

    /// Tells members that descriptions and routes may have changed.
    pub fn announce(&mut self, events: &[PortEvent]) {
        self.page.advance_epoch();
        for member in self.members.values_mut() {
            for &PortEvent { port, change, .. } in
                events.iter().filter(|event| event.node == member.node)
            {
                member.notices.post(Notice::Port { port, change }, Vec::new());
            }
        }
    }

    pub fn account(&self, id: MemberId) -> Option<&Account> {
        self.members.get(&id).map(|member| &member.account)
    }

    pub fn node_of(&self, id: MemberId) -> Option<NodeId> {
        self.members.get(&id).map(|member| member.node)
    }

    pub fn give_orders(&mut self, orders_for: impl Fn(MemberId) -> Orders) {
        for (&id, member) in &mut self.members {
            member.notices.post(Notice::Orders(orders_for(id)), Vec::new());
        }
    }

    pub fn flush_notices(&mut self, id: MemberId) {
        if let Some(member) = self.members.get_mut(&id) {
            member.notices.flush();
        }
    }

    /// Asks a member to describe its objects on `sockets`.
    pub fn inspect(&mut self, id: MemberId, sockets: Vec<OwnedFd>) -> Result<(), Refusal> {
        self.member(id)?.notices.post(Notice::Inspect, sockets.into_iter().map(Rc::new).collect());
        Ok(())
    }

    /// A member's node, and its traffic up to the last settlement.
    pub fn traffic(&self, id: MemberId) -> Option<(NodeId, PortTraffic)> {
        self.members.get(&id).map(|member| (member.node, member.account.traffic()))
    }

    /// Brings the totals up to date.
    pub fn settle(&mut self, ports: &mut dyn Ports) {
        for member in self.members.values_mut() {
            member.account.settle(member.node, &mut self.totals, ports);
        }
    }

    fn member(&mut self, id: MemberId) -> Result<&mut Member, Refusal> {
        let gone = || Refusal::new(Errno::SRCH, "the process has left the fabric");
        self.members.get_mut(&id).ok_or_else(gone)
    }
}
