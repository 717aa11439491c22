//! Completion channels and asynchronous events: their queues, and the verbs that wait on them.

use super::call::{attempt, or_null};
use super::completions::Cq;
use super::context::Context;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use super::process::{Process, Session};
use super::queue_pairs::Qp;
use super::shared_queues::Srq;
use abi::*;
use device::{Cookie, Error, Event, Result};
use libc::{c_int, c_void};
use os::lock::lock;
use runtime::Adapter;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::io::{IoSliceMut, ReadWriteFlags};
use std::cell::Cell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use transport::QpEvent;
use wire::PortChange;

/// Events that the program has yet to take. Its descriptor counts them.
pub struct EventQueue {
    counter: OwnedFd,
    pending: Mutex<VecDeque<Pending>>,
}

#[derive(Clone, Copy)]
struct Pending {
    kind: u32,
    about: Subject,
}

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Queue(Cookie),
    /// 0 for the whole device.
    Port(u8),
}

impl EventQueue {
    pub fn new() -> Result<Arc<Self>> {
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE);
        let counter = counter.map_err(Error::from_system("make a descriptor for events"))?;
        Ok(Arc::new(Self { counter: os::kept::keep(counter), pending: Mutex::default() }))
    }

    /// Does not block if `other` does not.
    pub fn wait_like(&self, other: BorrowedFd) {
        if let Ok(flags) = rustix::fs::fcntl_getfl(other) {
            let _ = rustix::fs::fcntl_setfl(&self.counter, flags & rustix::fs::OFlags::NONBLOCK);
        }
    }

    pub fn descriptor(&self) -> c_int {
        self.counter.as_raw_fd()
    }

    fn is_empty(&self) -> bool {
        lock(&self.pending).is_empty()
    }

    fn would_block(&self) -> bool {
        let blocks = |flags: rustix::fs::OFlags| !flags.contains(rustix::fs::OFlags::NONBLOCK);
        self.is_empty() && rustix::fs::fcntl_getfl(&self.counter).is_ok_and(blocks)
    }

    fn push(&self, kind: u32, about: Subject) {
        lock(&self.pending).push_back(Pending { kind, about });
        let _ = rustix::io::write(&self.counter, &1u64.to_ne_bytes());
    }

    /// Returns the event's kind and element. There is none if it was withdrawn meanwhile.
    fn take(&self) -> Option<(u32, *mut c_void)> {
        let mut pending = lock(&self.pending);
        let Pending { kind, about } = pending.pop_front()?;
        let element = match about {
            Subject::Port(port) => ptr::without_provenance_mut(as_first_int(port)),
            Subject::Queue(cookie) => {
                // SAFETY: a source withdraws its events, under this lock, before it goes.
                let source = unsafe { Source::named(cookie) };
                source.unacknowledged.fetch_add(1, Relaxed);
                source.element.load(Relaxed)
            }
        };
        Some((kind, element))
    }

    fn withdraw(&self, cookie: Cookie) {
        lock(&self.pending).retain(|event| {
            let goes = event.about == Subject::Queue(cookie);
            if goes {
                // A waiter may have counted this one already, so do not wait for it.
                let mut count = [0; 8];
                let buffers = &mut [IoSliceMut::new(&mut count)];
                let _ =
                    rustix::io::preadv2(&self.counter, buffers, u64::MAX, ReadWriteFlags::NOWAIT);
            }
            !goes
        });
    }
}

/// The word whose first bytes are this `int`.
fn as_first_int(port: u8) -> usize {
    usize::from(port) << if cfg!(target_endian = "big") { usize::BITS - 32 } else { 0 }
}

/// The part of a CQ, QP or SRQ that has events. The adapter knows it by its [`Cookie`].
pub struct Source {
    element: AtomicPtr<c_void>,
    asynchronous: Arc<EventQueue>,
    channel: Option<Arc<EventQueue>>,
    unacknowledged: AtomicI64,
}

impl Source {
    pub fn new(session: &Session, channel: Option<&Channel>) -> Arc<Self> {
        Arc::new(Self {
            element: AtomicPtr::default(),
            asynchronous: session.events.clone(),
            channel: channel.map(|channel| channel.events.clone()),
            unacknowledged: AtomicI64::new(0),
        })
    }

