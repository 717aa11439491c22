//! Protection, parent, thread and XRC domains.

use super::call::{known_bits, or_null};
use super::context::Context;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy};
use super::process::{Session, generation};
use abi::*;
use device::{Error, Result, require};
use libc::c_int;
use protocol::xrc::{FileIdentity, Opening};
use runtime::Adapter;
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use std::borrow::Cow;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use transport::{Pd, Xrcd};

/// A protection domain, or a parent domain: another name for one, with a thread domain.
///
/// The adapter finds out by itself which queues a thread has to itself, and allocates them. So
/// neither the thread domain nor a parent domain's allocators change anything. The manual pages
/// leave both to the device.
pub struct Domain {
    /// The generation that it was made in, then the adapter's number for it. Parents share it.
    number: Arc<AtomicU64>,
    /// For a parent domain, its holds on the protection domain and the thread domain.
    parts: Option<(Hold, Option<Hold>)>,
    hold: Hold,
}

impl Kind for Domain {
    type C = ibv_pd;
    const NAME: &str = "protection domain";
    const RANK: Rank = Rank::Foundation;
    const SURVIVES_FORK: bool = true;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_pd, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        if self.parts.is_some() {
            return self.hold.check_unused("parent domain", "object");
        }
        self.hold.check_unused(Self::NAME, "parent domain")?;
        adapter.deallocate_pd(Pd(self.number.load(Relaxed) as u32))
    }
}

/// What an object needs in order to be made in a domain.
pub struct Place<'a> {
    pub session: Cow<'a, Arc<Session>>,
    pub context: *mut ibv_context,
    pub c: *mut ibv_pd,
    pub pd: Pd,
    /// The adapter counts a protection domain's users, but it knows of no parent domain.
    pub hold: Option<Hold>,
}

fn numbered(pd: Pd) -> u64 {
    u64::from(generation()) << 32 | u64::from(pd.0)
}

impl Object<Domain> {
    pub fn context(&self) -> &Context {
        // SAFETY: nobody changes this member, and a context outlives its domains.
        unsafe { &*(*self.c()).context.cast() }
    }

    /// librdmacm keeps one domain for all of a program's life, so a forked child gets a twin of it.
    pub fn place(&self) -> Result<Place<'_>> {
        self.check_handle()?;
        let session = match self.session() {
            Some(session) => Cow::Borrowed(session),
            None => Cow::Owned(self.context().session()?),
        };
        let known = self.number.load(Relaxed);
        if known >> 32 != generation().into() {
            let twin = numbered(session.adapter.allocate_pd()?);
            let _ = self.number.compare_exchange(known, twin, Relaxed, Relaxed);
        }
        let (pd, hold) =
            (Pd(self.number.load(Relaxed) as u32), self.parts.as_ref().map(|_| self.hold.clone()));
        Ok(Place { session, context: self.context().c(), c: self.c(), pd, hold })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: &Context) -> *mut Object<Domain> {
    or_null("ibv_alloc_pd", || {
        let session = context.session()?;
        let number = Arc::new(numbered(session.adapter.allocate_pd()?).into());
        let domain = Domain { number, parts: None, hold: Hold::default() };
        Ok(Object::create(&session, domain, |handle| ibv_pd { context: context.c(), handle }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dealloc_pd(domain: Option<Owned<Domain>>) -> c_int {
    destroy("ibv_dealloc_pd", domain)
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: &Context,
    wanted: &ibv_parent_domain_init_attr,
) -> *mut Object<Domain> {
    or_null("ibv_alloc_parent_domain", || {
        // The last is for confidential guests, and other devices ignore it (`mlx5_alloc_parent_domain`).
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
            | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
            | IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC;
        known_bits("comp_mask", wanted.comp_mask, known, Errno::INVAL)?;
        // SAFETY: the struct names live objects.
        let (base, threads) = unsafe {
            let threads =
                (!wanted.td.is_null()).then(|| Object::<ThreadDomain>::of(context.c(), wanted.td));
            (Object::<Domain>::of(context.c(), wanted.pd)?, threads.transpose()?)
        };
        require!(base.parts.is_none(), INVAL, "pd is itself a parent domain");
        let parts = Some((base.hold.clone(), threads.map(|threads| threads.0.clone())));
        let parent = Domain { number: base.number.clone(), parts, hold: Hold::default() };
        let describe = |handle| ibv_pd { context: context.c(), handle };
        Ok(Object::create_as(Rank::ParentDomain, &context.session()?, parent, describe))
    })
}

pub struct ThreadDomain(Hold);

impl Kind for ThreadDomain {
    type C = ibv_td;
    const NAME: &str = "thread domain";
    const RANK: Rank = Rank::Foundation;

    fn destroy(&self, _: &Adapter) -> Result {
        self.0.check_unused(Self::NAME, "parent domain")
    }
}

pub extern "C" fn alloc_td(
    context: &Context,
    wanted: &ibv_td_init_attr,
) -> *mut Object<ThreadDomain> {
    or_null("ibv_alloc_td", || {
        known_bits("comp_mask", wanted.comp_mask, 0u32, Errno::INVAL)?;
        let domain = ThreadDomain(Hold::default());
        Ok(Object::create(&context.session()?, domain, |_| ibv_td { context: context.c() }))
    })
}

pub extern "C" fn dealloc_td(domain: Option<Owned<ThreadDomain>>) -> c_int {
    destroy("ibv_dealloc_td", domain)
}

pub struct XrcDomain {
    pub id: Xrcd,
    /// Keeps its inode's number from going to another file.
    _file: Option<OwnedFd>,
}

impl Kind for XrcDomain {
    type C = ibv_xrcd;
    const NAME: &str = "XRC domain";
    const RANK: Rank = Rank::Foundation;

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.close_xrcd(self.id)
    }
}

pub extern "C" fn open_xrcd(
    context: &Context,
    wanted: &ibv_xrcd_init_attr,
) -> *mut Object<XrcDomain> {
    or_null("ibv_open_xrcd", || {
        let needed = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        known_bits("comp_mask", wanted.comp_mask, needed, Errno::OPNOTSUPP)?;
        require!(wanted.comp_mask == needed, INVAL, "comp_mask must name both fd and oflags");
        let opening = match wanted.oflags {
            flags if flags & libc::O_CREAT == 0 => Opening::Existing,
            flags if flags & libc::O_EXCL == 0 => Opening::Either,
            _ => Opening::New,
        };
        let (identity, file) = (wanted.fd != -1).then(|| hold_file(wanted.fd)).transpose()?.unzip();
        let session = context.session()?;
        let domain = XrcDomain { id: session.adapter.open_xrcd(identity, opening)?, _file: file };
        Ok(Object::create(&session, domain, |_| ibv_xrcd { context: context.c() }))
    })
}

fn hold_file(descriptor: c_int) -> Result<(FileIdentity, OwnedFd)> {
    require!(descriptor >= 0, BADF, "fd is {descriptor}");
    // SAFETY: at worst the kernel answers EBADF.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) });
    let status = status.map_err(Error::from_system("look at fd"))?;
    // Closing a duplicate would drop the program's locks on the file.
    let file =
        open(format!("/proc/self/fd/{descriptor}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let file = file.map_err(Error::from_system("keep the file"))?;
    Ok((FileIdentity { device: status.st_dev, inode: status.st_ino }, os::kept::keep(file)))
}

pub extern "C" fn close_xrcd(domain: Option<Owned<XrcDomain>>) -> c_int {
    destroy("ibv_close_xrcd", domain)
}
