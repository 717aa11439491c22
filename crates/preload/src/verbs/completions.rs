//! Completion queues, classic and extended.

use super::call::{attempt, known_bits, or_errno, or_null};
use super::context::Context;
use super::domains::Domain;
use super::events::{Attachment, Channel, Source};
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use super::turn::Turn;
use abi::*;
use device::{CqHandle, Result, require};
use libc::{c_int, c_void};
use protocol::narrow;
use runtime::Adapter;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use std::mem::offset_of;
use std::sync::Arc;
use transport::{Completion, CompletionKind, Status};
use wire::LinkKind;
use wire::packet::Extra;

const TIMESTAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

pub struct Cq {
    pub queue: CqHandle,
    link: LinkKind,
    pub source: Arc<Source>,
    /// What `ibv_start_poll` or `ibv_next_poll` last found, and when it completed.
    current: Turn<(ibv_wc, u64)>,
    _channel: Option<Attachment>,
    _parent_domain: Option<Hold>,
}

impl Kind for Cq {
    type C = ibv_cq_ex;
    const NAME: &str = "completion queue";
    const RANK: Rank = Rank::Store;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_cq_ex, base.handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.destroy_cq(&self.queue)
    }

    fn source(&self) -> Option<&Source> {
        Some(&self.source)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: &Context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut Object<Cq> {
    let wanted = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..<_>::default() };
    // SAFETY: the channel is the caller's.
    unsafe { create_cq_ex(context, &wanted) }
}

