//! A lane's links: finding, making and dropping them, and which of them are worth a look.
//!
//! A poll looks at the *active* links, which have been used within the last few ticks, and at one
//! word of the mailbox for all the rest. So its cost follows the traffic, not the number of peers.

use super::link::Link;
use super::peer::Peer;
use crate::home::Home;
use device::{Error, Notes, Result, domain_of_queue};
use pinning::ProgramMemory;
use protocol::{Lane, MemberId, NodeId, QpBlock, Station};
use rustc_hash::FxHashMap;
use shm::{ChannelId, Inbox, Mailbox, Segment, SharedPool};
use slab::Slab;
use smallvec::SmallVec;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;
use wire::Qpn;

/// Holds until its peer departs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(usize);

/// A queue pair of some member of the fabric.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub link: LinkId,
    pub station: Station,
    /// Its place in its owner's table, which the link has mapped.
    pub index: u32,
}

pub struct Links {
    pub home: &'static Home,
    pub memory: ProgramMemory,
    own: Station,
    pub mailbox: Segment<Mailbox>,
    pool: Arc<SharedPool>,
    links: Slab<Link>,
    by_member: FxHashMap<MemberId, SmallVec<[LinkId; 1]>>,
    /// The link of each sender in the mailbox.
    by_place: Vec<Option<LinkId>>,
    /// The senders whose channels could not be mapped. Each tick tries again.
    unmapped: Vec<usize>,
    pub active: Vec<LinkId>,
    /// The links that have a line.
    crowded: Vec<LinkId>,
    /// Queue pairs that are to leave a line without waiting for room.
    dismissed: Vec<Qpn>,
}

impl Links {
    pub fn new(home: &'static Home, lane: Lane) -> Result<Self> {
        let (own, failed) =
            (Station { member: home.member, lane }, Error::from_system("map its queues"));
        Ok(Self {
            home,
            memory: home.memory.another(),
            own,
            mailbox: home.arena.mailbox(own).map_err(&failed)?,
            pool: SharedPool::new(home.arena.chunks(own).map_err(&failed)?),
            links: Slab::new(),
            by_member: FxHashMap::default(),
            by_place: Vec::new(),
            unmapped: Vec::new(),
            active: Vec::new(),
            crowded: Vec::new(),
            dismissed: Vec::new(),
        })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().map(|(_, link)| link)
    }

    #[inline(always)]
    pub fn for_each_active(&mut self, mut visit: impl FnMut(&mut Link)) {
        for id in &self.active {
            visit(&mut self.links[id.0]);
        }
    }

    /// A target's link, unless its member has departed.
    #[inline(always)]
    pub fn to(&mut self, target: &Target) -> Option<&mut Link> {
        self.links.get_mut(target.link.0).filter(|link| link.station == target.station)
    }

    /// The same, for sending on.
    #[inline(always)]
    pub fn use_link(&mut self, target: &Target) -> Option<&mut Link> {
        let link =
            self.links.get_mut(target.link.0).filter(|link| link.station == target.station)?;
        if link.note_use() {
            self.active.push(target.link);
        }
        Some(link)
    }

    /// The member on `node` that owns `qpn`, and the QP's place in that member's table.
    #[inline(always)]
    pub fn owner_of(&self, qpn: Qpn, node: NodeId) -> Option<(MemberId, u32)> {
        let owner = self.home.tables.fabric.owner_of(qpn).filter(|owner| owner.node == node)?;
        Some((owner.member, QpBlock::index(qpn, owner.ordinal.into())))
    }

    /// The way to a queue pair on `node`, if there is such a one.
    #[inline]
    pub fn find(&mut self, qpn: Qpn, node: NodeId) -> Result<Option<Target>> {
        let Some((member, index)) = self.owner_of(qpn, node) else { return Ok(None) };
        let failed = Error::from_system("map a peer's table of QPs");
        let known = self.by_member.get(&member).and_then(|links| links.first()).copied();
        let notes = match known {
            Some(link) => self[link].peer.map_qp(index).map(Notes::in_record),
            None => Peer::map(&self.home.arena, member)
                .and_then(|mut peer| peer.map_qp(index).map(Notes::in_record)),
        };
        let Some(Notes { lane, .. }) = notes.map_err(&failed)? else { return Ok(None) };
        let station = Station { member, lane };
        if let Some(link) = known.filter(|&link| self[link].station == station) {
            return Ok(Some(Target { link, station, index }));
        }
        let Some(link) = self.reach(station)? else { return Ok(None) };
        self[link].peer.map_qp(index).map_err(failed)?;
        Ok(Some(Target { link, station, index }))
    }

    /// The same for a connection's packets. Of a shared XRC receiver's copies, they go to the one
    /// beside their SRQ, or else to one that will refuse them.
    pub fn find_for(
        &mut self,
        qpn: Qpn,
        queue: Option<Qpn>,
        node: NodeId,
    ) -> Result<Option<Target>> {
        if let Some((receiver, queue)) = self.home.tables.fabric.receiver(qpn).zip(queue)
            && let Some((target, index)) = self.find(queue, node)?.zip(QpBlock::shared_index(qpn))
            && self[target.link].peer.qp(target.index).and_then(domain_of_queue)
                == Some(receiver.domain())
        {
            let failed = Error::from_system("map a peer's table of QPs");
            self[target.link].peer.map_qp(index).map_err(failed)?;
            return Ok(Some(Target { index, ..target }));
        }
        self.find(qpn, node)
    }

    /// The link to a station, unless its member has gone.
    pub fn reach(&mut self, station: Station) -> Result<Option<LinkId>> {
        if let Some(link) = self.existing(station) {
            return Ok(Some(link));
        }
        // The daemon tells of a departure only those whose channels it finds then.
        let link = Link::open((self.home, self.memory), self.own, station, self.pool.clone())?;
        if link.is_alive() {
            return Ok(Some(self.insert(link)));
        }
        link.close();
        Ok(None)
    }

