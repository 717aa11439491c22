//! The process's device, with what only a real process has.

use crate::member::Member;
use crate::pulse::Pulse;
use device::{Device, Error, Result, require};
use os::lock::lock;
use os::memory::SharedBuffers;
use protocol::Lane;
use protocol::status::{DmaHandleStatus, Objects};
use rustix::fd::{AsFd, AsRawFd, RawFd};
use slab::Slab;
use std::ops::Deref;
use std::sync::Mutex;

/// It lasts as long as the process; a forked child needs its own.
pub struct Adapter {
    device: Device<Member>,
    /// By the lane that stands for each shard.
    pulses: [Pulse; Lane::COUNT + 1],
    buffers: Mutex<SharedBuffers>,
    dma_handles: Mutex<Slab<DmaHandleStatus>>,
}

impl Deref for Adapter {
    type Target = Device<Member>;

    #[inline(always)]
    fn deref(&self) -> &Device<Member> {
        &self.device
    }
}

impl Adapter {
    pub(crate) fn new(device: Device<Member>) -> Self {
        let pulses = std::array::from_fn(|_| Pulse::default());
        Self { device, pulses, buffers: Mutex::default(), dma_handles: Mutex::default() }
    }

    #[inline(always)]
    pub(crate) fn pulse(&self, shard: Lane) -> &Pulse {
        &self.pulses[shard.index()]
    }

    /// The descriptors that a forked child must close. Held open there, they would hide this
    /// process's death from the daemon, and keep the fabric's memory, its UDP port and a way into this
    /// process's memory.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let Member { home, daemon, pinning, .. } = self.host();
        let port = home.network.as_ref().map(|(_, socket)| socket.as_fd());
        [daemon.as_fd(), home.arena.as_fd()]
            .into_iter()
            .chain(port)
            .chain(pinning.descriptor())
            .map(|file| file.as_raw_fd())
    }

    /// The clock of completion timestamps, in nanoseconds.
    pub fn clock() -> u64 {
        os::thread::now().as_nanos() as u64
    }

    /// Whether any completion queue has an entry, counting all that peers have sent so far.
    pub fn has_unpolled_completions(&self) -> bool {
        let mut found = false;
        let looked = self.for_each_shard(|shard| {
            shard.catch_up();
            found |= shard.has_unpolled_completions();
        });
        looked.is_ok() && found
    }

    /// Returns the address of zeroed, page-aligned memory that peers can map.
    pub fn allocate_buffer(&self, length: usize) -> Result<u64> {
        require!(length > 0, INVAL, "a buffer cannot be empty");
        self.check_working()?;
        lock(&self.buffers).allocate(length).map_err(Error::from_system("allocate the buffer"))
    }

    pub fn free_buffer(&self, address: u64) -> Result {
        lock(&self.buffers).free(address).map_err(Error::from_system("free the buffer"))
    }

    /// Shows a DMA handle in `softhca status`, until the result is given back.
    pub fn list_dma_handle(&self, handle: DmaHandleStatus) -> usize {
        lock(&self.dma_handles).insert(handle)
    }

    pub fn unlist_dma_handle(&self, listing: usize) {
        lock(&self.dma_handles).remove(listing);
    }

    pub(crate) fn all_objects(&self) -> Result<Objects> {
        let objects = self.objects()?;
        let handles = lock(&self.dma_handles);
        let listed = handles.iter().take(Objects::LONGEST_LIST).map(|(_, handle)| handle.clone());
        Ok(Objects { dma_handles: listed.collect(), ..objects })
    }
}
