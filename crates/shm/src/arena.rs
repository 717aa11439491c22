//! The one file that holds all of a fabric's shared memory.
//!
//! It is sparse, and what lies where follows from a member's id. So a member reaches any peer with
//! no descriptor for it and no word to the daemon. Ids are never reused, so a late write by a slow
//! peer harms nobody.
#![allow(unsafe_code)]

use crate::board::Board;
use crate::channel::{Channel, ChannelId};
use crate::fabric_page::FabricPage;
use crate::ledger::{Ledger, Meter};
use crate::mailbox::Mailbox;
use crate::record::Record;
use crate::ring::Chunks;
use crate::segment::{Segment, Shareable, Table};
use protocol::{Lane, MemberId, QpBlock, Station};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{FallocateFlags, fallocate, ftruncate};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};
use std::ops::Range;
use std::sync::Arc;

// SAFETY: these hold only atomic integers, and cells of plain numbers.
unsafe impl Shareable for FabricPage {}
// SAFETY: as above.
unsafe impl Shareable for Board {}
// SAFETY: as above.
unsafe impl Shareable for Ledger {}
// SAFETY: as above.
unsafe impl Shareable for Meter {}
// SAFETY: as above.
unsafe impl Shareable for Record {}
// SAFETY: as above.
unsafe impl Shareable for Mailbox {}
// SAFETY: as above.
unsafe impl Shareable for Chunks {}
// SAFETY: as above.
unsafe impl Shareable for Channel {}

const QP_RECORDS: usize = (QpBlock::PER_MEMBER * QpBlock::SIZE + QpBlock::SHARED_NUMBERS) as usize;
const KEY_RECORDS: usize = 1 << 21;
const METERS: usize = 1 << u16::BITS;

/// A member's place is cut into parts of this size, one for each kind of thing.
const PART: u64 = 1 << 30;
const PLACE: u64 = 16 * PART;
/// Every mapping starts at a multiple of the largest page size.
const ALIGNMENT: usize = 1 << 16;

#[derive(Clone, Copy)]
enum Part {
    Board,
    Ledger,
    QpRecords,
    KeyRecords,
    Mailboxes,
    Chunks,
    Meters,
    /// They take the rest of the place.
    Channels,
}

const fn stride<T>() -> u64 {
    size_of::<T>().next_multiple_of(ALIGNMENT) as u64
}

const _: () =
    assert!(Part::Channels as u64 * PART + Ledger::CHANNELS as u64 * stride::<Channel>() <= PLACE);

/// Where the `index`-th `T` of a part lies.
fn offset<T>(member: MemberId, part: Part, index: usize) -> u64 {
    u64::from(member.0) * PLACE + part as u64 * PART + index as u64 * stride::<T>()
}

#[derive(Clone)]
pub struct Arena(Arc<OwnedFd>);

impl Arena {
    /// The last id that has a place.
    pub const LAST_MEMBER: MemberId = MemberId((i64::MAX as u64 / PLACE - 1) as u32);

    /// Fails with `FBIG` if the process may not make a file of any size.
    pub fn create() -> Result<Self> {
        // Trying would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < i64::MAX as u64) {
            return Err(Errno::FBIG);
        }
        let file = os::memory::empty_memfd("softhca-fabric")?;
        ftruncate(&file, (u64::from(Self::LAST_MEMBER.0) + 1) * PLACE)?;
        Ok(file.into())
    }

    /// It lies in the place of the id that nobody has.
    pub fn fabric_page(&self) -> Result<Segment<FabricPage>> {
        Segment::map(self, 0)
    }

    pub fn board(&self, member: MemberId) -> Result<Segment<Board>> {
        self.segment(member, Part::Board, 0)
    }

    pub fn ledger(&self, member: MemberId) -> Result<Segment<Ledger>> {
        self.segment(member, Part::Ledger, 0)
    }

    pub fn mailbox(&self, Station { member, lane }: Station) -> Result<Segment<Mailbox>> {
        self.segment(member, Part::Mailboxes, lane.index())
    }

    pub fn chunks(&self, Station { member, lane }: Station) -> Result<Segment<Chunks>> {
        self.segment(member, Part::Chunks, lane.index())
    }

    pub fn channel(&self, id: ChannelId) -> Result<Segment<Channel>> {
        self.segment(id.sender.member, Part::Channels, id.number.into())
    }

    pub fn qp_records(&self, member: MemberId) -> Table<Record> {
        Table::new(self.0.clone(), offset::<()>(member, Part::QpRecords, 0), QP_RECORDS)
    }

    pub fn key_records(&self, member: MemberId) -> Table<Record> {
        Table::new(self.0.clone(), offset::<()>(member, Part::KeyRecords, 0), KEY_RECORDS)
    }

    pub fn meters(&self, member: MemberId, lane: Lane) -> Table<Meter> {
        let offset = offset::<[Meter; METERS]>(member, Part::Meters, lane.index());
        Table::new(self.0.clone(), offset, METERS)
    }

    /// Gives back the memory of these members, and leaves zeros.
    pub fn clear_places(&self, members: Range<MemberId>) -> Result<()> {
        let (start, end) = (u64::from(members.start.0), u64::from(members.end.0));
        self.clear(start * PLACE, (end - start) * PLACE)
    }

    pub fn clear_channel(&self, id: ChannelId) -> Result<()> {
        let offset = offset::<Channel>(id.sender.member, Part::Channels, id.number.into());
        self.clear(offset, stride::<Channel>())
    }

    fn clear(&self, offset: u64, length: u64) -> Result<()> {
        fallocate(self, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length)
    }

    fn segment<T: Shareable>(
        &self,
        member: MemberId,
        part: Part,
        index: usize,
    ) -> Result<Segment<T>> {
        Segment::map(self, offset::<T>(member, part, index))
    }
}

impl From<OwnedFd> for Arena {
    fn from(file: OwnedFd) -> Self {
        Self(Arc::new(file))
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
