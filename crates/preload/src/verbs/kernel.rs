//! What librdmacm borrows from libibverbs: conversions from the kernel's structs, and sysfs.

use crate::hooks::{open, read};
use abi::*;
use libc::{c_char, c_int};

macro_rules! copy {
    ($to:expr, $from:expr; $($field:ident)*) => { $($to.$field = $from.$field as _;)* };
}

macro_rules! copy_path {
    ($to:expr, $from:expr) => {
        copy!($to, $from; dlid slid raw_traffic flow_label hop_limit traffic_class reversible
            numb_path pkey sl mtu_selector mtu rate_selector rate packet_life_time_selector
            packet_life_time preference)
    };
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_ah_attr_from_kern(to: &mut ibv_ah_attr, from: &ib_uverbs_ah_attr) {
    to.grh.dgid = ibv_gid(from.grh.dgid);
    copy!(to.grh, from.grh; flow_label sgid_index hop_limit traffic_class);
    copy!(to, from; dlid sl src_path_bits static_rate is_global port_num);
}

/// Leaves `qp_state` as the caller set it.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_qp_attr_from_kern(to: &mut ibv_qp_attr, from: &ib_uverbs_qp_attr) {
    ibv_copy_ah_attr_from_kern(&mut to.ah_attr, &from.ah_attr);
    ibv_copy_ah_attr_from_kern(&mut to.alt_ah_attr, &from.alt_ah_attr);
    copy!(to.cap, from; max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data);
    copy!(to, from; cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
        qp_access_flags pkey_index alt_pkey_index en_sqd_async_notify sq_draining max_rd_atomic
        max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num
        alt_timeout);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_path_rec_from_kern(to: &mut ibv_sa_path_rec, from: &ib_user_path_rec) {
    (to.dgid, to.sgid) = (ibv_gid(from.dgid), ibv_gid(from.sgid));
    copy_path!(to, from);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_copy_path_rec_to_kern(to: &mut ib_user_path_rec, from: &ibv_sa_path_rec) {
    (to.dgid, to.sgid) = (from.dgid.0, from.sgid.0);
    copy_path!(to, from);
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Gives the file's text without its newline, and returns the length. It goes through our libc
/// wrappers, where the thread can be cancelled, so it owns nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_read_sysfs_file(
    directory: *const c_char,
    file: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    let mut path = [0; libc::PATH_MAX as usize];
    // SAFETY: the caller passes two strings and a buffer of that size.
    let (length, buffer) = unsafe {
        libc::snprintf(path.as_mut_ptr(), path.len(), c"%s/%s".as_ptr(), directory, file);
        let descriptor = open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC, 0);
        if descriptor < 0 {
            return -1;
        }
        let length = read(descriptor, buffer.cast(), size);
        rustix::io::close(descriptor);
        (length, std::slice::from_raw_parts_mut(buffer, size))
    };
    let Some(text) = buffer.get(..length as usize) else { return -1 };
    let length = text.strip_suffix(b"\n").unwrap_or(text).len();
    let Some(end) = buffer.get_mut(length) else { return -1 };
    *end = 0;
    length as c_int
}
