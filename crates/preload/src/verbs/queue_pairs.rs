//! Making, changing and destroying queue pairs.

use super::addresses;
use super::builder::{self, Batch};
use super::call::{clear_up, invalid, known_bits, or_errno, or_null};
use super::completions::Cq;
use super::context::Context;
use super::domains::{Domain, XrcDomain};
use super::events::Source;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use super::process::Session;
use super::shared_queues::Srq;
use super::turn::Turn;
use abi::*;
use device::{Error, QpHandle, Result, require};
use libc::c_int;
use runtime::Adapter;
use rustix::io::Errno;
use std::mem::{MaybeUninit, offset_of};
use std::sync::Arc;
use transport::{
    Access, AttributeMask, Attributes, Bulkiest, Capacities, QpConfig, QpKind, QpState, Receives,
};
use wire::{LinkKind, Mtu, Psn, QKey, Qpn};

pub struct Qp {
    pub handle: QpHandle,
    pub kind: QpKind,
    link: LinkKind,
    is_extended: bool,
    pub batch: Turn<Batch>,
    pub source: Arc<Source>,
    _parent_domain: Option<Hold>,
}

impl Kind for Qp {
    type C = ibv_qp_ex;
    const NAME: &str = "queue pair";
    const RANK: Rank = Rank::User;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_qp_ex, qp_base.handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.destroy_qp(self.handle, self.source.cookie())
    }

    fn source(&self) -> Option<&Source> {
        Some(&self.source)
    }

    fn abandon(&self, adapter: &Adapter) {
        // If this fails, so does `destroy`.
        let _ = adapter.leave_every_group(self.handle);
    }
}

impl Qp {
    /// For a request that names no destination.
    #[inline(always)]
    pub fn default_target(&self) -> transport::Target {
        match self.kind {
            QpKind::XrcSend => transport::Target::SharedQueue(0),
            _ => transport::Target::Peer,
        }
    }
}

fn kind_of(code: u32) -> Result<QpKind> {
    match code {
        IBV_QPT_RC => Ok(QpKind::Rc),
        IBV_QPT_UC => Ok(QpKind::Uc),
        IBV_QPT_UD => Ok(QpKind::Ud),
        IBV_QPT_XRC_SEND => Ok(QpKind::XrcSend),
        IBV_QPT_XRC_RECV => Ok(QpKind::XrcReceive),
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            Err(Error::new(Errno::OPNOTSUPP, "the device has no raw-packet or driver QPs"))
        }
        _ => Err(invalid(format!("there are no QPs of type {code}"))),
    }
}

/// The C struct and ours have the same members.
macro_rules! capacities {
    ($from:expr => $to:ident) => {{
        let from = $from;
        $to {
            max_send_wr: from.max_send_wr,
            max_recv_wr: from.max_recv_wr,
            max_send_sge: from.max_send_sge,
            max_recv_sge: from.max_recv_sge,
            max_inline_data: from.max_inline_data,
        }
    }};
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(
    domain: &Object<Domain>,
    wanted: &mut ibv_qp_init_attr,
) -> *mut Object<Qp> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *wanted;
    let (comp_mask, pd) = (IBV_QP_INIT_ATTR_PD, domain.c());
    let mut extended = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..<_>::default()
    };
    // SAFETY: the objects are the caller's.
    let qp = unsafe { create_qp_ex(domain.context(), &mut extended) };
    wanted.cap = extended.cap;
    qp
}

pub unsafe extern "C" fn create_qp_ex(
    context: &Context,
    wanted: &mut ibv_qp_init_attr_ex,
) -> *mut Object<Qp> {
    or_null("ibv_create_qp", || {
        let (kind, mask) = (kind_of(wanted.qp_type)?, wanted.comp_mask);
        let known = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        known_bits("comp_mask", mask, known, Errno::OPNOTSUPP)?;
        if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
            known_bits("create_flags", wanted.create_flags, 0u32, Errno::OPNOTSUPP)?;
        }
        let is_extended = mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        if is_extended {
            known_bits(
                "send_ops_flags",
                wanted.send_ops_flags,
                builder::operations(kind),
                Errno::OPNOTSUPP,
            )?;
        }
        // SAFETY: the members that the mask and the type call for are live objects.
        let (config, mut c, hold) = unsafe { configure(context.c(), kind, wanted) }?;

        let session = context.session()?;
        let source = Source::new(&session, None);
        let (handle, capacities) = session.adapter.create_qp(config, source.cookie())?;
        wanted.cap = capacities!(capacities => ibv_qp_cap);
        (c.context, c.qp_context) = (context.c(), wanted.qp_context);
        let (link, batch) = (session.link, Turn::default());
        Ok(publish(
            &session,
            Qp { handle, kind, link, is_extended, batch, source, _parent_domain: hold },
            c,
        ))
    })
}

