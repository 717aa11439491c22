//! One RC queue pair and its buffer, made through the C interface as any program would.
#![allow(unsafe_code)]

use abi::*;
use anyhow::{Context, Result, ensure};
use libc::{c_int, c_void};
use std::mem::transmute;
use std::time::{Duration, Instant};
use std::{io, ptr};

/// Of both queues.
pub const DEPTH: u64 = 128;
/// Inline data takes no round trip through a region.
const INLINE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);
/// `verbs.h`'s masks for taking an RC queue pair to INIT, RTR and RTS.
const TRANSITIONS: [u32; 3] = [0x39, 0x12_9181, 0x1_2e01];
/// Local write, remote write and remote read.
const ACCESS: u32 = 7;

type Post<Request> = unsafe extern "C" fn(*mut ibv_qp, *mut Request, *mut *mut Request) -> c_int;
type Poll = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;

/// Calls a function of the preloaded library.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, concat!(stringify!($name), "\0").as_ptr().cast());
        ensure!(!symbol.is_null(), "the library is not loaded");
        transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(symbol)($($argument),*)
    }};
}

/// Calls one that returns an object.
macro_rules! make {
    ($name:ident($($arguments:tt)*) -> $object:ty) => {
        call!($name($($arguments)*) -> *mut $object)
            .as_mut()
            .ok_or_else(io::Error::last_os_error)
            .context(stringify!($name))?
    };
}

/// Its objects and its buffer last until the process ends.
pub struct Endpoint {
    context: *mut ibv_context,
    post_send: Post<ibv_send_wr>,
    post_recv: Post<ibv_recv_wr>,
    poll_cq: Poll,
    qp: *mut ibv_qp,
    send_cq: *mut ibv_cq,
    recv_cq: *mut ibv_cq,
    buffer: ibv_sge,
    rkey: u32,
    peer: RdmaTarget,
    posted: u64,
    completed: u64,
}

