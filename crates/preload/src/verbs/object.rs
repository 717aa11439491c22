//! The objects that verbs hand out: a C struct, followed by what we know of it.

use super::call::{clear_up, invalid};
use super::events::Source;
use super::interruption::is_interrupting;
use super::process::{Session, generation};
use abi::ibv_context;
use device::{Error, Result, require};
use libc::c_int;
use os::lock::lock;
use runtime::Adapter;
use rustix::io::Errno;
use std::cell::{Cell, UnsafeCell};
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

pub trait Kind: Sized + 'static {
    type C;
    const NAME: &str;
    const RANK: Rank;
    const SURVIVES_FORK: bool = false;
    /// Where the C struct has the number by which libibverbs would name it to the kernel.
    const HANDLE_OFFSET: Option<usize> = None;

    /// Undoes the object, or refuses and leaves it whole.
    fn destroy(&self, adapter: &Adapter) -> Result;

    /// Its destruction is postponed: does what cannot wait, without taking a lock.
    fn close(&self, _: &Adapter) {}

    /// If it has events.
    fn source(&self) -> Option<&Source> {
        None
    }

    /// Its context is closing: drops whatever would make `destroy` refuse.
    fn abandon(&self, _: &Adapter) {}
}

/// The order in which closing a context destroys what is left. Nothing uses an earlier rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    User,
    RegionOrSrq,
    Store,
    ParentDomain,
    Foundation,
}

#[repr(C)]
pub struct Object<K: Kind> {
    /// The program may write to parts of this at any time.
    c: UnsafeCell<K::C>,
    generation: u32,
    adapter: &'static Adapter,
    kind: K,
    session: Arc<Session>,
    handle: u32,
}

/// One member of an object's C struct, as a `Cell`. Other threads may be using the others.
macro_rules! member {
    ($object:expr, $($name:ident).+) => {{
        let c = $object.c();
        // SAFETY: the manual pages keep the program off a member during the verbs that use it.
        unsafe { &*$crate::verbs::object::as_cell(&raw mut (*c).$($name).+) }
    }};
}
pub(super) use member;

#[inline(always)]
pub fn as_cell<T>(place: *mut T) -> *const Cell<T> {
    place.cast()
}

/// A session's note of an object, so that it can be destroyed with its context.
#[derive(Clone, Copy)]
pub struct Leftover {
    pub rank: Rank,
    address: usize,
    discard: unsafe fn(usize),
}

impl Leftover {
    /// # Safety
    /// The program must be done with the object.
    pub unsafe fn discard(self) {
        // SAFETY: the function was made for this object's type.
        unsafe { (self.discard)(self.address) }
    }
}

impl<K: Kind> Object<K> {
    /// `describe` makes the C struct from the object's handle.
    pub fn create(
        session: &Arc<Session>,
        kind: K,
        describe: impl FnOnce(u32) -> K::C,
    ) -> *mut Self {
        Self::create_as(K::RANK, session, kind, describe)
    }

    pub fn create_as(
        rank: Rank,
        session: &Arc<Session>,
        kind: K,
        describe: impl FnOnce(u32) -> K::C,
    ) -> *mut Self {
        let mut objects = lock(&session.objects);
        let handle = objects.vacant_key() as u32;
        let object = Box::into_raw(Box::new(Self {
            c: describe(handle).into(),
            generation: generation(),
            adapter: session.adapter,
            kind,
            session: session.clone(),
            handle,
        }));
        objects.insert(Leftover {
            rank,
            address: object.expose_provenance(),
            discard: Self::discard,
        });
        object
    }