/// Finds what the queue pair depends on, as the adapter and as C name it.
unsafe fn configure(
    context: *mut ibv_context,
    kind: QpKind,
    wanted: &ibv_qp_init_attr_ex,
) -> Result<(QpConfig, ibv_qp, Option<Hold>)> {
    let mut c = ibv_qp::default();
    let names = |bit| wanted.comp_mask & bit != 0;
    // SAFETY: the caller's promise.
    unsafe {
        if kind == QpKind::XrcReceive {
            require!(names(IBV_QP_INIT_ATTR_XRCD), INVAL, "comp_mask must name xrcd");
            let domain = Object::<XrcDomain>::of(context, wanted.xrcd)?;
            return Ok((QpConfig::xrc_receiver(domain.id), c, None));
        }
        require!(names(IBV_QP_INIT_ATTR_PD), INVAL, "comp_mask must name pd");
        let place = Object::<Domain>::of(context, wanted.pd)?.place()?;
        let send_cq = Object::<Cq>::of(context, wanted.send_cq)?.queue.id;
        (c.pd, c.send_cq) = (place.c, wanted.send_cq);
        let mut config = QpConfig {
            kind,
            pd: place.pd,
            send_cq,
            recv_cq: send_cq,
            receives: Receives::Own,
            capacities: capacities!(wanted.cap => Capacities),
            bulkiest: match names(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
                true => builder::bulkiest(wanted.send_ops_flags),
                false => Bulkiest::default(),
            },
            signal_all: wanted.sq_sig_all != 0,
        };
        if kind != QpKind::XrcSend {
            (c.recv_cq, config.recv_cq) =
                (wanted.recv_cq, Object::<Cq>::of(context, wanted.recv_cq)?.queue.id);
            if !wanted.srq.is_null() {
                c.srq = wanted.srq;
                config.receives =
                    Receives::Shared(Object::<Srq>::of(context, wanted.srq)?.queue.id, place.pd);
            }
        }
        Ok((config, c, place.hold))
    }
}

fn publish(session: &Arc<Session>, qp: Qp, mut c: ibv_qp) -> *mut Object<Qp> {
    (c.qp_num, c.qp_type) = (qp.handle.number.get(), qp.kind as u32);
    qp.source.clone().speak_for(Object::create(session, qp, |handle| {
        c.handle = handle;
        builder::with_table(c)
    }))
}

