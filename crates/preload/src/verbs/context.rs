//! The device, its contexts, and the tables of verbs in them.

use super::call::{clear_up, or_null};
use super::events::Events;
use super::process::{Process, Session};
use super::{buffers, completions, dma_handles, domains, queries, queue_pairs, regions};
use super::{requests, shared_queues, windows};
use abi::*;
use device::{Error, Result};
use libc::{c_char, c_int};
use os::lock::lock;
use protocol::device::NAME;
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const COMPLETION_VECTORS: u32 = 16;

/// Providers look behind any device to see whether it is theirs.
#[repr(C)]
struct PaddedDevice(ibv_device, [u64; 8]);

/// librdmacm takes a change of address for hot-plug, so there is just this one.
static DEVICE: PaddedDevice = PaddedDevice(
    ibv_device {
        _ops: [0; 2],
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: Text::new(&[NAME]),
        dev_name: Text::new(&["uverbs0"]),
        dev_path: Text::new(&["/sys/class/infiniband_verbs/uverbs0"]),
        ibdev_path: Text::new(&["/sys/class/infiniband/", NAME]),
    },
    [0; 8],
);
static NODE_GUID: AtomicU64 = AtomicU64::new(0);

type DeviceList = [*const ibv_device; 2];

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut DeviceList {
    let list = or_null("ibv_get_device_list", || {
        NODE_GUID.store(runtime::describe()?.node_guid.0, Relaxed);
        Ok(Box::into_raw(Box::new([&raw const DEVICE.0, ptr::null()])))
    });
    if let Some(count) = count {
        *count = c_int::from(!list.is_null());
    }
    list
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_free_device_list(_: Option<Box<DeviceList>>) {}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.0.as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_guid(_: &ibv_device) -> u64 {
    NODE_GUID.load(Relaxed).to_be()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_index(_: &ibv_device) -> c_int {
    0
}

// A region's pages stay with the parent, so fork needs no preparation.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dontfork_range(_: usize, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dofork_range(_: usize, _: usize) -> c_int {
    0
}

#[repr(C)]
struct Allocation {
    table: verbs_context,
    /// Some providers' calls read and write behind any context.
    padding: [u64; 256],
    /// Stands for the kernel's device file, which programs duplicate but do not use.
    command_file: OwnedFd,
}

#[repr(transparent)]
pub struct Context(UnsafeCell<ibv_context>);

impl Context {
    pub fn c(&self) -> *mut ibv_context {
        self.0.get()
    }

    pub fn has_vector(vector: u32) -> bool {
        vector < COMPLETION_VECTORS
    }

    /// In a forked child, the first use makes the context the child's own.
    pub fn session(&self) -> Result<Arc<Session>> {
        let process = Process::current();
        if let Some(session) = lock(&process.sessions).get(&self.c().addr()) {
            return Ok(session.clone());
        }
        let (adapter, link) = open_adapter(process)?;
        let mut sessions = lock(&process.sessions);
        if let Some(session) = sessions.get(&self.c().addr()) {
            return Ok(session.clone());
        }
        let events = Arc::new(Events::new()?);
        // SAFETY: the lock keeps other verbs from this member. If the program has closed the old
        // descriptor, at worst the kernel answers EBADF.
        unsafe {
            let shared_with_parent =
                ptr::replace(&raw mut (*self.c()).async_fd, events.descriptor());
            events.wait_like(BorrowedFd::borrow_raw(shared_with_parent));
        }
        let session = Arc::new(Session {
            context: self.c().addr(),
            adapter,
            link,
            events,
            objects: <_>::default(),
        });
        sessions.insert(self.c().addr(), session.clone());
        Ok(session)
    }
}

fn open_adapter(process: &'static Process) -> Result<(&'static runtime::Adapter, wire::LinkKind)> {
    let adapter = process.adapter()?;
    Ok((adapter, queries::port(adapter, 1)?.link))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    or_null("ibv_open_device", || {
        let process = Process::current();
        let (adapter, link) = open_adapter(process)?;
        runtime::check_call("ibv_open_device")?;
        let events = Arc::new(Events::new()?);
        let command_file = rustix::fs::memfd_create("softhca", rustix::fs::MemfdFlags::CLOEXEC)
            .map(os::kept::keep)
            .map_err(Error::from_system("open the device"))?;
        let context = ibv_context {
            device,
            ops: classic_table(),
            cmd_fd: command_file.as_raw_fd(),
            async_fd: events.descriptor(),
            num_comp_vectors: COMPLETION_VECTORS,
            abi_compat: usize::MAX,
            ..<_>::default()
        };
        let whole = Allocation { table: extended_table(context), padding: [0; _], command_file };
        let context = Box::into_raw(Box::new(whole)).wrapping_byte_add(CONTEXT_OFFSET);
        let session =
            Session { context: context.addr(), adapter, link, events, objects: <_>::default() };
        lock(&process.sessions).insert(context.addr(), Arc::new(session));
        Ok(context.cast())
    })
}

const CONTEXT_OFFSET: usize = offset_of!(Allocation, table.context);

/// As in the kernel, whatever the program has left in the context goes with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    let errno = clear_up("ibv_close_device", move || {
        let session = lock(&Process::current().sessions).remove(&context.addr());
        if let Some(session) = session {
            let mut leftovers: Vec<_> =
                lock(&session.objects).iter().map(|(_, leftover)| *leftover).collect();
            leftovers.sort_by_key(|leftover| leftover.rank);
            // SAFETY: a program may use no object of a context that it closes.
            leftovers.into_iter().for_each(|leftover| unsafe { leftover.discard() });
        }
        // SAFETY: `ibv_open_device` made it so.
        drop(unsafe { Box::from_raw(context.byte_sub(CONTEXT_OFFSET).cast::<Allocation>()) });
        Ok(())
    });
    -errno.signum()
}

