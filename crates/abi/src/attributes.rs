//! What programs pass to verbs that create, modify and query.

use crate::*;
use libc::{c_int, c_void, timespec};

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

structs! {
    ibv_device_attr {
        fw_ver: Text<64>, node_guid: u64, sys_image_guid: u64, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32,
        max_qp_wr: u32, device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32,
        max_cqe: u32, max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32,
        max_res_rd_atom: u32, max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        max_ee: u32, max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32,
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32,
        max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    ibv_odp_caps {
        general_caps: u64,
        /// RC, UC and UD.
        per_transport_caps: [u32; 3],
    }
    ibv_device_attr_ex {
        orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps,
        completion_timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64,
        unused_offloads: [u64; 11], max_dm_size: u64, pci_atomic_caps: [u16; 3],
        xrc_odp_caps: u32, phys_port_cnt_ex: u32,
    }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
        port_cap_flags2: u16, active_speed_ex: u32,
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    ibv_values_ex { comp_mask: u32, raw_clock: timespec }

    ibv_td_init_attr { comp_mask: u32 }
    ibv_parent_domain_init_attr {
        pd: *mut ibv_pd, td: *mut ibv_td, comp_mask: u32, alloc: usize, free: usize,
        pd_context: *mut c_void,
    }
    ibv_xrcd_init_attr { comp_mask: u32, fd: c_int, oflags: c_int }

    ibv_mr_init_attr {
        length: usize, access: u32, comp_mask: u64, iova: u64, addr: *mut c_void, fd: c_int,
        fd_offset: u64, dmah: *mut ibv_dmah, buf: *mut c_void,
    }
    ibv_dmah_init_attr { comp_mask: u32, cpu_id: u32, ph: u8, tph_mem_type: u8 }
    ibv_alloc_dm_attr { length: usize, log_align_req: u32, comp_mask: u32 }

    ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }
    ibv_poll_cq_attr { comp_mask: u32 }

    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_srq_init_attr_ex {
        srq_context: *mut c_void, attr: ibv_srq_attr, comp_mask: u32, srq_type: u32,
        pd: *mut ibv_pd, xrcd: *mut ibv_xrcd, cq: *mut ibv_cq, tm_cap: [u32; 2],
    }

    ibv_global_route {
        dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8,
    }

    ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd, create_flags: u32, max_tso_header: u16, unused_rss: [u64; 4],
        source_qpn: u32, send_ops_flags: u64,
    }
    ibv_qp_open_attr {
        comp_mask: u32, qp_num: u32, xrcd: *mut ibv_xrcd, qp_context: *mut c_void, qp_type: u32,
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
}
