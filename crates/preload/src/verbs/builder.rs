//! The `ibv_wr_*` calls, which build a batch of requests and post it whole or not at all.

use super::call::{array, invalid, or_errno};
use super::object::{Object, member};
use super::queue_pairs::Qp;
use super::requests::{datagram, immediate, remote, send_flags, sges};
use super::windows::posted_binding;
use abi::*;
use device::{Error, Result, require};
use libc::{c_int, c_void};
use rustix::io::Errno;
use std::ops::Range;
use transport::{Action, Bulkiest, ErrorKind, QpKind, SendFlags, SendRequest, Sge, Target, limits};
use wire::Key;
use wire::packet::{Extra, FlushScope};

/// The `send_ops_flags` that a kind of QP can have.
pub fn operations(kind: QpKind) -> u64 {
    let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let connected = datagram
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW;
    let reliable = connected
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_FLUSH
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    match kind {
        QpKind::Ud => datagram,
        QpKind::Uc => connected,
        QpKind::Rc | QpKind::XrcSend | QpKind::XrcReceive => reliable,
    }
}

pub fn bulkiest(operations: u64) -> Bulkiest {
    let has = |some: u64| operations & some != 0;
    if has(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV) {
        Bulkiest::Bind
    } else if has(IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD) {
        Bulkiest::Atomic
    } else if has(IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_RDMA_READ)
    {
        Bulkiest::WriteOrRead
    } else {
        Bulkiest::Send
    }
}

#[derive(Default)]
pub struct Batch {
    /// Each with its part of `sges`.
    requests: Vec<(SendRequest, Range<usize>)>,
    sges: Vec<Sge>,
    /// The program may reuse inline data at once. Until the batch is complete, elements that stand
    /// for such a copy hold its offset here.
    copies: Vec<u8>,
    copied: Vec<usize>,
    /// The builders return nothing, so the first mistake waits for `ibv_wr_complete`.
    mistake: Option<Error>,
}

impl Batch {
    #[inline(always)]
    fn last(&mut self) -> Result<&mut (SendRequest, Range<usize>)> {
        self.requests.last_mut().ok_or_else(|| invalid("a setter came before any operation"))
    }

    #[inline(always)]
    fn set_sges(&mut self, sges: &[Sge]) -> Result {
        self.last()?.1 = self.sges.len()..self.sges.len() + sges.len();
        self.sges.extend_from_slice(sges);
        Ok(())
    }

