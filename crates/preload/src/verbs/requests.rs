//! `ibv_post_send`, `ibv_post_recv` and `ibv_post_srq_recv`.

use super::addresses::AddressHandle;
use super::call::{array, invalid, or_errno};
use super::object::Object;
use super::queue_pairs::Qp;
use super::shared_queues::Srq;
use super::windows::posted_binding;
use abi::*;
use device::{Error, Receiver, Result, Sender};
use libc::c_int;
use runtime::Member;
use rustix::io::Errno;
use transport::{Action, Datagram, QpKind, SendFlags, SendRequest, Sge, Target, limits};
use wire::packet::{Extra, RemoteAddress};
use wire::{Key, QKey, Qpn};

const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());

#[inline(always)]
pub fn send_flags(flags: u32) -> SendFlags {
    SendFlags::from_bits_truncate(flags as u8) - SendFlags::COPIED
}

#[inline(always)]
pub fn remote(rkey: u32, address: u64) -> RemoteAddress {
    RemoteAddress { address, key: Key(rkey) }
}

#[inline(always)]
pub fn immediate(big_endian: u32) -> Extra {
    Extra::Immediate(big_endian.to_ne_bytes())
}

/// # Safety
/// The list must have that many elements, if that is a number that a queue could take.
#[inline(always)]
pub unsafe fn sges<'a>(list: *const ibv_sge, count: usize, errno: Errno) -> Result<&'a [Sge]> {
    #[cold]
    fn too_many(count: i32, errno: Errno) -> Error {
        Error::new(errno, format!("num_sge is {count}, and the device takes 0 to {}", limits::SGES))
    }
    if count > limits::SGES as usize {
        return Err(too_many(count as i32, errno));
    }
    // SAFETY: the caller's promise; the two structs are laid out alike.
    Ok(unsafe { array(list.cast(), count) })
}

/// # Safety
/// The handle must be live, or null.
#[inline(always)]
pub unsafe fn datagram(to: DatagramTarget) -> Result<Target> {
    // SAFETY: the caller's promise.
    let path = unsafe { Object::<AddressHandle>::at(to.ah) }?.path;
    Ok(Target::Datagram(Datagram { path, qp: Qpn::new(to.remote_qpn), qkey: QKey(to.remote_qkey) }))
}

/// # Safety
/// The members that the opcode and the QP's type call for must be valid.
#[inline(always)]
unsafe fn post(
    sender: &mut Sender<'_, Member>,
    c: &ibv_send_wr,
    (opcode, kind): (u32, QpKind),
) -> Result {
    #[cold]
    fn unknown(opcode: u32) -> Error {
        invalid(format!("ibv_post_send takes no opcode {opcode}"))
    }
    // SAFETY: the caller's promise.
    unsafe {
        let rdma = || remote(c.wr.rdma.rkey, c.wr.rdma.remote_addr);
        let atomic = || remote(c.wr.atomic.rkey, c.wr.atomic.remote_addr);
        let action = match opcode {
            IBV_WR_SEND => Action::Send(Extra::None),
            IBV_WR_SEND_WITH_IMM => Action::Send(immediate(c.imm_data)),
            IBV_WR_SEND_WITH_INV => Action::Send(Extra::Invalidate(Key(c.imm_data))),
            IBV_WR_RDMA_WRITE => Action::Write(rdma(), Extra::None),
            IBV_WR_RDMA_WRITE_WITH_IMM => Action::Write(rdma(), immediate(c.imm_data)),
            IBV_WR_RDMA_READ => Action::Read(rdma()),
            IBV_WR_ATOMIC_WRITE => Action::AtomicWrite(rdma()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let AtomicTarget { compare_add, swap, .. } = c.wr.atomic;
                Action::CompareSwap { remote: atomic(), compare: compare_add, swap }
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Action::FetchAdd { remote: atomic(), add: c.wr.atomic.compare_add }
            }
            IBV_WR_LOCAL_INV => Action::Invalidate(Key(c.imm_data)),
            IBV_WR_BIND_MW => posted_binding(&c.bind_mw)?,
            opcode => return Err(unknown(opcode)),
        };
        let target = match (kind, &action) {
            (QpKind::Ud, Action::Send(_)) => datagram(c.wr.ud)?,
            (QpKind::XrcSend, _) => Target::SharedQueue(c.qp_type.remote_srqn),
            (QpKind::XrcReceive, _) => return Err(invalid("an XRC_RECV QP has no send queue")),
            _ => Target::Peer,
        };
        let request = SendRequest { id: c.wr_id, flags: send_flags(c.send_flags), action, target };
        sender.post(request, sges(c.sg_list, c.num_sge as usize, Errno::NOMEM)?)
    }
}

