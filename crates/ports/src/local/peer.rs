//! What another member has published, mapped as far as it is needed.

use device::{Found, KeyTable};
use protocol::MemberId;
use rustix::io::Result;
use shm::{Arena, Board, Record, Segment, Table};
use std::sync::atomic::Ordering::Acquire;
use wire::Key;

pub struct Peer {
    pub board: Segment<Board>,
    qps: Table<Record>,
    keys: Table<Record>,
}

impl Peer {
    pub fn map(arena: &Arena, member: MemberId) -> Result<Self> {
        let board = arena.board(member)?;
        Ok(Self { board, qps: arena.qp_records(member), keys: arena.key_records(member) })
    }

    #[inline(always)]
    pub fn map_qp(&mut self, index: u32) -> Result<&Record> {
        self.qps.extend_to(index as usize + 1)?;
        Ok(&self.qps[index as usize])
    }

    /// There is none until it has been mapped.
    #[inline(always)]
    pub fn qp(&self, index: u32) -> Option<&Record> {
        self.qps.get(index as usize)
    }

    /// Maps all keys that it has by now.
    #[inline(always)]
    pub fn map_keys(&mut self) -> Result<()> {
        self.keys.extend_to(self.board.keys.used.load(Acquire) as usize)
    }

    /// Those that have been mapped.
    #[inline(always)]
    pub fn keys(&self) -> KeyTable<'_> {
        KeyTable::new(&self.board.keys, &self.keys)
    }

    #[inline(always)]
    pub fn key(&self, key: Key) -> Option<Found<'_>> {
        self.keys().find(key)
    }

    /// Whether `key` still stands for the registration with this stamp, at the same address.
    pub fn has_key(&self, key: Key, stamp: u64) -> bool {
        self.key(key).is_some_and(|found| found.stamp == stamp && found.is_in_place())
    }
}
