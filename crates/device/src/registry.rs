//! Which objects exist, and which depend on which. Only control verbs look here.

use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::require;
use crate::shards::Home;
use crate::summary::Published;
use arrayvec::ArrayVec;
use protocol::xrc::DomainId;
use protocol::{Lane, QpBlock};
use rustix::io::Errno;
use slab::Slab;
use std::collections::BTreeMap;
use std::sync::Arc;
use transport::{Cq, Pd, QpConfig, Receives, Srq, Xrcd, limits};
use wire::{Gid, Qpn};

/// How many objects of each kind depend on one.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Users {
    pub qps: u32,
    pub srqs: u32,
    pub keys: u32,
    pub address_handles: u32,
}

impl Users {
    /// Refuses to let `object` go while it has users.
    pub fn check_none(&self, object: &str) -> Result {
        let kinds = [
            (self.qps, "QP"),
            (self.srqs, "SRQ"),
            (self.keys, "memory region or window"),
            (self.address_handles, "address handle"),
        ];
        let users: Vec<String> = kinds
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, kind)| format!("{count} × {kind}"))
            .collect();
        require!(users.is_empty(), BUSY, "the {object} is still in use by {}", users.join(", "));
        Ok(())
    }
}

/// An object that belongs in one shard with all its users.
#[derive(Debug, Default)]
pub struct Tied {
    pub users: Users,
    pub home: Arc<Home>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    Cq(Cq),
    Srq(Srq),
    Xrcd(Xrcd),
}

impl Tie {
    /// The objects that a queue pair ties together.
    pub fn of_qp(config: &QpConfig) -> ArrayVec<Self, 3> {
        let QpConfig { send_cq, recv_cq, receives, .. } = *config;
        let mut ties = ArrayVec::new();
        match receives {
            Receives::Domain(xrcd) => return [Self::Xrcd(xrcd)].into_iter().collect(),
            Receives::Shared(srq, _) => ties.push(Self::Srq(srq)),
            Receives::Own | Receives::None => {}
        }
        ties.push(Self::Cq(send_cq));
        ties.extend((recv_cq != send_cq).then_some(Self::Cq(recv_cq)));
        ties
    }
}

pub struct SrqEntry {
    pub tied: Tied,
    pub pd: Pd,
    /// An XRC queue's number is drawn from the QP numbers, so that no other process has it.
    pub xrc: Option<(Qpn, Xrcd, Cq)>,
    /// In a domain that spans processes, senders look that number up.
    pub published: Option<Published>,
}

pub struct XrcDomain {
    pub tied: Tied,
    /// What the fabric calls it, if a file names it.
    pub shared: Option<DomainId>,
    pub handles: u32,
}

#[derive(Default)]
pub struct Registry {
    pub pds: Slab<Users>,
    pub cqs: Slab<Tied>,
    pub srqs: Slab<SrqEntry>,
    pub xrcds: Slab<XrcDomain>,
    pub numbers: QpNumbers,
    /// The queue pairs that are attached to each multicast group, by port.
    pub groups: BTreeMap<(u8, Gid), Vec<(Qpn, Lane)>>,
    /// For each open lane, how many objects have their home there.
    pub loads: Vec<u32>,
}

impl Registry {
    pub fn pd(&mut self, pd: Pd) -> Result<&mut Users> {
        self.pds.get_mut(pd.0 as usize).ok_or_else(Error::no_such("protection domain"))
    }

    pub fn srq(&mut self, srq: Srq) -> Result<&mut SrqEntry> {
        self.srqs.get_mut(srq.0 as usize).ok_or_else(Error::no_such("shared receive queue"))
    }

    pub fn xrcd(&mut self, xrcd: Xrcd) -> Result<&mut XrcDomain> {
        self.xrcds.get_mut(xrcd.0 as usize).ok_or_else(Error::no_such("XRC domain"))
    }

    pub fn tied(&mut self, tie: Tie) -> Result<&mut Tied> {
        match tie {
            Tie::Cq(cq) => {
                self.cqs.get_mut(cq.0 as usize).ok_or_else(Error::no_such("completion queue"))
            }
            Tie::Srq(srq) => Ok(&mut self.srq(srq)?.tied),
            Tie::Xrcd(xrcd) => Ok(&mut self.xrcd(xrcd)?.tied),
        }
    }

    /// Visits the user counts of all that a queue pair depends on.
    pub fn for_each_use(&mut self, config: &QpConfig, visit: impl Fn(&mut Users)) -> Result {
        if !matches!(config.receives, Receives::Domain(_)) {
            visit(self.pd(config.pd)?);
        }
        Tie::of_qp(config)
            .into_iter()
            .try_for_each(|tie| self.tied(tie).map(|tied| visit(&mut tied.users)))
    }

    /// Forgets an object that has no users.
    pub fn remove(&mut self, tie: Tie) {
        let tied = match tie {
            Tie::Cq(cq) => self.cqs.remove(cq.0 as usize),
            Tie::Srq(srq) => self.srqs.remove(srq.0 as usize).tied,
            Tie::Xrcd(xrcd) => self.xrcds.remove(xrcd.0 as usize).tied,
        };
        if let Some(load) = self.loads.get_mut(tied.home.get().index()) {
            *load -= 1;
        }
    }

    /// The multicast groups that a queue pair is attached to, with their ports.
    pub fn groups_of(&self, qpn: Qpn) -> impl Iterator<Item = (u8, Gid)> {
        let holds = move |qps: &[(Qpn, Lane)]| qps.iter().any(|&(attached, _)| attached == qpn);
        self.groups.iter().filter(move |(_, qps)| holds(qps)).map(|(group, _)| *group)
    }
}

/// The device's QP numbers, and the lane of each that is in use.
pub struct QpNumbers {
    lanes: Pool<Lane>,
    blocks: Vec<QpBlock>,
}

impl Default for QpNumbers {
    fn default() -> Self {
        Self { lanes: Pool::new(limits::QPS), blocks: Vec::new() }
    }
}

impl QpNumbers {
    /// The next free number and its index. It stays free until [`take`](Self::take).
    pub fn vacancy(&mut self, take_block: impl FnOnce() -> Result<QpBlock>) -> Result<(Qpn, u32)> {
        let full =
            || Error::new(Errno::NOMEM, format!("a process can have at most {} QPs", limits::QPS));
        let index = self.lanes.vacancy().ok_or_else(full)?;
        let ordinal = (index / QpBlock::SIZE) as usize;
        if ordinal == self.blocks.len() {
            self.blocks.push(take_block()?);
        }
        Ok((self.blocks[ordinal].qpn(index % QpBlock::SIZE), index))
    }

    pub fn take(&mut self, index: u32, lane: Lane) {
        self.lanes.insert(index, lane);
    }

    pub fn give_back(&mut self, qpn: Qpn) {
        if let Some(index) = self.index(qpn) {
            self.lanes.remove(index);
        }
    }

    pub fn lane(&self, qpn: Qpn) -> Option<Lane> {
        self.lanes.get(self.index(qpn)?).copied()
    }

    fn index(&self, qpn: Qpn) -> Option<u32> {
        let ordinal = self.blocks.iter().position(|&block| block == QpBlock::of(qpn))?;
        Some(QpBlock::index(qpn, ordinal as u32))
    }
}