/// # Safety
/// As for [`post`].
#[inline(never)]
unsafe fn post_any(mut sender: Sender<'_, Member>, c: &ibv_send_wr, kind: QpKind) -> Result {
    // SAFETY: the caller's promise.
    unsafe { post(&mut sender, c, (c.opcode, kind)) }
}

/// Runs `post`, which advances through a list, and tells the caller where it failed.
#[inline(always)]
unsafe fn post_list<T>(
    verb: &str,
    mut next: *mut T,
    bad: *mut *mut T,
    post: impl FnOnce(&mut *mut T) -> Result,
) -> c_int {
    let errno = or_errno(verb, || post(&mut next));
    if errno != 0 && !bad.is_null() {
        // SAFETY: the caller gave a place for it.
        unsafe { bad.write(next) };
    }
    errno
}

pub unsafe extern "C" fn post_send(
    qp: &Object<Qp>,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the list and all that it names are valid during the call.
    unsafe {
        post_list("ibv_post_send", list, bad, |next| {
            qp.adapter()?.send(
                qp.handle,
                #[inline(always)]
                |mut sender| {
                    while let Some(c) = next.as_ref() {
                        // The usual requests each get code of their own, in which little is left to decide.
                        match (c.opcode, qp.kind) {
                            (IBV_WR_SEND, QpKind::Rc) => {
                                post(&mut sender, c, (IBV_WR_SEND, QpKind::Rc))
                            }
                            (IBV_WR_RDMA_WRITE, QpKind::Rc) => {
                                post(&mut sender, c, (IBV_WR_RDMA_WRITE, QpKind::Rc))
                            }
                            (IBV_WR_SEND, QpKind::Ud) => {
                                post(&mut sender, c, (IBV_WR_SEND, QpKind::Ud))
                            }
                            _ => post_any(sender.reborrow(), c, qp.kind),
                        }?;
                        *next = c.next;
                    }
                    Ok(())
                },
            )
        })
    }
}

#[inline(always)]
unsafe fn post_receives(mut receiver: Receiver<'_, Member>, next: &mut *mut ibv_recv_wr) -> Result {
    // SAFETY: the list and all that it names are valid during the call.
    unsafe {
        while let Some(c) = next.as_ref() {
            receiver.post(c.wr_id, sges(c.sg_list, c.num_sge as usize, Errno::INVAL)?)?;
            *next = c.next;
        }
    }
    Ok(())
}

pub unsafe extern "C" fn post_recv(
    qp: &Object<Qp>,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the pointers are the caller's.
    unsafe {
        post_list("ibv_post_recv", list, bad, |next| {
            qp.adapter()?.receive(
                qp.handle,
                #[inline(always)]
                |receiver| post_receives(receiver, next),
            )
        })
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: &Object<Srq>,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the pointers are the caller's.
    unsafe {
        post_list("ibv_post_srq_recv", list, bad, |next| {
            srq.adapter()?.receive_shared(
                &srq.queue,
                #[inline(always)]
                |receiver| post_receives(receiver, next),
            )
        })
    }
}