    pub fn cookie(&self) -> Cookie {
        Cookie(ptr::from_ref(self).expose_provenance() as u64)
    }

    /// # Safety
    /// The source must still exist.
    unsafe fn named<'a>(cookie: Cookie) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(cookie.0 as usize) }
    }

    /// Names the object that its events are about, and gives it back.
    pub fn speak_for<T>(&self, object: *mut T) -> *mut T {
        self.element.store(object.cast(), Relaxed);
        object
    }

    /// `completed` is the C struct's count of them.
    fn acknowledge(&self, events: u32, completed: &Cell<u32>) {
        // SAFETY: programs only read it, and we change it only here.
        unsafe { AtomicU32::from_ptr(completed.as_ptr()) }.fetch_add(events, Relaxed);
        self.unacknowledged.fetch_sub(events.into(), Release);
    }

    /// No acknowledgement will be waited for.
    pub fn forgive(&self) {
        self.unacknowledged.store(i64::MIN / 2, Relaxed);
    }

    /// Once the adapter has let go: drops unread events, and waits for those that were read.
    pub fn retire(&self) {
        for queue in self.channel.iter().chain([&self.asynchronous]) {
            queue.withdraw(self.cookie());
        }
        for milliseconds in 0u64.. {
            let owed = self.unacknowledged.load(Acquire);
            if owed <= 0 {
                break;
            } else if milliseconds == 2000 {
                let cause = format!("it waits until {owed} × event taken from it is acknowledged");
                runtime::report("destroying a queue", cause);
            }
            os::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The adapter's sink.
pub fn deliver(process: &Process, event: Event) {
    let to_everyone = |kind, port| {
        for session in lock(&process.sessions).values() {
            session.events.push(kind, Subject::Port(port));
        }
    };
    let (cookie, kind) = match event {
        Event::Completion(cookie) => (cookie, None),
        Event::CqError(cookie) => (cookie, Some(IBV_EVENT_CQ_ERR)),
        Event::SrqLimit(cookie) => (cookie, Some(IBV_EVENT_SRQ_LIMIT_REACHED)),
        Event::Qp(cookie, event) => (cookie, Some(qp_event_type(event))),
        Event::Port { port, change } => return to_everyone(port_event_type(change), port),
        Event::DeviceFatal => return to_everyone(IBV_EVENT_DEVICE_FATAL, 0),
    };
    // SAFETY: the adapter names no object after it has been destroyed.
    let source = unsafe { Source::named(cookie) };
    match (kind, &source.channel) {
        (Some(kind), _) => source.asynchronous.push(kind, Subject::Queue(cookie)),
        (None, Some(channel)) => channel.push(0, Subject::Queue(cookie)),
        (None, None) => {}
    }
}

fn qp_event_type(event: QpEvent) -> u32 {
    match event {
        QpEvent::Fatal => IBV_EVENT_QP_FATAL,
        QpEvent::RequestError => IBV_EVENT_QP_REQ_ERR,
        QpEvent::AccessError => IBV_EVENT_QP_ACCESS_ERR,
        QpEvent::Established => IBV_EVENT_COMM_EST,
        QpEvent::Drained => IBV_EVENT_SQ_DRAINED,
        QpEvent::LastWqeReached => IBV_EVENT_QP_LAST_WQE_REACHED,
    }
}

fn port_event_type(change: PortChange) -> u32 {
    match change {
        PortChange::Active => IBV_EVENT_PORT_ACTIVE,
        PortChange::Down => IBV_EVENT_PORT_ERR,
        PortChange::Lid => IBV_EVENT_LID_CHANGE,
        PortChange::PKeys => IBV_EVENT_PKEY_CHANGE,
        PortChange::Gids => IBV_EVENT_GID_CHANGE,
        PortChange::SubnetManager => IBV_EVENT_SM_CHANGE,
        PortChange::ClientReregister => IBV_EVENT_CLIENT_REREGISTER,
    }
}

/// Waits as a `read` of the kernel's file would: it honours `O_NONBLOCK` and `SA_RESTART`, and is
/// a cancellation point. For that last reason, this frame and its callers own nothing.
fn wait_for_event<T: Copy>(
    verb: &str,
    locate: impl Fn() -> Result<c_int> + Copy,
    take: impl Fn() -> Result<Option<T>> + Copy,
) -> Option<T> {
    #[inline(never)]
    fn shielded<T>(verb: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        attempt(verb, work).ok()
    }

    loop {
        let descriptor = shielded(verb, locate)?;
        let mut count = 0u64;
        // SAFETY: the buffer has those eight bytes.
        if unsafe { crate::hooks::read(descriptor, (&raw mut count).cast(), 8) } < 0 {
            return None;
        }
        if let Some(event) = shielded(verb, take)? {
            return Some(event);
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ibv_get_async_event(
    context: &Context,
    event: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let locate = || context.session().map(|session| session.events.descriptor());
    let take = || Ok(context.session()?.events.take());
    let taken = wait_for_event("ibv_get_async_event", locate, take);
    let Some((event_type, element)) = taken else { return -1 };
    event.write(ibv_async_event { element, event_type });
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    fn about<K: Kind>(event: &ibv_async_event) -> Result<&Object<K>> {
        // SAFETY: the element is what we put there, and it cannot go until this is done.
        unsafe { Object::at(event.element) }
    }
    let element = match event.event_type {
        IBV_EVENT_CQ_ERR => {
            about::<Cq>(event).map(|cq| (&cq.source, member!(cq, base.async_events_completed)))
        }
        IBV_EVENT_SRQ_LIMIT_REACHED => {
            about::<Srq>(event).map(|srq| (&srq.source, member!(srq, events_completed)))
        }
        IBV_EVENT_QP_FATAL..=IBV_EVENT_SQ_DRAINED | IBV_EVENT_QP_LAST_WQE_REACHED => {
            about::<Qp>(event).map(|qp| (&qp.source, member!(qp, qp_base.events_completed)))
        }
        _ => return,
    };
    if let Ok((source, completed)) = element {
        source.acknowledge(1, completed);
    }
}

pub struct Channel {
    events: Arc<EventQueue>,
    hold: Hold,
}

/// A CQ's hold on its channel, which shows in `channel->refcnt`.
pub struct Attachment {
    refcnt: &'static AtomicI32,
    _hold: Hold,
}

impl Attachment {
    pub fn to(channel: &Object<Channel>) -> Self {
        // SAFETY: programs only read the member, and the hold keeps the channel from going.
        let refcnt = unsafe { AtomicI32::from_ptr(&raw mut (*channel.c()).refcnt) };
        refcnt.fetch_add(1, Relaxed);
        Self { refcnt, _hold: channel.hold.clone() }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.refcnt.fetch_sub(1, Relaxed);
    }
}

impl Kind for Channel {
    type C = ibv_comp_channel;
    const NAME: &str = "completion channel";
    const RANK: Rank = Rank::Foundation;

    fn destroy(&self, _: &Adapter) -> Result {
        self.hold.check_unused(Self::NAME, "CQ")
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: &Context) -> *mut Object<Channel> {
    or_null("ibv_create_comp_channel", || {
        let (session, events) = (context.session()?, EventQueue::new()?);
        let c = ibv_comp_channel { context: context.c(), fd: events.descriptor(), refcnt: 0 };
        Ok(Object::create(&session, Channel { events, hold: Hold::default() }, |_| c))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_comp_channel(channel: Option<Owned<Channel>>) -> c_int {
    destroy("ibv_destroy_comp_channel", channel)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ibv_get_cq_event(
    channel: &Object<Channel>,
    cq: &mut MaybeUninit<*mut ibv_cq>,
    cq_context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    let locate = || {
        let (adapter, events) = (channel.adapter()?, Arc::clone(&channel.events));
        if events.would_block() {
            adapter.wait_briefly(|| !events.is_empty())?;
        }
        let descriptor = events.descriptor();
        // If the channel has been destroyed meanwhile, the wait goes on, as it would in the kernel.
        std::mem::forget(Arc::into_inner(events));
        Ok(descriptor)
    };
    let taken = wait_for_event("ibv_get_cq_event", locate, || Ok(channel.events.take()));
    let Some((_, element)) = taken else { return -1 };
    // SAFETY: only CQs use a channel, and this one cannot go until the event is acknowledged.
    cq_context.write(unsafe { (**cq.write(element.cast())).cq_context });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(cq: &Object<Cq>, events: u32) {
    cq.source.acknowledge(events, member!(cq, base.comp_events_completed));
}
