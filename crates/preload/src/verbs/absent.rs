//! Symbols that have to exist, though the device has nothing behind them.
//!
//! Each ignores its arguments, which the C calling convention allows.

use super::call::set_errno;
use libc::{c_int, c_void};
use rustix::io::Errno;

macro_rules! export {
    ($($body:ident -> $result:ty: $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $result {
            $body()
        }
    )*)*};
}

fn unsupported() -> c_int {
    set_errno(Errno::OPNOTSUPP)
}

fn null() -> *mut c_void {
    unsupported();
    std::ptr::null_mut()
}

fn minus_one() -> c_int {
    unsupported();
    -1
}

fn nothing() {}

export! {
    null -> *mut c_void:
        ibv_create_comp_cntr ibv_import_device ibv_import_dm ibv_import_mr ibv_import_pd
        ibv_reg_dmabuf_mr;
    unsupported -> c_int:
        _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr
        ibv_qp_attach_comp_cntr ibv_query_ece ibv_read_comp_cntr ibv_read_err_comp_cntr
        ibv_set_comp_cntr ibv_set_ece ibv_set_err_comp_cntr;
    minus_one -> c_int: ibv_dm_export_dmabuf_fd ibv_resolve_eth_l2_from_gid;
    nothing -> (): ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd;
}

// Programs load providers such as libmlx5, which link to these. Without a device of its own, a
// provider only registers itself and logs.
export! {
    nothing -> ():
        ibv_register_driver verbs_register_driver_25 verbs_register_driver_33
        verbs_register_driver_34 verbs_register_driver_57 verbs_register_driver_59 verbs_register_driver_64
        verbs_register_driver_65 verbs_register_driver_66 verbs_register_driver_67
        verbs_register_driver_68 verbs_register_driver_69 verbs_register_driver_70
        verbs_register_driver_71 verbs_register_driver_72 verbs_register_driver_73
        verbs_register_driver_74 verbs_register_driver_75 verbs_register_driver_76
        verbs_register_driver_77 verbs_register_driver_78 verbs_register_driver_79
        verbs_register_driver_80 __verbs_log ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free
        verbs_init_cq verbs_set_ops verbs_uninit_context;
    null -> *mut c_void:
        _verbs_init_and_alloc_context ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
        verbs_open_device;
    unsupported -> c_int:
        __ioctl_final_num_attrs execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_dmah
        ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah
        ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq ibv_cmd_create_cq_ex
        ibv_cmd_create_cq_ex2 ibv_cmd_create_flow ibv_cmd_create_flow_action_esp ibv_cmd_create_qp
        ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq
        ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd
        ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters
        ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
        ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast
        ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm ibv_cmd_free_dmah ibv_cmd_get_context
        ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq
        ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq
        ibv_cmd_modify_wq ibv_cmd_open_qp ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv
        ibv_cmd_post_send ibv_cmd_post_srq_recv ibv_cmd_qp_attach_comp_cntr
        ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context ibv_cmd_query_device_any ibv_cmd_query_mr
        ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp ibv_cmd_query_srq
        ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr
        ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq
        ibv_cmd_rereg_mr ibv_cmd_resize_cq ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr
        ibv_read_ibdev_sysfs_file ibv_cmd_query_device ibv_cmd_query_device_ex ibv_get_fw_ver;
}

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
pub static ALLOW_DISASSOCIATE_DESTROY: bool = false;
