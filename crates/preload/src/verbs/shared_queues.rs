//! Shared receive queues.

use super::call::{invalid, known_bits, or_errno, or_null};
use super::completions::Cq;
use super::context::Context;
use super::domains::{Domain, Place, XrcDomain};
use super::events::Source;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy};
use abi::*;
use device::{Result, SrqAttributes, SrqHandle, require};
use libc::c_int;
use runtime::Adapter;
use rustix::io::Errno;
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;
use transport::Xrcd;

pub struct Srq {
    pub queue: SrqHandle,
    pub source: Arc<Source>,
    _parent_domain: Option<Hold>,
}

impl Kind for Srq {
    type C = ibv_srq;
    const NAME: &str = "shared receive queue";
    const RANK: Rank = Rank::RegionOrSrq;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_srq, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.destroy_srq(&self.queue)
    }

    fn source(&self) -> Option<&Source> {
        Some(&self.source)
    }
}

fn create(
    domain: &Object<Domain>,
    wanted: &mut ibv_srq_attr,
    srq_context: *mut libc::c_void,
    xrc: Option<(Xrcd, transport::Cq)>,
) -> Result<*mut Object<Srq>> {
    let Place { session, context, c, pd, hold } = domain.place()?;
    let source = Source::new(&session, None);
    let attributes = SrqAttributes { max_wr: wanted.max_wr, max_sge: wanted.max_sge, limit: 0 };
    let queue = session.adapter.create_srq(pd, attributes, xrc, source.cookie())?;
    if let Ok(real) = session.adapter.query_srq(&queue) {
        (wanted.max_wr, wanted.max_sge) = (real.max_wr, real.max_sge);
    }
    let srq = Srq { queue, source: source.clone(), _parent_domain: hold };
    let describe = |handle| ibv_srq { context, srq_context, pd: c, handle, ..<_>::default() };
    Ok(source.speak_for(Object::create(&session, srq, describe)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_srq(
    domain: &Object<Domain>,
    wanted: &mut ibv_srq_init_attr,
) -> *mut Object<Srq> {
    or_null("ibv_create_srq", || create(domain, &mut wanted.attr, wanted.srq_context, None))
}

pub unsafe extern "C" fn create_srq_ex(
    context: &Context,
    wanted: &mut ibv_srq_init_attr_ex,
) -> *mut Object<Srq> {
    or_null("ibv_create_srq_ex", || {
        let mask = wanted.comp_mask;
        let for_xrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        let known = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | for_xrc;
        known_bits("comp_mask", mask, known, Errno::OPNOTSUPP)?;
        let kind =
            if mask & IBV_SRQ_INIT_ATTR_TYPE != 0 { wanted.srq_type } else { IBV_SRQT_BASIC };
        require!(kind <= IBV_SRQT_XRC, OPNOTSUPP, "the device has no SRQs of type {kind}");
        let is_xrc = kind == IBV_SRQT_XRC;
        require!(mask & IBV_SRQ_INIT_ATTR_PD != 0, INVAL, "comp_mask must name pd");
        require!(!is_xrc || mask & for_xrc == for_xrc, INVAL, "comp_mask must name xrcd and cq");
        // SAFETY: the members that the mask names are live objects.
        let (domain, xrc) = unsafe {
            let xrc = || -> Result<_> {
                Ok((
                    Object::<XrcDomain>::of(context.c(), wanted.xrcd)?.id,
                    Object::<Cq>::of(context.c(), wanted.cq)?.queue.id,
                ))
            };
            (Object::<Domain>::of(context.c(), wanted.pd)?, is_xrc.then(xrc).transpose()?)
        };
        create(domain, &mut wanted.attr, wanted.srq_context, xrc)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_modify_srq(srq: &Object<Srq>, wanted: &ibv_srq_attr, mask: u32) -> c_int {
    or_errno("ibv_modify_srq", || {
        known_bits("the mask", mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT, Errno::INVAL)?;
        let named = |bit, value| (mask & bit != 0).then_some(value);
        srq.checked_adapter()?.modify_srq(
            &srq.queue,
            named(IBV_SRQ_MAX_WR, wanted.max_wr),
            named(IBV_SRQ_LIMIT, wanted.srq_limit),
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_srq(srq: &Object<Srq>, to: &mut MaybeUninit<ibv_srq_attr>) -> c_int {
    or_errno("ibv_query_srq", || {
        let SrqAttributes { max_wr, max_sge, limit } =
            srq.checked_adapter()?.query_srq(&srq.queue)?;
        to.write(ibv_srq_attr { max_wr, max_sge, srq_limit: limit });
        Ok(())
    })
}

pub extern "C" fn get_srq_num(srq: &Object<Srq>, to: &mut MaybeUninit<u32>) -> c_int {
    or_errno("ibv_get_srq_num", || {
        to.write(srq.queue.number.ok_or_else(|| invalid("only an XRC SRQ has a number"))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_srq(srq: Option<Owned<Srq>>) -> c_int {
    destroy("ibv_destroy_srq", srq)
}