    /// # Safety
    /// Each piece must be readable.
    unsafe fn set_copy(&mut self, pieces: &[ibv_data_buf], flags: SendFlags) -> Result {
        let length = pieces.iter().fold(0usize, |sum, piece| sum.saturating_add(piece.length));
        let limit = limits::INLINE_BYTES as usize;
        require!(
            length <= limit,
            NOMEM,
            "{length} bytes of inline data are above the limit of {limit}"
        );
        self.last()?.0.flags |= flags | SendFlags::COPIED;
        self.copied.push(self.sges.len());
        self.set_sges(&[Sge { address: self.copies.len() as u64, length: length as u32, key: 0 }])?;
        for piece in pieces {
            // SAFETY: the caller's promise.
            self.copies.extend_from_slice(unsafe { array(piece.addr.cast(), piece.length) });
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, qp: &Object<Qp>) -> Result {
        self.mistake.take().map_or(Ok(()), Err)?;
        for &index in &self.copied {
            self.sges[index].address += self.copies.as_ptr().expose_provenance() as u64;
        }
        let posted = qp.adapter()?.send(
            qp.handle,
            #[inline(always)]
            |mut sender| {
                // Posting checks the first one in time.
                for ((request, part), earlier) in self.requests.iter().zip(0..).skip(1) {
                    sender.check(request, &self.sges[part.clone()], earlier)?;
                }
                for (request, part) in &self.requests {
                    sender.post(*request, &self.sges[part.clone()])?;
                }
                Ok(())
            },
        );
        posted.map_err(refusal_of_batch)
    }
}

/// Unlike `ibv_post_send`, `mlx5_send_wr_complete_error` gives EINVAL before RTS.
#[cold]
fn refusal_of_batch(error: Error) -> Error {
    if error.kind() == Some(ErrorKind::Early) { invalid(error.to_string()) } else { error }
}

/// None of these steps can panic, short of running out of memory, which aborts anyway.
#[inline(always)]
fn build(qp: &Object<Qp>, step: impl FnOnce(&mut Batch) -> Result) {
    qp.batch.with(|batch| {
        if let Err(mistake) = step(batch) {
            batch.mistake.get_or_insert(mistake);
        }
    });
}

#[inline(always)]
fn begin(qp: &Object<Qp>, action: Result<Action>) {
    let id = member!(qp, wr_id).get();
    let flags = send_flags(member!(qp, wr_flags).get()) - SendFlags::INLINE;
    build(qp, |batch| {
        let request = SendRequest { id, flags, action: action?, target: qp.default_target() };
        batch.requests.push((request, 0..0));
        Ok(())
    });
}

extern "C" fn start(qp: &Object<Qp>) {
    qp.batch.begin();
}

extern "C" fn complete(qp: &Object<Qp>) -> c_int {
    let errno = or_errno("ibv_wr_complete", || qp.batch.with(|batch| batch.post(qp)));
    abort(qp);
    errno
}

extern "C" fn abort(qp: &Object<Qp>) {
    qp.batch.with(|batch| {
        batch.requests.clear();
        batch.sges.clear();
        batch.copies.clear();
        batch.copied.clear();
        batch.mistake = None;
    });
    qp.batch.end();
}

unsafe extern "C" fn bind_mw(
    qp: &Object<Qp>,
    mw: *mut ibv_mw,
    rkey: u32,
    range: &ibv_mw_bind_info,
) {
    // SAFETY: the window and the region are the caller's.
    begin(qp, unsafe { posted_binding(&WindowBinding { mw, rkey, bind_info: *range }) });
}

unsafe extern "C" fn atomic_write(qp: &Object<Qp>, rkey: u32, address: u64, word: *mut c_void) {
    begin(qp, Ok(Action::AtomicWrite(remote(rkey, address))));
    let word = ibv_data_buf { addr: word, length: size_of::<u64>() };
    // SAFETY: the caller gives eight bytes.
    build(qp, |batch| unsafe { batch.set_copy(&[word], SendFlags::empty()) });
}

extern "C" fn flush(
    qp: &Object<Qp>,
    rkey: u32,
    address: u64,
    length: usize,
    placement: u8,
    level: u8,
) {
    let action = || {
        require!(level <= IBV_FLUSH_MR, INVAL, "there is no flush level {level}");
        let length = length.try_into().map_err(|_| invalid("a flush covers less than 4 GiB"))?;
        let scope = FlushScope { placement, whole_region: level == IBV_FLUSH_MR };
        Ok(Action::Flush { remote: remote(rkey, address), length, scope })
    };
    begin(qp, action());
}

unsafe extern "C" fn set_ud_addr(
    qp: &Object<Qp>,
    ah: *mut ibv_ah,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    build(qp, |batch| {
        // SAFETY: the handle is the caller's.
        batch.last()?.0.target =
            unsafe { datagram(DatagramTarget { ah, remote_qpn, remote_qkey }) }?;
        Ok(())
    });
}

extern "C" fn set_xrc_srqn(qp: &Object<Qp>, number: u32) {
    build(qp, |batch| {
        batch.last().map(|(request, _)| request.target = Target::SharedQueue(number))
    });
}

extern "C" fn set_sge(qp: &Object<Qp>, key: u32, address: u64, length: u32) {
    build(qp, |batch| batch.set_sges(&[Sge { address, length, key }]));
}

unsafe extern "C" fn set_sge_list(qp: &Object<Qp>, count: usize, list: *const ibv_sge) {
    // SAFETY: the list has that many elements.
    build(qp, |batch| batch.set_sges(unsafe { sges(list, count, Errno::NOMEM) }?));
}

unsafe extern "C" fn set_inline_data(qp: &Object<Qp>, addr: *mut c_void, length: usize) {
    // SAFETY: the data is the caller's.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_data_list(
    qp: &Object<Qp>,
    count: usize,
    list: *const ibv_data_buf,
) {
    // SAFETY: the list and its data are the caller's.
    build(qp, |batch| unsafe { batch.set_copy(array(list, count), SendFlags::INLINE) });
}

pub fn with_table(qp_base: ibv_qp) -> ibv_qp_ex {
    macro_rules! operation {
        (|| $action:expr) => { operation!(| | $action) };
        (|$($parameter:ident: $type:ty),*| $action:expr) => {{
            extern "C" fn add(qp: &Object<Qp>, $($parameter: $type),*) {
                begin(qp, Ok($action));
            }
            add as Slot
        }};
    }
    ibv_qp_ex {
        qp_base,
        wr_send: operation!(|| Action::Send(Extra::None)),
        wr_send_imm: operation!(|data: u32| Action::Send(immediate(data))),
        wr_send_inv: operation!(|key: u32| Action::Send(Extra::Invalidate(Key(key)))),
        wr_rdma_write: operation!(|key: u32, at: u64| Action::Write(remote(key, at), Extra::None)),
        wr_rdma_write_imm: operation!(|key: u32, at: u64, data: u32| Action::Write(
            remote(key, at),
            immediate(data)
        )),
        wr_rdma_read: operation!(|key: u32, at: u64| Action::Read(remote(key, at))),
        wr_atomic_cmp_swp: operation!(|key: u32, at: u64, compare: u64, swap: u64| {
            Action::CompareSwap { remote: remote(key, at), compare, swap }
        }),
        wr_atomic_fetch_add: operation!(|key: u32, at: u64, add: u64| Action::FetchAdd {
            remote: remote(key, at),
            add
        }),
        wr_local_inv: operation!(|key: u32| Action::Invalidate(Key(key))),
        wr_bind_mw: bind_mw as Slot,
        wr_atomic_write: atomic_write as Slot,
        wr_flush: flush as Slot,
        wr_set_ud_addr: set_ud_addr as Slot,
        wr_set_xrc_srqn: set_xrc_srqn as Slot,
        wr_set_inline_data: set_inline_data as Slot,
        wr_set_inline_data_list: set_inline_data_list as Slot,
        wr_set_sge: set_sge as Slot,
        wr_set_sge_list: set_sge_list as Slot,
        wr_start: start as Slot,
        wr_complete: complete as Slot,
        wr_abort: abort as Slot,
        ..<_>::default()
    }
}