impl Endpoint {
    pub fn open(size: usize) -> Result<Self> {
        let memory = vec![0u8; size].leak().as_mut_ptr();
        let none = ptr::null_mut::<c_void>();
        // SAFETY: the signatures are those of `verbs.h`, and every object is checked for null.
        unsafe {
            let devices = make!(ibv_get_device_list(none => *mut c_void) -> *mut ibv_device);
            ensure!(!devices.is_null(), "there is no RDMA device");
            let context = make!(ibv_open_device(*devices => *mut ibv_device) -> ibv_context);
            let pd = make!(ibv_alloc_pd(context => *mut ibv_context) -> ibv_pd);
            let mr = make!(ibv_reg_mr(pd => *mut ibv_pd, memory => *mut u8, size => usize, ACCESS => u32) -> ibv_mr);
            let mut cq = || -> Result<*mut ibv_cq> {
                Ok(make!(ibv_create_cq(
                    context => *mut ibv_context, DEPTH as u32 => u32, none => *mut c_void,
                    none => *mut c_void, 0 => c_int
                ) -> ibv_cq))
            };
            let (send_cq, recv_cq) = (cq()?, cq()?);
            let cap = ibv_qp_cap {
                max_send_wr: DEPTH as u32,
                max_recv_wr: DEPTH as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: INLINE as u32,
            };
            let mut wanted =
                ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_RC, ..<_>::default() };
            Ok(Self {
                post_send: transmute::<Slot, Post<_>>(context.ops.post_send),
                post_recv: transmute::<Slot, Post<_>>(context.ops.post_recv),
                poll_cq: transmute::<Slot, Poll>(context.ops.poll_cq),
                qp: make!(ibv_create_qp(pd => *mut ibv_pd, &mut wanted => *mut ibv_qp_init_attr) -> ibv_qp),
                context,
                send_cq,
                recv_cq,
                buffer: ibv_sge { addr: memory as u64, length: size as u32, lkey: mr.lkey },
                rkey: mr.rkey,
                peer: RdmaTarget::default(),
                posted: 0,
                completed: 0,
            })
        }
    }

    /// What the other end needs in order to connect.
    pub fn card(&self) -> [u8; 16] {
        // SAFETY: the QP is never destroyed.
        let [qpn, rkey] = [unsafe { (*self.qp).qp_num }, self.rkey].map(u128::from);
        (qpn << 96 | rkey << 64 | u128::from(self.buffer.addr)).to_ne_bytes()
    }

    pub fn connect(&mut self, card: [u8; 16]) -> Result<()> {
        let card = u128::from_ne_bytes(card);
        self.peer = RdmaTarget { remote_addr: card as u64, rkey: (card >> 64) as u32 };
        let mut attributes = ibv_qp_attr {
            path_mtu: wire::Mtu::B4096.code().into(),
            dest_qp_num: (card >> 96) as u32,
            qp_access_flags: ACCESS,
            ah_attr: ibv_ah_attr { is_global: 1, port_num: 1, ..<_>::default() },
            max_rd_atomic: 16,
            max_dest_rd_atomic: 16,
            min_rnr_timer: 12,
            port_num: 1,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..<_>::default()
        };
        // SAFETY: the signatures are those of `verbs.h`, and the objects are alive.
        unsafe {
            let gid = &mut attributes.ah_attr.grh.dgid;
            let found = call!(ibv_query_gid(self.context => *mut ibv_context, 1 => u8, 0 => c_int, gid => *mut ibv_gid) -> c_int);
            ensure!(found == 0, "the port has no GID");
            for mask in TRANSITIONS {
                attributes.qp_state += 1;
                succeeded(
                    call!(ibv_modify_qp(self.qp => *mut ibv_qp, &attributes => *const ibv_qp_attr, mask => u32) -> c_int),
                )?;
            }
        }
        (0..DEPTH).try_for_each(|_| self.post_receive())
    }

    /// Nothing may be in flight.
    pub fn store(&mut self, bytes: &[u8]) {
        self.memory()[..bytes.len()].copy_from_slice(bytes);
    }

    /// Nothing may be in flight.
    pub fn load(&mut self, length: usize) -> &[u8] {
        &self.memory()[..length]
    }

    fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is never freed, and between tests the device leaves it alone.
        unsafe { std::slice::from_raw_parts_mut(self.buffer.addr as _, self.buffer.length as _) }
    }

    /// Waits for room first.
    pub fn post(&mut self, opcode: u32, length: usize, signalled: bool) -> Result<()> {
        if self.posted - self.completed == DEPTH {
            self.completed = self.next_completion(self.send_cq)?.wr_id;
        }
        self.posted += 1;
        let mut data = ibv_sge { length: length as u32, ..self.buffer };
        let mut request = ibv_send_wr {
            wr_id: self.posted,
            sg_list: &mut data,
            num_sge: 1,
            opcode,
            send_flags: (u32::from(signalled) * IBV_SEND_SIGNALED)
                | (u32::from(length <= INLINE) * IBV_SEND_INLINE),
            wr: Target { rdma: self.peer },
            ..<_>::default()
        };
        // SAFETY: the request and its list outlive the call.
        succeeded(unsafe { (self.post_send)(self.qp, &mut request, &mut ptr::null_mut()) })
    }

    /// The last request must have been signalled.
    pub fn finish_requests(&mut self) -> Result<()> {
        while self.completed != self.posted {
            self.completed = self.next_completion(self.send_cq)?.wr_id;
        }
        Ok(())
    }

    /// Waits for a message, and replaces the receive that it took.
    pub fn receive(&mut self) -> Result<ibv_wc> {
        let arrival = self.next_completion(self.recv_cq)?;
        self.post_receive().map(|()| arrival)
    }

    fn post_receive(&mut self) -> Result<()> {
        let mut request = ibv_recv_wr { sg_list: &mut self.buffer, num_sge: 1, ..<_>::default() };
        // SAFETY: the request and its list outlive the call.
        succeeded(unsafe { (self.post_recv)(self.qp, &mut request, &mut ptr::null_mut()) })
    }

    fn next_completion(&self, cq: *mut ibv_cq) -> Result<ibv_wc> {
        let (mut completion, mut first_look) = (ibv_wc::default(), None);
        for polls in 1u64.. {
            // SAFETY: there is room for the one completion that we ask for.
            if unsafe { (self.poll_cq)(cq, 1, &mut completion) } == 1 {
                break;
            }
            if polls.is_multiple_of(1 << 16) {
                let waited = first_look.get_or_insert_with(Instant::now).elapsed();
                ensure!(waited < PATIENCE, "the other end has stopped");
            }
        }
        ensure!(completion.status == 0, "a request ended with status {}", completion.status);
        Ok(completion)
    }
}

fn succeeded(errno: c_int) -> Result<()> {
    ensure!(errno == 0, io::Error::from_raw_os_error(errno));
    Ok(())
}
