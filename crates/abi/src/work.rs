//! Work requests, completions and events.

use crate::*;
use libc::c_void;

/// Where a request goes; its opcode and its QP's type say which member holds.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

impl Default for Target {
    fn default() -> Self {
        Self { atomic: AtomicTarget::default() }
    }
}

structs! {
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_data_buf { addr: *mut c_void, length: usize }

    RdmaTarget in ibv_send_wr.wr.rdma { remote_addr: u64, rkey: u32 }
    AtomicTarget in ibv_send_wr.wr.atomic {
        remote_addr: u64, compare_add: u64, swap: u64, rkey: u32,
    }
    DatagramTarget in ibv_send_wr.wr.ud { ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 }
    XrcTarget in ibv_send_wr.qp_type.xrc { remote_srqn: u32 }
    WindowBinding in ibv_send_wr.bind_mw { mw: *mut ibv_mw, rkey: u32, bind_info: ibv_mw_bind_info }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: u32, opcode: u32,
        send_flags: u32,
        /// Big-endian; or `invalidate_rkey`, which is not.
        imm_data: u32,
        wr: Target, qp_type: XrcTarget, bind_mw: WindowBinding,
    }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: u32 }
    ibv_mw_bind_info { mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32 }
    ibv_mw_bind { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info }

    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32,
        /// Big-endian; or `invalidated_rkey`, which is not.
        imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8,
        dlid_path_bits: u8,
    }
    ibv_wc_tm_info { tag: u64, r#priv: u32 }
    ibv_async_event {
        /// A CQ, QP or SRQ; or a port number, as an `int`.
        element: *mut c_void,
        event_type: u32,
    }
}