    fn existing(&self, station: Station) -> Option<LinkId> {
        self.by_member
            .get(&station.member)?
            .iter()
            .copied()
            .find(|&link| self[link].station == station)
    }

    fn insert(&mut self, link: Link) -> LinkId {
        let (links, id) = (
            self.by_member.entry(link.station.member).or_default(),
            LinkId(self.links.insert(link)),
        );
        links.push(id);
        id
    }

    /// Makes active the links whose senders have posted news.
    #[inline(always)]
    pub fn take_news(&mut self) {
        if self.mailbox.has_news() {
            self.read_news();
        }
    }

    #[inline(never)]
    fn read_news(&mut self) {
        let mut places = SmallVec::<[usize; 16]>::new();
        self.mailbox.take_news(|place| places.push(place));
        places.into_iter().for_each(|place| self.hear(place));
    }

    fn hear(&mut self, place: usize) {
        let known = self.by_place.get(place).copied().flatten();
        match known.map_or_else(|| self.accept(place), |link| Ok(Some(link))) {
            Ok(Some(link)) => {
                self.unmapped.retain(|&other| other != place);
                if self[link].watch() {
                    self.active.push(link);
                }
            }
            Ok(None) => self.unmapped.retain(|&other| other != place),
            Err(error) => self.put_off(place, &error),
        }
    }

    /// Maps a new sender's channel, and makes the one back.
    #[cold]
    fn accept(&mut self, place: usize) -> Result<Option<LinkId>> {
        let Some(id) = self.mailbox.senders.get(place).map(ChannelId::from_word) else {
            return Ok(None);
        };
        let channel = self.home.arena.channel(id).map_err(Error::from_system("map its channel"))?;
        let link = match self.existing(id.sender) {
            Some(link) => link,
            None => self.insert(Link::open(
                (self.home, self.memory),
                self.own,
                id.sender,
                self.pool.clone(),
            )?),
        };
        self[link].inbox = Some(Inbox::new(channel));
        self.by_place.resize(self.by_place.len().max(place + 1), None);
        self.by_place[place] = Some(link);
        Ok(Some(link))
    }

    fn put_off(&mut self, place: usize, error: &Error) {
        if !self.unmapped.contains(&place) {
            (self.home.report)(&format!("a peer has to wait: {error}"));
            self.unmapped.push(place);
        }
    }

    /// Whether a peer's frames may lie in a channel that has not been mapped.
    pub fn has_unmapped(&self) -> bool {
        !self.unmapped.is_empty()
    }

    /// A link is in use.
    #[inline(always)]
    pub fn activate(&mut self, id: LinkId) {
        if self[id].note_use() {
            self.active.push(id);
        }
    }

    /// Puts a queue pair at the end of a link's line.
    pub fn join_line(&mut self, id: LinkId, qpn: Qpn) {
        if !self.crowded.contains(&id) {
            self.crowded.push(id);
            self.pool.pool.set_rivals(self.crowded.len());
        }
        self[id].line.push_back(qpn);
    }

    #[inline(always)]
    pub fn has_lines(&self) -> bool {
        !self.crowded.is_empty() || !self.dismissed.is_empty()
    }

    /// The first of a line that there is room for. The links take turns.
    #[inline(never)]
    pub fn next_in_line(&mut self) -> Option<Qpn> {
        if let Some(qpn) = self.dismissed.pop() {
            return Some(qpn);
        }
        self.crowded.retain(|id| !self.links[id.0].line.is_empty());
        self.pool.pool.set_rivals(self.crowded.len());
        let position = self.crowded.iter().position(|id| self.links[id.0].outbox.has_room())?;
        let link = self.crowded[position];
        self.crowded.rotate_left(position + 1);
        self[link].line.pop_front()
    }

    pub fn tick(&mut self, now: Duration) {
        self.unmapped.clone().into_iter().for_each(|place| self.hear(place));
        self.active.retain(|id| {
            let link = &mut self.links[id.0];
            link.nudge(now);
            if link.check_on_peer(now) {
                self.dismissed.extend(link.line.drain(..));
            }
            link.note_tick()
        });
    }

    /// Drops the links to a member that has gone. What it sent before still counts, so this returns
    /// false while there is some to receive.
    pub fn part_with(&mut self, member: MemberId) -> bool {
        let senders = self.mailbox.senders.iter();
        let places =
            senders.filter(|&(_, word)| ChannelId::from_word(word).sender.member == member);
        let places: Vec<usize> = places.map(|(place, _)| place).collect();
        places.iter().for_each(|&place| self.hear(place));
        let ids = self.by_member.get(&member).cloned().unwrap_or_default();
        if ids.iter().any(|&id| {
            self[id].inbox.as_mut().is_some_and(|inbox| inbox.has_frames(1))
                && self[id].map_chunks()
        }) {
            return false;
        }
        for place in places {
            self.mailbox.senders.remove(place);
            self.by_place.get_mut(place).map(Option::take);
            self.unmapped.retain(|&other| other != place);
        }
        self.by_member.remove(&member);
        self.active.retain(|id| !ids.contains(id));
        self.crowded.retain(|id| !ids.contains(id));
        for id in ids {
            let mut link = self.links.remove(id.0);
            self.dismissed.extend(link.line.drain(..));
            link.close();
        }
        true
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, link: LinkId) -> &Link {
        &self.links[link.0]
    }
}

impl IndexMut<LinkId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, link: LinkId) -> &mut Link {
        &mut self.links[link.0]
    }
}