fn classic_table() -> ibv_context_ops {
    ibv_context_ops {
        _compat_query_device: queries::ibv_query_device as Slot,
        _compat_query_port: queries::ibv_query_port as Slot,
        alloc_mw: windows::alloc_mw as Slot,
        bind_mw: windows::bind_mw as Slot,
        dealloc_mw: windows::dealloc_mw as Slot,
        poll_cq: completions::poll_cq as Slot,
        req_notify_cq: completions::req_notify_cq as Slot,
        post_srq_recv: requests::post_srq_recv as Slot,
        post_send: requests::post_send as Slot,
        post_recv: requests::post_recv as Slot,
        ..<_>::default()
    }
}

/// The header answers EOPNOTSUPP for an empty slot.
fn extended_table(context: ibv_context) -> verbs_context {
    verbs_context {
        free_buf: buffers::ibv_free_buf as Slot,
        alloc_buf: buffers::ibv_alloc_buf as Slot,
        reg_mr_ex: regions::ibv_reg_mr_ex as Slot,
        dealloc_dmah: dma_handles::ibv_dealloc_dmah as Slot,
        alloc_dmah: dma_handles::ibv_alloc_dmah as Slot,
        query_port: queries::query_port as Slot,
        advise_mr: regions::advise_mr as Slot,
        alloc_null_mr: regions::alloc_null_mr as Slot,
        reg_dm_mr: regions::reg_dm_mr as Slot,
        alloc_dm: buffers::alloc_dm as Slot,
        free_dm: buffers::free_dm as Slot,
        alloc_parent_domain: domains::alloc_parent_domain as Slot,
        dealloc_td: domains::dealloc_td as Slot,
        alloc_td: domains::alloc_td as Slot,
        query_rt_values: queries::query_rt_values as Slot,
        create_cq_ex: completions::create_cq_ex as Slot,
        query_device_ex: queries::query_device_ex as Slot,
        open_qp: queue_pairs::open_qp as Slot,
        create_qp_ex: queue_pairs::create_qp_ex as Slot,
        get_srq_num: shared_queues::get_srq_num as Slot,
        create_srq_ex: shared_queues::create_srq_ex as Slot,
        open_xrcd: domains::open_xrcd as Slot,
        close_xrcd: domains::close_xrcd as Slot,
        sz: size_of::<verbs_context>(),
        context,
        ..<_>::default()
    }
}
