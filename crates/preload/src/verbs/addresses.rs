//! Address vectors, address handles and multicast groups.

use super::call::{clear_up, invalid, or_errno, or_minus_one, or_null};
use super::context::Context;
use super::domains::{Domain, Place};
use super::object::{Hold, Kind, Object, Owned, Rank, destroy};
use super::queries;
use super::queue_pairs::Qp;
use abi::*;
use device::Result;
use libc::c_int;
use protocol::narrow;
use runtime::Adapter;
use std::mem::{MaybeUninit, offset_of};
use transport::{Path, Pd};
use wire::grh::{self, Grh};
use wire::{Address, Gid, GlobalRoute, Lid, LinkKind};

pub fn from_c(address: &ibv_ah_attr) -> Address {
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = address.grh;
    let global =
        GlobalRoute { dgid: Gid(dgid.0), sgid_index, flow_label, hop_limit, traffic_class };
    Address {
        port: address.port_num,
        dlid: Lid::from_short(address.dlid),
        service_level: address.sl,
        source_path_bits: address.src_path_bits,
        static_rate: address.static_rate,
        global: (address.is_global != 0).then_some(global),
    }
}

pub fn to_c(address: &Address, link: LinkKind) -> ibv_ah_attr {
    let GlobalRoute { dgid, sgid_index, flow_label, hop_limit, traffic_class } =
        address.global.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid(dgid.0),
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
        },
        dlid: narrow::low_bits(address.dlid, link),
        sl: address.service_level,
        src_path_bits: address.source_path_bits,
        static_rate: address.static_rate,
        is_global: address.global.is_some().into(),
        port_num: address.port,
    }
}

pub struct AddressHandle {
    pub path: Path,
    pd: Pd,
    _parent_domain: Option<Hold>,
}

impl Kind for AddressHandle {
    type C = ibv_ah;
    const NAME: &str = "address handle";
    const RANK: Rank = Rank::User;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_ah, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.destroy_address_handle(self.pd)
    }
}

fn create(place: Place<'_>, address: &Address) -> Result<*mut Object<AddressHandle>> {
    let Place { session, context, c, pd, hold } = place;
    let path = session.adapter.create_address_handle(pd, address)?;
    let object = AddressHandle { path, pd, _parent_domain: hold };
    Ok(Object::create(&session, object, |handle| ibv_ah { context, pd: c, handle }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_ah(
    domain: &Object<Domain>,
    address: &ibv_ah_attr,
) -> *mut Object<AddressHandle> {
    or_null("ibv_create_ah", || create(domain.place()?, &from_c(address)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_ah(handle: Option<Owned<AddressHandle>>) -> c_int {
    destroy("ibv_destroy_ah", handle)
}

type Header = [u8; grh::LENGTH];

/// The way back to the sender of a datagram.
fn reply_address(
    adapter: &Adapter,
    port: u8,
    completion: &ibv_wc,
    header: Option<&Header>,
) -> Result<Address> {
    let reverse = || -> Result<_> {
        let came =
            header.and_then(Grh::parse).ok_or_else(|| invalid("grh holds no network header"))?;
        let gids = queries::port(adapter, port.into())?.gids;
        let own = gids.iter().position(|entry| entry.gid == came.dgid);
        let own =
            own.ok_or_else(|| invalid(format!("{} is not a GID of port {port}", came.dgid)))?;
        let Grh { sgid, flow_label, hop_limit, traffic_class, .. } = came;
        Ok(GlobalRoute { dgid: sgid, sgid_index: own as u8, flow_label, hop_limit, traffic_class })
    };
    Ok(Address {
        port,
        dlid: Lid::from_short(completion.slid),
        service_level: completion.sl,
        source_path_bits: completion.dlid_path_bits,
        static_rate: 0,
        global: (completion.wc_flags & IBV_WC_GRH != 0).then(reverse).transpose()?,
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_init_ah_from_wc(
    context: &Context,
    port: u8,
    completion: &ibv_wc,
    header: Option<&Header>,
    to: &mut MaybeUninit<ibv_ah_attr>,
) -> c_int {
    or_minus_one("ibv_init_ah_from_wc", || {
        let session = context.session()?;
        to.write(to_c(&reply_address(session.adapter, port, completion, header)?, session.link));
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_ah_from_wc(
    domain: &Object<Domain>,
    completion: &ibv_wc,
    header: Option<&Header>,
    port: u8,
) -> *mut Object<AddressHandle> {
    or_null("ibv_create_ah_from_wc", || {
        let place = domain.place()?;
        let address = reply_address(place.session.adapter, port, completion, header)?;
        create(place, &address)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_attach_mcast(qp: &Object<Qp>, group: &[u8; 16], lid: u16) -> c_int {
    or_errno("ibv_attach_mcast", || {
        qp.checked_adapter()?.attach_multicast(qp.handle, Gid(*group), Lid::from_short(lid))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_detach_mcast(qp: &'static Object<Qp>, &group: &[u8; 16], _lid: u16) -> c_int {
    clear_up("ibv_detach_mcast", move || {
        qp.checked_adapter()?.detach_multicast(qp.handle, Gid(group))
    })
}
