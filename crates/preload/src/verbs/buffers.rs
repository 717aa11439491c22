//! Memory that the device allocates, and that peers can therefore map: `ibv_alloc_buf`'s and
//! device memory.

use super::call::{known_bits, or_errno, or_null};
use super::context::Context;
use super::domains::Domain;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy};
use super::process::Process;
use abi::*;
use device::{Error, Result, require};
use libc::c_int;
use runtime::Adapter;
use rustix::io::Errno;
use std::mem::{MaybeUninit, offset_of};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use transport::limits::DEVICE_MEMORY_BYTES;

/// Hardware reaches its memory in words of this size, and programs must be ready for that.
const DEVICE_WORD: u64 = 4;

pub struct Buffer {
    pub domain: *mut ibv_pd,
    pub address: u64,
    pub length: u64,
}

impl Kind for Buffer {
    type C = ();
    const NAME: &str = "buffer";
    const RANK: Rank = Rank::Store;

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.free_buffer(self.address)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_buf(
    domain: &Object<Domain>,
    length: usize,
    handle: &mut MaybeUninit<*mut Object<Buffer>>,
) -> *mut u8 {
    or_null("ibv_alloc_buf", || {
        let session = domain.place()?.session;
        let address = session.adapter.allocate_buffer(length)?;
        let buffer = Buffer { domain: domain.c(), address, length: length as u64 };
        handle.write(Object::create(&session, buffer, |_| ()));
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_free_buf(buffer: Option<Owned<Buffer>>) {
    destroy("ibv_free_buf", buffer);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_export_buf_dmabuf_fd(_: &Object<Buffer>) -> c_int {
    crate::hooks::fail(Errno::NODATA)
}

pub struct DeviceMemory {
    address: u64,
    length: u64,
    pub hold: Hold,
}

impl Kind for DeviceMemory {
    type C = ibv_dm;
    const NAME: &str = "device memory";
    const RANK: Rank = Rank::Store;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_dm, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        self.hold.check_unused(Self::NAME, "memory region")?;
        adapter.free_buffer(self.address)?;
        Process::current().device_memory_in_use.fetch_sub(self.length, Relaxed);
        Ok(())
    }
}

impl DeviceMemory {
    /// Where a part of it lies in the process.
    pub fn locate(&self, offset: u64, length: usize, errno: Errno) -> Result<u64> {
        let size = self.length;
        match offset.checked_add(length as u64) {
            Some(end) if end <= size => Ok(self.address + offset),
            _ => Err(Error::new(
                errno,
                format!(
                    "{length} bytes at offset {offset} lie outside the {size} of device memory"
                ),
            )),
        }
    }
}

pub extern "C" fn alloc_dm(
    context: &Context,
    wanted: &ibv_alloc_dm_attr,
) -> *mut Object<DeviceMemory> {
    or_null("ibv_alloc_dm", || {
        known_bits("comp_mask", wanted.comp_mask, 0u32, Errno::INVAL)?;
        let (length, alignment) = (wanted.length as u64, wanted.log_align_req);
        let page = rustix::param::page_size().ilog2();
        require!(
            alignment <= page,
            INVAL,
            "log_align_req is {alignment}, above the limit of {page}"
        );
        let (session, in_use) = (context.session()?, &Process::current().device_memory_in_use);
        let reserve =
            |used: u64| used.checked_add(length).filter(|&sum| sum <= DEVICE_MEMORY_BYTES);
        in_use.fetch_update(Relaxed, Relaxed, reserve).map_err(|used| {
            let left = DEVICE_MEMORY_BYTES - used;
            Error::new(
                Errno::NOMEM,
                format!("{length} bytes are more than the {left} that are left"),
            )
        })?;
        let address = session.adapter.allocate_buffer(wanted.length).inspect_err(|_| {
            in_use.fetch_sub(length, Relaxed);
        })?;
        let memory = DeviceMemory { address, length, hold: Hold::default() };
        Ok(Object::create(&session, memory, |handle| ibv_dm {
            context: context.c(),
            memcpy_to_dm: memcpy_to_dm as Slot,
            memcpy_from_dm: memcpy_from_dm as Slot,
            comp_mask: IBV_DM_MASK_HANDLE,
            handle,
        }))
    })
}

pub extern "C" fn free_dm(memory: Option<Owned<DeviceMemory>>) -> c_int {
    destroy("ibv_free_dm", memory)
}

fn words(memory: &Object<DeviceMemory>, offset: u64, length: usize) -> Result<*mut u8> {
    memory.adapter()?;
    let address = memory.locate(offset, length, Errno::FAULT)?;
    require!(
        (offset | length as u64).is_multiple_of(DEVICE_WORD),
        INVAL,
        "offset {offset} and length {length} must be multiples of {DEVICE_WORD}"
    );
    Ok(ptr::with_exposed_provenance_mut(address as usize))
}

unsafe extern "C" fn memcpy_to_dm(
    to: &Object<DeviceMemory>,
    offset: u64,
    from: *const u8,
    length: usize,
) -> c_int {
    or_errno("ibv_memcpy_to_dm", || {
        // SAFETY: our range has been checked, and the other is the program's.
        words(to, offset, length).map(|to| unsafe { ptr::copy(from, to, length) })
    })
}

unsafe extern "C" fn memcpy_from_dm(
    to: *mut u8,
    from: &Object<DeviceMemory>,
    offset: u64,
    length: usize,
) -> c_int {
    or_errno("ibv_memcpy_from_dm", || {
        // SAFETY: our range has been checked, and the other is the program's.
        words(from, offset, length).map(|from| unsafe { ptr::copy(from, to, length) })
    })
}