pub unsafe extern "C" fn open_qp(context: &Context, wanted: &ibv_qp_open_attr) -> *mut Object<Qp> {
    or_null("ibv_open_qp", || {
        let (mask, needed) = (
            wanted.comp_mask,
            IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        );
        known_bits("comp_mask", mask, needed | IBV_QP_OPEN_ATTR_CONTEXT, Errno::OPNOTSUPP)?;
        require!(mask & needed == needed, INVAL, "comp_mask must name qp_num, xrcd and qp_type");
        require!(wanted.qp_type == IBV_QPT_XRC_RECV, INVAL, "only an XRC_RECV QP can be opened");
        // SAFETY: the struct names a live domain.
        let domain = unsafe { Object::<XrcDomain>::of(context.c(), wanted.xrcd) }?.id;
        let (session, number) = (context.session()?, Qpn::new(wanted.qp_num));
        let source = Source::new(&session, None);
        let handle = session.adapter.open_qp(domain, number, source.cookie())?;
        let qp_context =
            if mask & IBV_QP_OPEN_ATTR_CONTEXT != 0 { wanted.qp_context } else { <_>::default() };
        let (kind, link, batch) = (QpKind::XrcReceive, session.link, Turn::default());
        let qp = Qp { handle, kind, link, is_extended: false, batch, source, _parent_domain: None };
        Ok(publish(
            &session,
            qp,
            ibv_qp { context: context.c(), qp_context, state: IBV_QPS_UNKNOWN, ..<_>::default() },
        ))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_qp_to_qp_ex(qp: &Object<Qp>) -> *mut ibv_qp_ex {
    if qp.is_extended { qp.c() } else { std::ptr::null_mut() }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_qp(qp: Option<Owned<Qp>>) -> c_int {
    destroy("ibv_destroy_qp", qp)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_modify_qp(qp: &'static Object<Qp>, wanted: &ibv_qp_attr, mask: u32) -> c_int {
    let mask = AttributeMask::from_bits_retain(mask);
    let wanted = from_c(wanted, mask);
    let is_stop = |wanted: &Attributes| matches!(wanted.state, QpState::Error | QpState::Reset);
    let stops = mask.contains(AttributeMask::STATE) && wanted.as_ref().is_ok_and(is_stop);
    let modify = move || {
        let wanted = wanted?;
        qp.checked_adapter()?.modify_qp(qp.handle, &wanted, mask)?;
        note_state(qp, mask, wanted.state);
        Ok(())
    };
    if stops { clear_up("ibv_modify_qp", modify) } else { or_errno("ibv_modify_qp", modify) }
}

/// `qp->state` is what the program has last set or asked for (`ibv_modify_qp`, `ibv_query_qp`).
fn note_state(qp: &Object<Qp>, mask: AttributeMask, state: QpState) {
    if mask.contains(AttributeMask::STATE) {
        member!(qp, qp_base.state).set(state as u32);
    }
}

/// Members that the mask leaves out may hold anything.
fn from_c(c: &ibv_qp_attr, mask: AttributeMask) -> Result<Attributes> {
    fn decode<T: Default>(
        named: bool,
        name: &str,
        code: u32,
        parse: fn(u32) -> Option<T>,
    ) -> Result<T> {
        let value = if named { parse(code) } else { Some(T::default()) };
        value.ok_or_else(|| invalid(format!("{name} is {code}, which is not in its enum")))
    }
    let has = |bit| mask.contains(bit);
    Ok(Attributes {
        state: decode(has(AttributeMask::STATE), "qp_state", c.qp_state, QpState::from_code)?,
        cur_state: decode(
            has(AttributeMask::CUR_STATE),
            "cur_qp_state",
            c.cur_qp_state,
            QpState::from_code,
        )?,
        path_mtu: decode(has(AttributeMask::PATH_MTU), "path_mtu", c.path_mtu, Mtu::from_code)?,
        en_sqd_async_notify: c.en_sqd_async_notify != 0,
        sq_draining: false,
        access: Access::from_bits_truncate(c.qp_access_flags),
        pkey_index: c.pkey_index,
        port: c.port_num,
        qkey: QKey(c.qkey),
        address: addresses::from_c(&c.ah_attr),
        timeout: c.timeout,
        retry_cnt: c.retry_cnt,
        rnr_retry: c.rnr_retry,
        min_rnr_timer: c.min_rnr_timer,
        rq_psn: Psn::new(c.rq_psn),
        sq_psn: Psn::new(c.sq_psn),
        max_rd_atomic: c.max_rd_atomic,
        max_dest_rd_atomic: c.max_dest_rd_atomic,
        dest_qp: Qpn::new(c.dest_qp_num),
    })
}

/// Gives every attribute, whatever the mask asks for.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_qp(
    qp: &Object<Qp>,
    to: &mut MaybeUninit<ibv_qp_attr>,
    mask: u32,
    made_with: &mut MaybeUninit<ibv_qp_init_attr>,
) -> c_int {
    or_errno("ibv_query_qp", || {
        let (now, config) = qp.checked_adapter()?.query_qp(qp.handle)?;
        let cap = capacities!(config.capacities => ibv_qp_cap);
        to.write(ibv_qp_attr {
            qp_state: now.state as u32,
            cur_qp_state: now.state as u32,
            path_mtu: now.path_mtu.code().into(),
            qkey: now.qkey.0,
            rq_psn: now.rq_psn.get(),
            sq_psn: now.sq_psn.get(),
            dest_qp_num: now.dest_qp.get(),
            qp_access_flags: now.access.bits(),
            cap,
            ah_attr: addresses::to_c(&now.address, qp.link),
            pkey_index: now.pkey_index,
            en_sqd_async_notify: now.en_sqd_async_notify.into(),
            sq_draining: now.sq_draining.into(),
            max_rd_atomic: now.max_rd_atomic,
            max_dest_rd_atomic: now.max_dest_rd_atomic,
            min_rnr_timer: now.min_rnr_timer,
            port_num: now.port,
            timeout: now.timeout,
            retry_cnt: now.retry_cnt,
            rnr_retry: now.rnr_retry,
            ..<_>::default()
        });
        note_state(qp, AttributeMask::from_bits_retain(mask), now.state);
        made_with.write(ibv_qp_init_attr {
            qp_context: member!(qp, qp_base.qp_context).get(),
            send_cq: member!(qp, qp_base.send_cq).get(),
            recv_cq: member!(qp, qp_base.recv_cq).get(),
            srq: member!(qp, qp_base.srq).get(),
            cap,
            qp_type: qp.kind as u32,
            sq_sig_all: config.signal_all.into(),
        });
        Ok(())
    })
}

/// Only a message's last byte is sure to land after the others, which is less than this asks.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_qp_data_in_order(_: &Object<Qp>, _opcode: u32, _flags: u32) -> c_int {
    0
}
