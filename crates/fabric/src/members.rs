//! The processes that have opened the device: their QP numbers, notices and multicast groups.
//!
//! The daemon keeps nothing for a pair of members. They find each other in the arena.

use crate::ports::{PortEvent, Ports};
use crate::refusal::Refusal;
use crate::traffic::{Account, PortTraffic, Totals};
use os::control::Connection;
use protocol::faults::Orders;
use protocol::{Lane, MemberId, NodeId, Notice, QpBlock, Reach, Route, Station, Subscription};
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use shm::{Arena, BlockOwner, Board, ChannelId, FabricPage, Segment};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{Release, SeqCst};
use wire::{Address, Gid};

/// The first QP number is 0x4000.
const FIRST_BLOCK: u16 = 4;
const BLOCKS: u16 = QpBlock::SHARED.start - FIRST_BLOCK;

struct Member {
    node: NodeId,
    board: Segment<Board>,
    notices: VecDeque<Notice>,
    /// The departure that its latest notice told of.
    parting_with: Option<MemberId>,
    account: Account,
    blocks: Vec<QpBlock>,
    groups: Vec<Subscription>,
}

impl Member {
    fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
        self.summon();
    }

    fn summon(&self) {
        if self.board.has_notices.swap(1, Release) == 0 {
            self.board.doorbell.ring();
        }
    }

    fn lanes(&self) -> impl Iterator<Item = Lane> + Clone + use<> {
        (0..self.board.lanes.load(SeqCst).min(Lane::COUNT as u32) as u8).map(Lane)
    }
}

pub struct Members {
    arena: Arena,
    page: Segment<FabricPage>,
    members: BTreeMap<MemberId, Member>,
    /// Those that have gone, each with how many others may still read its last frames.
    departed: BTreeMap<MemberId, usize>,
    /// The sockets on which members are yet to describe their objects.
    inspections: Vec<(MemberId, Connection)>,
    last_id: MemberId,
    /// Blocks go round, so that a dead member's QP numbers stay unused for as long as possible.
    next_block: u16,
    pub totals: Totals,
}

