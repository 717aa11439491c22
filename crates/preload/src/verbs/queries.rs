//! What the device says of itself and its ports.

use super::call::{attempt, fill_sized, invalid, known_bits, or_errno, or_minus_one, set_errno};
use super::context::Context;
use abi::*;
use device::{Result, require};
use libc::c_int;
use protocol::PortDescription;
use protocol::{device as model, narrow};
use runtime::Adapter;
use rustix::io::Errno;
use std::mem::{MaybeUninit, offset_of};
use transport::limits;
use wire::{Gid, LinkKind, Mtu, quirks};

const CAPABILITIES: u32 = IBV_DEVICE_CURR_QP_STATE_MOD
    | IBV_DEVICE_PORT_ACTIVE_EVENT
    | IBV_DEVICE_SYS_IMAGE_GUID
    | IBV_DEVICE_RC_RNR_NAK_GEN
    | IBV_DEVICE_SRQ_RESIZE
    | IBV_DEVICE_MEM_WINDOW
    | IBV_DEVICE_MEM_WINDOW_TYPE_2B
    | IBV_DEVICE_MEM_MGT_EXTENSIONS
    | IBV_DEVICE_XRC;

const LATER_CAPABILITIES: u64 = IB_UVERBS_DEVICE_FLUSH_GLOBAL
    | IB_UVERBS_DEVICE_FLUSH_PERSISTENT
    | IB_UVERBS_DEVICE_ATOMIC_WRITE;

const ON_DEMAND_UD: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
const ON_DEMAND_UC: u32 = ON_DEMAND_UD | IBV_ODP_SUPPORT_WRITE;
const ON_DEMAND_RC: u32 = ON_DEMAND_UC
    | IBV_ODP_SUPPORT_READ
    | IBV_ODP_SUPPORT_ATOMIC
    | IBV_ODP_SUPPORT_FLUSH
    | IBV_ODP_SUPPORT_ATOMIC_WRITE;

/// Timestamps count nanoseconds.
const CLOCK_KILOHERTZ: u64 = 1_000_000;
/// 4.096 µs × 2¹⁵, or 134 ms: a busy machine may keep the engine thread waiting that long.
const ACK_DELAY: u8 = 15;