    /// An object that the program names inside a struct.
    ///
    /// # Safety
    /// The pointer must be null, or come from a verb that makes this kind and not be destroyed.
    #[inline(always)]
    pub unsafe fn at<'a, C>(pointer: *mut C) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let object = unsafe { pointer.cast::<Self>().as_ref() };
        let object = object.ok_or_else(|| invalid(format!("the {} is NULL", K::NAME)))?;
        if !K::SURVIVES_FORK {
            object.adapter()?;
        }
        Ok(object)
    }

    /// An object that the program names to a verb of `context`. As in the kernel, each context has
    /// handles of its own (`lookup_get_idr_uobject`).
    ///
    /// # Safety
    /// As for [`at`](Self::at).
    pub unsafe fn of<'a, C>(context: *mut ibv_context, pointer: *mut C) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::at(pointer) }?;
        object.check_handle()?;
        object.check_context(context).map(|()| object)
    }

    pub fn check_context(&self, context: *mut ibv_context) -> Result {
        let is_own = self.session.context == context.addr();
        require!(is_own, NOENT, "the {} belongs to another context", K::NAME);
        Ok(())
    }

    pub fn check_handle(&self) -> Result {
        // SAFETY: the offset is that of a `u32` in the struct.
        let read = |offset| unsafe { self.c().byte_add(offset).cast::<u32>().read() };
        match K::HANDLE_OFFSET.map(read).filter(|&handle| handle != self.handle) {
            None => Ok(()),
            Some(handle) => Err(Error::new(
                Errno::NOENT,
                format!("the {}'s handle has been overwritten with {handle:#x}", K::NAME),
            )),
        }
    }

    /// For a verb that would go to the kernel. Posting and polling never look at a handle.
    pub fn checked_adapter(&self) -> Result<&'static Adapter> {
        self.check_handle()?;
        self.adapter()
    }

    #[inline(always)]
    pub fn adapter(&self) -> Result<&'static Adapter> {
        if self.is_inherited() { Err(inherited(K::NAME)) } else { Ok(self.adapter) }
    }

    /// The one that it was made in, unless that is the parent's.
    pub fn session(&self) -> Option<&Arc<Session>> {
        (!self.is_inherited()).then_some(&self.session)
    }

    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    #[inline(always)]
    pub fn c(&self) -> *mut K::C {
        self.c.get()
    }

    unsafe fn discard(address: usize) {
        // SAFETY: the address is that of a live object of this kind.
        let object = unsafe { &*std::ptr::with_exposed_provenance::<Self>(address) };
        object.kind.abandon(object.adapter);
        if let Some(source) = object.kind.source() {
            source.forgive();
        }
        // One that another context uses refuses, and stays.
        let _ = Owned(object.into()).release();
    }
}

#[cold]
fn inherited(name: &str) -> Error {
    Error::new(
        Errno::IO,
        format!("the {name} was made before fork, and only the parent can use it"),
    )
}

impl<K: Kind> Deref for Object<K> {
    type Target = K;

    #[inline(always)]
    fn deref(&self) -> &K {
        &self.kind
    }
}

/// An object that the program gives up.
#[repr(transparent)]
pub struct Owned<K: Kind>(NonNull<Object<K>>);

impl<K: Kind> Owned<K> {
    fn release(self) -> Result {
        // SAFETY: the object lives until the end of this function.
        let object = unsafe { self.0.as_ref() };
        // The parent still has it, and the child loses nothing by thinking that it has gone.
        if object.is_inherited() {
            return Ok(());
        }
        object.kind.destroy(object.adapter)?;
        if let Some(source) = object.kind.source() {
            source.retire();
        }
        lock(&object.session.objects).remove(object.handle as usize);
        // SAFETY: it came from `Box::into_raw`, and neither program nor adapter has it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        Ok(())
    }
}

pub fn destroy<K: Kind>(verb: &'static str, object: Option<Owned<K>>) -> c_int {
    // SAFETY: it lives until it is released.
    let living = object.as_ref().map(|object| unsafe { object.0.as_ref() });
    let intact = living.map_or(Ok(()), Object::check_handle);
    if let Some(object) =
        living.filter(|object| is_interrupting() && intact.is_ok() && !object.is_inherited())
    {
        object.kind.close(object.adapter);
    }
    let is_null = || invalid(format!("the {} is NULL", K::NAME));
    clear_up(verb, move || intact.and(object.ok_or_else(is_null))?.release())
}

/// Counts the users of an object that the adapter does not know. Each user keeps a clone.
#[derive(Clone, Default)]
pub struct Hold(Arc<()>);

impl Hold {
    pub fn check_unused(&self, name: &str, user: &str) -> Result {
        let users = Arc::strong_count(&self.0) - 1;
        require!(users == 0, BUSY, "the {name} is still in use by {users} × {user}");
        Ok(())
    }
}