impl Members {
    pub fn new(arena: Arena, totals: Totals) -> rustix::io::Result<Self> {
        Ok(Self {
            page: arena.fabric_page()?,
            arena,
            members: BTreeMap::new(),
            departed: BTreeMap::new(),
            inspections: Vec::new(),
            last_id: MemberId(0),
            next_block: 0,
            totals,
        })
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    pub fn page(&self) -> &FabricPage {
        &self.page
    }

    /// Has these members follow the fabric now, and not only before their next work.
    pub fn stir(&self, members: &[MemberId]) {
        self.page.advance_epoch();
        members.iter().filter_map(|id| self.members.get(id)).for_each(Member::summon);
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn join(&mut self, node: NodeId) -> Result<MemberId, Refusal> {
        if self.last_id == Arena::LAST_MEMBER {
            let cause =
                format!("the fabric has had {} processes, which is the limit", self.last_id.0);
            return Err(Refusal::new(Errno::NOSPC, cause));
        }
        let id = MemberId(self.last_id.0 + 1);
        let member = Member {
            node,
            board: self.arena.board(id)?,
            notices: VecDeque::new(),
            parting_with: None,
            account: Account::new(&self.arena, id)?,
            blocks: Vec::new(),
            groups: Vec::new(),
        };
        self.last_id = id;
        self.members.insert(id, member);
        Ok(id)
    }

    pub fn depart(&mut self, id: MemberId, ports: &mut dyn Ports) {
        let Some(mut member) = self.members.remove(&id) else { return };
        // Whoever links to it from now on sees that it has gone.
        member.board.identity.end();
        member.account.settle(member.node, member.lanes(), &mut self.totals, ports);
        for &block in &member.blocks {
            self.page.set_owner(block, None);
        }
        if !member.groups.is_empty() {
            self.page.advance_epoch();
        }
        self.inspections.retain(|(inspected, _)| *inspected != id);

        let peers =
            self.peers_of(id, &member).unwrap_or_else(|_| self.members.keys().copied().collect());
        let told = peers.iter().filter_map(|peer| {
            self.members.get_mut(peer).map(|peer| peer.notify(Notice::Departed(id)))
        });
        self.departed.insert(id, told.count() + 1);
        let unheard = member.notices.iter().filter_map(|notice| match notice {
            Notice::Departed(peer) => Some(*peer),
            _ => None,
        });
        unheard.chain(member.parting_with).chain([id]).for_each(|gone| self.let_go_of(gone));
    }

    /// Those that a member has a channel to or from.
    fn peers_of(&self, id: MemberId, member: &Member) -> rustix::io::Result<BTreeSet<MemberId>> {
        let mut peers: BTreeSet<_> = member.account.receivers().collect();
        for lane in member.lanes() {
            let mailbox = self.arena.mailbox(Station { member: id, lane })?;
            peers.extend(
                mailbox.senders.iter().map(|(_, word)| ChannelId::from_word(word).sender.member),
            );
        }
        Ok(peers)
    }

    /// One reader fewer needs a departed member's memory.
    fn let_go_of(&mut self, id: MemberId) {
        let Some(readers) = self.departed.get_mut(&id) else { return };
        *readers -= 1;
        if *readers > 0 {
            return;
        }
        self.departed.remove(&id);
        // Clearing as far as its neighbours also takes the pages that late peers have touched.
        let below = [
            self.members.range(..id).next_back().map(|(id, _)| id.0),
            self.departed.range(..id).next_back().map(|(id, _)| id.0),
        ];
        let above = [
            self.members.range(id..).next().map(|(id, _)| id.0),
            self.departed.range(id..).next().map(|(id, _)| id.0),
        ];
        let start = below.into_iter().flatten().max().unwrap_or(0) + 1;
        let end = above.into_iter().flatten().min().unwrap_or(self.last_id.0 + 1);
        // At worst the memory stays until the fabric ends.
        let _ = self.arena.clear_places(MemberId(start)..MemberId(end));
    }

    /// The member has dealt with its last notice. Returns the next, with its socket if it has one.
    pub fn take_notice(
        &mut self,
        id: MemberId,
    ) -> Result<Option<(Notice, Option<OwnedFd>)>, Refusal> {
        if let Some(gone) = self.member(id)?.parting_with.take() {
            self.let_go_of(gone);
        }
        let member = self.member(id)?;
        let Some(notice) = member.notices.pop_front() else {
            let inspection =
                self.inspections.extract_if(.., |(inspected, _)| *inspected == id).next();
            return Ok(inspection.map(|(_, socket)| (Notice::Inspect, Some(socket.into()))));
        };
        if let Notice::Departed(gone) = notice {
            member.parting_with = Some(gone);
        }
        Ok(Some((notice, None)))
    }

    pub fn take_block(&mut self, id: MemberId) -> Result<QpBlock, Refusal> {
        let block = (0..BLOCKS)
            .map(|step| QpBlock(FIRST_BLOCK + (self.next_block + step) % BLOCKS))
            .find(|&block| self.page.owner(block).is_none())
            .ok_or_else(|| Refusal::new(Errno::NOMEM, format!("the fabric is out of QP numbers: its processes have all {BLOCKS} blocks of them")))?;
        self.next_block = block.0 - FIRST_BLOCK + 1;
        let Member { node, blocks, .. } = self.member(id)?;
        let owner = BlockOwner { member: id, node: *node, ordinal: blocks.len() as u8 };
        blocks.push(block);
        self.page.set_owner(block, Some(owner));
        Ok(block)
    }

    /// Undoes the latest [`take_block`](Self::take_block).
    pub fn give_back_block(&mut self, id: MemberId) {
        if let Some(block) = self.members.get_mut(&id).and_then(|member| member.blocks.pop()) {
            self.page.set_owner(block, None);
        }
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
            for (&id, member) in &self.members {
                let hears = |&&Subscription { port, group, .. }: &&Subscription| {
                    group == global.dgid && ports.floods(node, address, (member.node, port))
                };
                let lanes: BTreeSet<_> = member
                    .groups
                    .iter()
                    .filter(hears)
                    .map(|subscription| subscription.lane)
                    .collect();
                members.extend(lanes.into_iter().map(|lane| Station { member: id, lane }));
            }
        }
        route.meter = self.member(id)?.account.meter(address, &route.reach);
        Ok(route)
    }

    pub fn set_subscribed(&mut self, id: MemberId, subscription: Subscription, subscribed: bool) {
        if let Some(Member { groups, .. }) = self.members.get_mut(&id) {
            groups.retain(|&other| other != subscription);
            groups.extend(subscribed.then_some(subscription));
            self.page.advance_epoch();
        }
    }

    /// Who has each block of QP numbers.
    pub fn owners(&self) -> impl Iterator<Item = (QpBlock, MemberId)> {
        self.members
            .iter()
            .flat_map(|(&id, member)| member.blocks.iter().map(move |&block| (block, id)))
    }

    /// The multicast groups that have a subscriber.
    pub fn groups(&self) -> Vec<Gid> {
        self.members
            .values()
            .flat_map(|member| &member.groups)
            .map(|subscription| subscription.group)
            .collect()
    }

    /// Tells members that descriptions and routes may have changed.
    pub fn announce(&mut self, events: &[PortEvent]) {
        self.page.advance_epoch();
        for member in self.members.values_mut() {
            let node = member.node;
            for &PortEvent { port, change, .. } in events.iter().filter(|event| event.node == node)
            {
                member.notify(Notice::Port { port, change });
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
            member.notify(Notice::Orders(orders_for(id)));
        }
    }

    /// Asks a member to describe its objects on `sockets`.
    pub fn inspect(&mut self, id: MemberId, sockets: Vec<OwnedFd>) -> Result<(), Refusal> {
        self.forget_abandoned_inspections();
        self.member(id)?.summon();
        self.inspections.extend(sockets.into_iter().map(|socket| (id, socket.into())));
        Ok(())
    }

    /// A member that is stopped must not keep the daemon's descriptors in use.
    pub fn forget_abandoned_inspections(&mut self) {
        self.inspections.retain(|(_, socket)| !socket.is_readable());
    }

    /// A member's node, and its traffic up to the last settlement.
    pub fn traffic(&self, id: MemberId) -> Option<(NodeId, PortTraffic)> {
        self.members.get(&id).map(|member| (member.node, member.account.traffic()))
    }

    /// Brings the totals up to date.
    pub fn settle(&mut self, ports: &mut dyn Ports) {
        for member in self.members.values_mut() {
            member.account.settle(member.node, member.lanes(), &mut self.totals, ports);
        }
    }

    fn member(&mut self, id: MemberId) -> Result<&mut Member, Refusal> {
        let gone = || Refusal::new(Errno::SRCH, "the process has left the fabric");
        self.members.get_mut(&id).ok_or_else(gone)
    }
}