fn device_attributes(context: &Context) -> Result<ibv_device_attr_ex> {
    let description = context.session()?.adapter.description()?;
    let (ports, reads) = (&description.ports, u32::from(limits::READ_DEPTH));
    let orig_attr = ibv_device_attr {
        fw_ver: Text::new(&[model::FIRMWARE_VERSION]),
        node_guid: description.node_guid.0.to_be(),
        sys_image_guid: description.system_image_guid.0.to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        vendor_id: model::VENDOR_ID,
        vendor_part_id: quirks::PART_ID,
        max_qp: limits::QPS,
        max_qp_wr: limits::QUEUE_DEPTH,
        device_cap_flags: CAPABILITIES,
        max_sge: limits::SGES,
        max_sge_rd: limits::SGES,
        max_cq: limits::CQS,
        max_cqe: limits::CQ_ENTRIES,
        max_mr: limits::KEYS,
        max_pd: limits::PDS,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * limits::QPS,
        max_qp_init_rd_atom: reads,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits::KEYS,
        max_mcast_grp: limits::MULTICAST_GROUPS,
        max_mcast_qp_attach: limits::QPS_IN_GROUP,
        max_total_mcast_qp_attach: limits::MULTICAST_GROUPS * limits::QPS_IN_GROUP,
        max_ah: limits::ADDRESS_HANDLES,
        max_srq: limits::SRQS,
        max_srq_wr: limits::SRQ_DEPTH,
        max_srq_sge: limits::SGES,
        max_pkeys: ports.iter().map(|port| port.pkeys.len() as u16).max().unwrap_or(0),
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: ports.len() as u8,
        ..<_>::default()
    };
    Ok(ibv_device_attr_ex {
        orig_attr,
        odp_caps: ibv_odp_caps {
            general_caps: IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
            per_transport_caps: [ON_DEMAND_RC, ON_DEMAND_UC, ON_DEMAND_UD],
        },
        xrc_odp_caps: ON_DEMAND_RC & !IBV_ODP_SUPPORT_RECV,
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: CLOCK_KILOHERTZ,
        device_cap_flags_ex: u64::from(CAPABILITIES) | LATER_CAPABILITIES,
        max_dm_size: limits::DEVICE_MEMORY_BYTES,
        phys_port_cnt_ex: ports.len() as u32,
        ..<_>::default()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(
    context: &Context,
    to: &mut MaybeUninit<ibv_device_attr>,
) -> c_int {
    or_errno("ibv_query_device", || {
        to.write(device_attributes(context)?.orig_attr);
        Ok(())
    })
}

pub unsafe extern "C" fn query_device_ex(
    context: &Context,
    _input: usize,
    to: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    or_errno("ibv_query_device_ex", || {
        // SAFETY: the caller's struct has that size.
        device_attributes(context).map(|all| unsafe { fill_sized(to, size, all) })
    })
}

pub extern "C" fn query_rt_values(_: &Context, values: &mut ibv_values_ex) -> c_int {
    values.comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
    // As on mlx5, the whole count of ticks goes in one member.
    (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, Adapter::clock() as _);
    0
}

pub fn port(adapter: &Adapter, number: u32) -> Result<PortDescription> {
    let port = adapter.description()?.ports.get(number.wrapping_sub(1) as usize).cloned();
    port.ok_or_else(|| invalid(format!("the device has no port {number}")))
}

fn port_of(context: &Context, number: impl Into<u32>) -> Result<PortDescription> {
    port(context.session()?.adapter, number.into())
}

fn port_attributes(port: &PortDescription) -> ibv_port_attr {
    let is_roce = port.link == LinkKind::Roce;
    ibv_port_attr {
        state: port.state as u32,
        max_mtu: Mtu::B4096.code().into(),
        active_mtu: port.mtu.code().into(),
        gid_tbl_len: port.gids.len() as u32,
        port_cap_flags: port.capability_mask,
        max_msg_sz: limits::MESSAGE_BYTES,
        pkey_tbl_len: port.pkeys.len() as u16,
        lid: narrow::or_zero(port.lid, port.link),
        sm_lid: narrow::or_zero(port.sm_lid, port.link),
        lmc: port.lid_mask_count,
        max_vl_num: 1,
        sm_sl: port.sm_service_level,
        subnet_timeout: port.subnet_timeout,
        active_width: port.width,
        active_speed: port.speed,
        phys_state: port.physical_state,
        link_layer: if is_roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND },
        flags: if is_roce { IBV_QPF_GRH_REQUIRED } else { 0 },
        active_speed_ex: port.speed.into(),
        ..<_>::default()
    }
}

pub unsafe extern "C" fn query_port(
    context: &Context,
    number: u8,
    to: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    or_errno("ibv_query_port", || {
        let attributes = port_attributes(&port_of(context, number)?);
        // SAFETY: the caller's struct has that size.
        unsafe { fill_sized(to, size, attributes) };
        Ok(())
    })
}

/// The exported form dates from when the struct ended sooner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: &Context,
    number: u8,
    to: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: no caller's struct is shorter.
    unsafe { query_port(context, number, to, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

/// In units of 100 Mb/s.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port_speed(
    context: &Context,
    number: u32,
    to: &mut MaybeUninit<u64>,
) -> c_int {
    or_errno("ibv_query_port_speed", || {
        let port = port_of(context, number)?;
        to.write((model::Rate::of(port.width, port.speed).gigabits * 10.0) as u64);
        Ok(())
    })
}

fn gid_entry(port: &PortDescription, number: u32, index: u32) -> Result<ibv_gid_entry> {
    let length = port.gids.len();
    require!(
        (index as usize) < length,
        INVAL,
        "GID index {index} is past the table's {length} entries"
    );
    let entry = port.gids[index as usize];
    Ok(ibv_gid_entry {
        gid: ibv_gid(entry.gid.0),
        gid_index: index,
        port_num: number,
        gid_type: if port.link == LinkKind::Roce { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_IB },
        ndev_ifindex: entry.interface_index,
    })
}

fn is_used(entry: &ibv_gid_entry) -> bool {
    Gid(entry.gid.0) != Gid::ZERO
}

/// Programs walk a table until this fails, so it fails in silence.
fn look_up_gid(context: &Context, number: u8, index: u32) -> Option<ibv_gid_entry> {
    let port = attempt("ibv_query_gid", || port_of(context, number)).ok()?;
    gid_entry(&port, number.into(), index).map_err(|error| set_errno(error.errno())).ok()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid(
    context: &Context,
    number: u8,
    index: u32,
    to: *mut ibv_gid,
) -> c_int {
    let Some(entry) = look_up_gid(context, number, index) else { return -1 };
    // SAFETY: it points at a GID, which programs often keep in a packed struct.
    unsafe { to.write_unaligned(entry.gid) };
    0
}

/// This one counts as sysfs does: 0 for InfiniBand, 1 for RoCEv2.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid_type(
    context: &Context,
    number: u8,
    index: u32,
    to: &mut MaybeUninit<u32>,
) -> c_int {
    let Some(entry) = look_up_gid(context, number, index) else { return -1 };
    to.write((is_used(&entry) && entry.gid_type == IBV_GID_TYPE_ROCE_V2).into());
    0
}

fn check_gid_query(flags: u32, entry_size: usize) -> Result {
    require!(entry_size >= size_of::<ibv_gid_entry>(), INVAL, "{entry_size} bytes hold no entry");
    known_bits("flags", flags, 0u32, Errno::INVAL)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    number: u32,
    index: u32,
    to: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    or_errno("ibv_query_gid_ex", || {
        check_gid_query(flags, size)?;
        let entry = gid_entry(&port_of(context, number)?, number, index)?;
        require!(is_used(&entry), NODATA, "the entry is not in use");
        // SAFETY: the caller's struct has that size.
        unsafe { fill_sized(to, size, entry) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: &Context,
    to: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let filled = attempt("ibv_query_gid_table", || {
        check_gid_query(flags, size)?;
        let mut entries = Vec::new();
        for (port, number) in context.session()?.adapter.description()?.ports.iter().zip(1..) {
            let table = (0..).map_while(|index| gid_entry(port, number, index).ok());
            entries.extend(table.filter(is_used));
        }
        require!(
            entries.len() <= room,
            INVAL,
            "there are {} GIDs, and room for {room}",
            entries.len()
        );
        for (index, entry) in entries.iter().enumerate() {
            // SAFETY: the caller's array has `room` structs of that size.
            unsafe { fill_sized(to.byte_add(index * size), size, *entry) };
        }
        Ok(entries.len() as isize)
    });
    filled.unwrap_or_else(|errno| -errno as isize)
}

/// Programs walk the table until this fails, so it fails in silence.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_pkey(
    context: &Context,
    number: u8,
    index: u32,
    to: &mut MaybeUninit<u16>,
) -> c_int {
    or_minus_one("ibv_query_pkey", || {
        let pkey = port_of(context, number)?.pkeys.get(index as usize).copied();
        Ok(pkey.map(|pkey| to.write(pkey.0.to_be())).map_or_else(|| not_found(Errno::INVAL), |_| 0))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_pkey_index(context: &Context, number: u8, pkey: u16) -> c_int {
    or_minus_one("ibv_get_pkey_index", || {
        let index =
            port_of(context, number)?.pkeys.iter().position(|entry| entry.0.to_be() == pkey);
        Ok(index.map_or_else(|| not_found(Errno::NOENT), |index| index as c_int))
    })
}

fn not_found(errno: Errno) -> c_int {
    crate::hooks::fail(errno)
}