pub unsafe extern "C" fn create_cq_ex(
    context: &Context,
    wanted: &ibv_cq_init_attr_ex,
) -> *mut Object<Cq> {
    or_null("ibv_create_cq", || {
        let (mask, vector) = (wanted.comp_mask, wanted.comp_vector);
        known_bits(
            "comp_mask",
            mask,
            IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
            Errno::INVAL,
        )?;
        known_bits(
            "wc_flags",
            wanted.wc_flags,
            IBV_WC_STANDARD_FLAGS | TIMESTAMPS,
            Errno::OPNOTSUPP,
        )?;
        if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            known_bits(
                "flags",
                wanted.flags,
                IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
                Errno::OPNOTSUPP,
            )?;
        }
        require!(Context::has_vector(vector), INVAL, "there is no completion vector {vector}");
        // SAFETY: the struct names live objects.
        let (channel, domain) = unsafe {
            let channel =
                (!wanted.channel.is_null()).then(|| Object::<Channel>::at(wanted.channel));
            let domain = (mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
                .then(|| Object::<Domain>::of(context.c(), wanted.parent_domain));
            (channel.transpose()?, domain.transpose()?)
        };
        // The kernel knows a channel by its descriptor (`lookup_get_fd_uobject`).
        let is_own = channel.is_none_or(|channel| channel.check_context(context.c()).is_ok());
        require!(is_own, BADF, "the completion channel belongs to another context");
        let parent_domain =
            domain.map(|domain| domain.place()).transpose()?.and_then(|place| place.hold);

        let session = context.session()?;
        let source = Source::new(&session, channel.map(|channel| &**channel));
        let (queue, cqe) = session.adapter.create_cq(
            wanted.cqe,
            wanted.wc_flags & TIMESTAMPS != 0,
            source.cookie(),
        )?;
        let cq = Cq {
            queue,
            link: session.link,
            source: source.clone(),
            current: Turn::default(),
            _channel: channel.map(Attachment::to),
            _parent_domain: parent_domain,
        };
        let ibv_cq_init_attr_ex { channel, cq_context, .. } = *wanted;
        let base = |handle| ibv_cq {
            context: context.c(),
            channel,
            cq_context,
            handle,
            cqe,
            ..<_>::default()
        };
        Ok(source.speak_for(Object::create(&session, cq, |handle| with_readers(base(handle)))))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_resize_cq(cq: &Object<Cq>, entries: u32) -> c_int {
    or_errno("ibv_resize_cq", || {
        let entries = cq.checked_adapter()?.resize_cq(&cq.queue, entries)?;
        member!(cq, base.cqe).set(entries);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_cq(cq: Option<Owned<Cq>>) -> c_int {
    destroy("ibv_destroy_cq", cq)
}

pub extern "C" fn req_notify_cq(cq: &Object<Cq>, solicited_only: c_int) -> c_int {
    or_errno("ibv_req_notify_cq", || cq.adapter()?.arm(&cq.queue, solicited_only != 0))
}

pub unsafe extern "C" fn poll_cq(cq: &Object<Cq>, room: c_int, mut next: *mut ibv_wc) -> c_int {
    let polled = attempt("ibv_poll_cq", || {
        cq.adapter()?.poll(&cq.queue, room.max(0) as usize, |completion, _| {
            // SAFETY: the array has room for as many as we asked for.
            unsafe {
                fill(next, completion, cq.link);
                next = next.add(1);
            }
        })
    });
    polled.map_or_else(|errno| -errno, |count| count as c_int)
}

/// Sets only the members that `mlx5_parse_cqe` sets. The others keep whatever they held.
///
/// # Safety
/// `wc` must be valid for writes.
#[inline(always)]
unsafe fn fill(wc: *mut ibv_wc, completion: &Completion, link: LinkKind) {
    let Completion { id, status, kind, qp, length, extra, ref origin, .. } = *completion;
    // SAFETY: the caller's promise.
    unsafe {
        ((*wc).wr_id, (*wc).status, (*wc).qp_num) = (id, status as u32, qp.get());
        if status != Status::Success {
            ((*wc).vendor_err, (*wc).wc_flags) = (0, 0);
            return;
        }
        (*wc).opcode = kind as u32;
        if !matches!(kind, CompletionKind::Receive | CompletionKind::ReceiveWrite) {
            (*wc).wc_flags = if matches!(extra, Extra::Immediate(_)) { IBV_WC_WITH_IMM } else { 0 };
            if matches!(
                kind,
                CompletionKind::Read | CompletionKind::CompareSwap | CompletionKind::FetchAdd
            ) {
                (*wc).byte_len = length;
            }
            return;
        }
        let grh = if origin.has_grh { IBV_WC_GRH } else { 0 };
        match extra {
            Extra::None => (*wc).wc_flags = grh,
            Extra::Immediate(bytes) => {
                ((*wc).wc_flags, (*wc).imm_data) =
                    (grh | IBV_WC_WITH_IMM, u32::from_ne_bytes(bytes))
            }
            Extra::Invalidate(key) => {
                ((*wc).wc_flags, (*wc).imm_data) = (grh | IBV_WC_WITH_INV, key.0)
            }
        }
        ((*wc).byte_len, (*wc).src_qp) = (length, origin.qp.get());
        ((*wc).pkey_index, (*wc).slid) = (origin.pkey_index, narrow::low_bits(origin.lid, link));
        ((*wc).sl, (*wc).dlid_path_bits) = (origin.service_level, origin.path_bits);
    }
}

extern "C" fn start_poll(cq: &Object<Cq>, wanted: Option<&ibv_poll_cq_attr>) -> c_int {
    if wanted.is_some_and(|wanted| wanted.comp_mask != 0) {
        return libc::EINVAL;
    }
    cq.current.begin();
    let errno = next_poll(cq);
    if errno != 0 {
        cq.current.end();
    }
    errno
}

extern "C" fn next_poll(cq: &Object<Cq>) -> c_int {
    let polled = attempt("ibv_next_poll", || {
        cq.adapter()?.poll(&cq.queue, 1, |completion, time| {
            cq.current.with(|current| {
                *current = (ibv_wc::default(), time);
                // SAFETY: it comes from a reference.
                unsafe { fill(&raw mut current.0, completion, cq.link) }
            });
            member!(cq, wr_id).set(completion.id);
            member!(cq, status).set(completion.status as u32);
        })
    });
    polled.map_or_else(|errno| errno, |count| if count == 0 { libc::ENOENT } else { 0 })
}

extern "C" fn end_poll(cq: &Object<Cq>) {
    cq.current.end();
}

extern "C" fn read_completion_ts(cq: &Object<Cq>) -> u64 {
    cq.current.with(|(_, time)| *time)
}

extern "C" fn read_completion_wallclock_ns(cq: &Object<Cq>) -> u64 {
    let now = clock_gettime(ClockId::Realtime);
    let age = Adapter::clock() - read_completion_ts(cq);
    (now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64).saturating_sub(age)
}

fn with_readers(base: ibv_cq) -> ibv_cq_ex {
    macro_rules! reader {
        ($member:ident as $type:ty) => {{
            extern "C" fn read(cq: &Object<Cq>) -> $type {
                cq.current.with(|(completion, _)| completion.$member.into())
            }
            read as Slot
        }};
    }
    ibv_cq_ex {
        base,
        start_poll: start_poll as Slot,
        next_poll: next_poll as Slot,
        end_poll: end_poll as Slot,
        read_opcode: reader!(opcode as u32),
        read_vendor_err: reader!(vendor_err as u32),
        read_byte_len: reader!(byte_len as u32),
        read_imm_data: reader!(imm_data as u32),
        read_qp_num: reader!(qp_num as u32),
        read_src_qp: reader!(src_qp as u32),
        read_wc_flags: reader!(wc_flags as u32),
        read_slid: reader!(slid as u32),
        read_sl: reader!(sl as u8),
        read_dlid_path_bits: reader!(dlid_path_bits as u8),
        read_completion_ts: read_completion_ts as Slot,
        read_completion_wallclock_ns: read_completion_wallclock_ns as Slot,
        ..<_>::default()
    }
}
