//! Completion channels and asynchronous events: their sources, and the verbs that wait on them.

use super::call::{attempt, or_null};
use super::completions::Cq;
use super::context::Context;
use super::event_queue::EventQueue;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use super::process::{Process, Session};
use super::queue_pairs::Qp;
use super::shared_queues::Srq;
use abi::*;
use device::{Cookie, Event, Result};
use libc::{c_int, c_void};
use os::lock::lock;
use runtime::{Adapter, Audience};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicPtr, AtomicU32};
use std::time::Duration;
use transport::QpEvent;
use wire::PortChange;

pub type Events = EventQueue<Pending>;

#[derive(Clone, Copy)]
pub struct Pending {
    kind: u32,
    about: Subject,
}

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Queue(Cookie),
    /// 0 for the whole device.
    Port(u8),
}

impl Pending {
    /// Hands it to the program, as its kind and element.
    fn hand_over(self) -> (u32, *mut c_void) {
        let element = match self.about {
            Subject::Port(port) => ptr::without_provenance_mut(as_first_int(port)),
            Subject::Queue(cookie) => {
                // SAFETY: the queue is locked, and a source withdraws its events before it goes.
                let source = unsafe { Source::named(cookie) };
                source.unacknowledged.fetch_add(1, Relaxed);
                source.element.load(Relaxed)
            }
        };
        (self.kind, element)
    }
}

fn push(events: &Events, kind: u32, about: Subject) {
    events.edit(|events| events.push_back(Pending { kind, about }));
}

/// The word whose first bytes are this `int`.
fn as_first_int(port: u8) -> usize {
    usize::from(port) << if cfg!(target_endian = "big") { usize::BITS - 32 } else { 0 }
}

/// The part of a CQ, QP or SRQ that has events. The adapter knows it by its [`Cookie`].
pub struct Source {
    element: AtomicPtr<c_void>,
    asynchronous: Arc<Events>,
    channel: Option<Arc<Events>>,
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
            queue
                .edit(|events| events.retain(|event| event.about != Subject::Queue(self.cookie())));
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

impl Audience for Process {
    fn recall(&self, queue: Cookie) -> bool {
        // SAFETY: the adapter names no object after it has been destroyed.
        let Some(channel) = &unsafe { Source::named(queue) }.channel else { return false };
        channel.edit(|events| {
            let last = events.iter().rposition(|event| event.about == Subject::Queue(queue));
            last.and_then(|at| events.remove(at)).is_some()
        })
    }

    fn hear(&self, event: Event) {
        let to_everyone = |kind, port| {
            for session in lock(&self.sessions).values() {
                push(&session.events, kind, Subject::Port(port));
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
            (Some(kind), _) => push(&source.asynchronous, kind, Subject::Queue(cookie)),
            (None, Some(channel)) => push(channel, 0, Subject::Queue(cookie)),
            (None, None) => {}
        }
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
fn wait_for_event(
    verb: &str,
    locate: impl Fn() -> Result<Arc<Events>> + Copy,
    wait_briefly: impl Fn(&Events) -> Result + Copy,
) -> Option<(u32, *mut c_void)> {
    unsafe extern "C-unwind" {
        safe fn pthread_testcancel();
    }
    #[inline(never)]
    fn shielded<T>(verb: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        attempt(verb, work).ok()
    }

    loop {
        pthread_testcancel();
        let watched = shielded(verb, || {
            let events = locate()?;
            let taken = events.watch(|| wait_briefly(&events), Pending::hand_over)?;
            // If the queue's owner is destroyed meanwhile, the wait goes on, as in the kernel.
            Ok(taken.ok_or_else(|| (events.descriptor(), Arc::into_raw(events))))
        })?;
        let (descriptor, events) = match watched {
            Ok(event) => return Some(event),
            Err(sleep) => sleep,
        };
        let mut unit = 0u64;
        // SAFETY: the buffer has those eight bytes.
        let has_unit = unsafe { crate::hooks::read(descriptor, (&raw mut unit).cast(), 8) } > 0;
        // SAFETY: this takes back the reference that was set aside above.
        let wake = || Ok(unsafe { Arc::from_raw(events) }.wake(has_unit, Pending::hand_over));
        let taken = shielded(verb, wake)?;
        if taken.is_some() || !has_unit {
            return taken;
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ibv_get_async_event(
    context: &Context,
    event: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let locate = || context.session().map(|session| session.events.clone());
    let taken = wait_for_event("ibv_get_async_event", locate, |_| Ok(()));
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
    events: Arc<Events>,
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
        let (session, events) = (context.session()?, Arc::new(Events::new()?));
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
    let locate = || channel.adapter().map(|_| channel.events.clone());
    let wait_briefly = |events: &Events| match events.is_empty() && events.seems_to_block() {
        true => channel.adapter()?.wait_briefly(|| !events.is_empty()),
        false => Ok(()),
    };
    let taken = wait_for_event("ibv_get_cq_event", locate, wait_briefly);
    let Some((_, element)) = taken else { return -1 };
    // SAFETY: only CQs use a channel, and this one cannot go until the event is acknowledged.
    cq_context.write(unsafe { (**cq.write(element.cast())).cq_context });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(cq: &Object<Cq>, events: u32) {
    cq.source.acknowledge(events, member!(cq, base.comp_events_completed));
}
