//! The objects that verbs return, with the tables that the header's inline functions call through.

use crate::*;
use libc::{c_int, c_void, pthread_cond_t, pthread_mutex_t};

// All zeros is how glibc initialises both.
type Mutex = [u64; size_of::<pthread_mutex_t>() / 8];
type Condition = [u64; size_of::<pthread_cond_t>() / 8];

/// A C function in a table, or null if there is none.
pub type Slot = *const ();

type Context = *mut ibv_context;
type Pd = *mut ibv_pd;

structs! {
    ibv_device {
        _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: Text<64>,
        dev_name: Text<64>, dev_path: Text<256>, ibdev_path: Text<256>,
    }
    ibv_context_ops {
        _compat_query_device: Slot, _compat_query_port: Slot, unused_pd_and_mr: [usize; 5],
        alloc_mw: Slot, bind_mw: Slot, dealloc_mw: Slot, unused_create_cq: usize, poll_cq: Slot,
        req_notify_cq: Slot, unused_cq_and_srq: [usize; 7], post_srq_recv: Slot,
        unused_qp: [usize; 4], post_send: Slot, post_recv: Slot, unused_ah_and_events: [usize; 5],
    }
    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: u32, mutex: Mutex, abi_compat: usize,
    }
    /// Grows at the front: programs find it by counting back from `context`.
    verbs_context {
        free_buf: Slot, alloc_buf: Slot, dm_export_dmabuf_fd: usize, reg_mr_ex: Slot,
        dealloc_dmah: Slot, alloc_dmah: Slot, query_port: Slot, advise_mr: Slot,
        alloc_null_mr: Slot, unused_counters: [usize; 4], reg_dm_mr: Slot, alloc_dm: Slot,
        free_dm: Slot, unused_ipsec_and_pacing: [usize; 4], alloc_parent_domain: Slot,
        dealloc_td: Slot, alloc_td: Slot, unused_moderation_tags_and_wq: [usize; 7],
        query_rt_values: Slot, create_cq_ex: Slot, r#priv: usize, query_device_ex: Slot,
        unused_flows: [usize; 4], open_qp: Slot, create_qp_ex: Slot, get_srq_num: Slot,
        create_srq_ex: Slot, open_xrcd: Slot, close_xrcd: Slot, _ABI_placeholder3: u64, sz: usize,
        context: ibv_context,
    }

    ibv_pd { context: Context, handle: u32 }
    ibv_td { context: Context }
    ibv_xrcd { context: Context }
    ibv_dmah { context: Context }
    ibv_ah { context: Context, pd: Pd, handle: u32 }
    ibv_mr {
        context: Context, pd: Pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32,
        rkey: u32,
    }
    ibv_mw { context: Context, pd: Pd, rkey: u32, handle: u32, r#type: u32 }
    ibv_dm {
        context: Context, memcpy_to_dm: Slot, memcpy_from_dm: Slot,
        comp_mask: u32, handle: u32,
    }

    ibv_comp_channel { context: Context, fd: c_int, refcnt: c_int }
    ibv_cq {
        context: Context, channel: *mut ibv_comp_channel, cq_context: *mut c_void, handle: u32,
        cqe: u32, mutex: Mutex, cond: Condition, comp_events_completed: u32,
        async_events_completed: u32,
    }
    ibv_cq_ex {
        /// C spells out the same members.
        base: ibv_cq,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: Slot, next_poll: Slot, end_poll: Slot, read_opcode: Slot, read_vendor_err: Slot,
        read_byte_len: Slot, read_imm_data: Slot, read_qp_num: Slot, read_src_qp: Slot,
        read_wc_flags: Slot, read_slid: Slot, read_sl: Slot, read_dlid_path_bits: Slot,
        read_completion_ts: Slot, unused_offloads: [usize; 3], read_completion_wallclock_ns: Slot,
    }

    ibv_srq {
        context: Context, srq_context: *mut c_void, pd: Pd, handle: u32, mutex: Mutex,
        cond: Condition, events_completed: u32,
    }
    ibv_qp {
        context: Context, qp_context: *mut c_void, pd: Pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: *mut ibv_srq, handle: u32, qp_num: u32, state: u32,
        qp_type: u32, mutex: Mutex, cond: Condition, events_completed: u32,
    }
    ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: Slot, wr_atomic_fetch_add: Slot, wr_bind_mw: Slot, wr_local_inv: Slot,
        wr_rdma_read: Slot, wr_rdma_write: Slot, wr_rdma_write_imm: Slot, wr_send: Slot,
        wr_send_imm: Slot, wr_send_inv: Slot, wr_send_tso: usize, wr_set_ud_addr: Slot,
        wr_set_xrc_srqn: Slot, wr_set_inline_data: Slot, wr_set_inline_data_list: Slot,
        wr_set_sge: Slot, wr_set_sge_list: Slot, wr_start: Slot, wr_complete: Slot, wr_abort: Slot,
        wr_atomic_write: Slot, wr_flush: Slot,
    }
}
