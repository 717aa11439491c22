//! Memory regions, in all the ways that they can be registered.

use super::buffers::{Buffer, DeviceMemory};
use super::call::{array, attempt, known_bits, or_errno, or_null};
use super::dma_handles::DmaHandle;
use super::domains::{Domain, Place};
use super::object::{Hold, Kind, Object, Owned, Rank, destroy, member};
use abi::*;
use device::{Backing, Registration, Result, require};
use libc::{c_int, c_void};
use runtime::Adapter;
use rustix::io::Errno;
use std::cell::Cell;
use std::mem::offset_of;
use transport::{Access, Pd, Sge};
use wire::Key;

pub struct Region {
    pub key: Key,
    // Only re-registration changes these, during which the program must leave the region alone.
    registration: Cell<Registration>,
    parent_domain: Cell<Option<Hold>>,
    /// On its DMA handle or its device memory.
    _hold: Option<Hold>,
}

impl Kind for Region {
    type C = ibv_mr;
    const NAME: &str = "memory region";
    const RANK: Rank = Rank::RegionOrSrq;
    const HANDLE_OFFSET: Option<usize> = Some(offset_of!(ibv_mr, handle));

    fn destroy(&self, adapter: &Adapter) -> Result {
        adapter.deregister(self.key)
    }

    fn close(&self, adapter: &Adapter) {
        adapter.close_region(self.key);
    }
}

fn of_program(address: *mut c_void, length: usize, iova: u64, access: u32) -> Registration {
    let (address, length) = (address.expose_provenance() as u64, length as u64);
    let access = Access::from_bits_retain(access);
    Registration {
        backing: Backing::Program,
        pd: Pd::default(),
        address,
        length,
        iova,
        access,
        cpu: None,
    }
}

fn register(
    domain: &Object<Domain>,
    registration: Registration,
    hold: Option<Hold>,
) -> Result<*mut Object<Region>> {
    let Place { session, context, c, pd, hold: parent_domain } = domain.place()?;
    let registration = Registration { pd, ..registration };
    let key = session.adapter.register(&registration)?;
    let address = if registration.backing == Backing::Program { registration.address } else { 0 };
    let region = Region {
        key,
        registration: registration.into(),
        parent_domain: parent_domain.into(),
        _hold: hold,
    };
    Ok(Object::create(&session, region, |handle| ibv_mr {
        context,
        pd: c,
        addr: std::ptr::with_exposed_provenance_mut(address as usize),
        length: registration.length as usize,
        handle,
        lkey: key.0,
        rkey: key.0,
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr(
    domain: &Object<Domain>,
    address: *mut c_void,
    length: usize,
    access: u32,
) -> *mut Object<Region> {
    ibv_reg_mr_iova2(domain, address, length, address.addr() as u64, access)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova(
    domain: &Object<Domain>,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut Object<Region> {
    ibv_reg_mr_iova2(domain, address, length, iova, access)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova2(
    domain: &Object<Domain>,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut Object<Region> {
    or_null("ibv_reg_mr", || register(domain, of_program(address, length, iova, access), None))
}

/// Reads only the members that the mask names: an older caller's struct ends sooner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_ex(
    domain: &Object<Domain>,
    wanted: &ibv_mr_init_attr,
) -> *mut Object<Region> {
    or_null("ibv_reg_mr_ex", || {
        let mask = wanted.comp_mask;
        let has = |bit| mask & bit != 0;
        known_bits("comp_mask", mask, (IBV_REG_MR_MASK_BUF << 1) - 1, Errno::OPNOTSUPP)?;
        let dma_buf = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET;
        require!(
            mask & !IBV_REG_MR_MASK_DMAH != dma_buf | IBV_REG_MR_MASK_IOVA,
            OPNOTSUPP,
            "the device does not support dma-buf"
        );
        require!(
            has(IBV_REG_MR_MASK_ADDR) && !has(dma_buf),
            INVAL,
            "comp_mask must name either addr, or fd with fd_offset and iova"
        );
        let iova = if has(IBV_REG_MR_MASK_IOVA) { wanted.iova } else { wanted.addr.addr() as u64 };
        let mut registration = of_program(wanted.addr, wanted.length, iova, wanted.access);
        if has(IBV_REG_MR_MASK_BUF) {
            // SAFETY: the struct names a live buffer.
            check_in_buffer(unsafe { Object::<Buffer>::at(wanted.buf) }?, domain, &registration)?;
        }
        if !has(IBV_REG_MR_MASK_DMAH) {
            return register(domain, registration, None);
        }
        // SAFETY: the struct names a live handle.
        let handle = unsafe { Object::<DmaHandle>::of(domain.context().c(), wanted.dmah) }?;
        let on_demand = registration.access.contains(Access::ON_DEMAND);
        require!(!on_demand, OPNOTSUPP, "an on-demand region cannot have a DMA handle");
        registration.cpu = handle.cpu;
        register(domain, registration, Some(handle.hold.clone()))
    })
}

fn check_in_buffer(buffer: &Buffer, domain: &Object<Domain>, part: &Registration) -> Result {
    require!(buffer.domain == domain.c(), INVAL, "the buffer was allocated in another domain");
    let end = part.address.checked_sub(buffer.address).and_then(|at| at.checked_add(part.length));
    require!(
        end.is_some_and(|end| end <= buffer.length),
        INVAL,
        "the range lies outside the buffer"
    );
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_buf_mr(
    domain: &Object<Domain>,
    buf: *mut c_void,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut Object<Region> {
    let comp_mask = IBV_REG_MR_MASK_BUF | IBV_REG_MR_MASK_ADDR;
    let wanted = ibv_mr_init_attr { length, access, comp_mask, addr, buf, ..<_>::default() };
    // SAFETY: the buffer is the caller's.
    unsafe { ibv_reg_mr_ex(domain, &wanted) }
}

pub extern "C" fn reg_dm_mr(
    domain: &Object<Domain>,
    memory: &Object<DeviceMemory>,
    offset: u64,
    length: usize,
    access: u32,
) -> *mut Object<Region> {
    or_null("ibv_reg_dm_mr", || {
        memory.checked_adapter()?;
        memory.check_context(domain.context().c())?;
        let registration = Registration {
            backing: Backing::Device,
            address: memory.locate(offset, length, Errno::INVAL)?,
            ..of_program(std::ptr::null_mut(), length, 0, access)
        };
        let zero_based = registration.access.contains(Access::ZERO_BASED);
        require!(zero_based, INVAL, "device memory needs IBV_ACCESS_ZERO_BASED");
        register(domain, registration, Some(memory.hold.clone()))
    })
}

pub extern "C" fn alloc_null_mr(domain: &Object<Domain>) -> *mut Object<Region> {
    let everything = of_program(std::ptr::null_mut(), usize::MAX, 0, 0);
    or_null("ibv_alloc_null_mr", || {
        register(domain, Registration { backing: Backing::Null, ..everything }, None)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_rereg_mr(
    region: &Object<Region>,
    flags: u32,
    domain: Option<&Object<Domain>>,
    address: *mut c_void,
    length: usize,
    access: u32,
) -> c_int {
    let [moves, changes_domain, changes_access] =
        [IBV_REREG_MR_CHANGE_TRANSLATION, IBV_REREG_MR_CHANGE_PD, IBV_REREG_MR_CHANGE_ACCESS]
            .map(|flag| flags & flag != 0);
    let mut failure = IBV_REREG_MR_ERR_INPUT;
    let done = attempt("ibv_rereg_mr", || {
        let mut new = region.registration.get();
        known_bits("flags", flags, IBV_REREG_MR_FLAGS_SUPPORTED, Errno::INVAL)?;
        require!(new.backing == Backing::Program, INVAL, "this kind of region cannot change");
        require!(!moves || (!address.is_null() && length > 0), INVAL, "the new range is empty");
        require!(changes_access || access == 0, INVAL, "access needs IBV_REREG_MR_CHANGE_ACCESS");
        require!(!changes_domain || domain.is_some(), INVAL, "the new domain is NULL");

        failure = IBV_REREG_MR_ERR_CMD;
        if changes_access {
            new.access = Access::from_bits_retain(access);
        }
        if moves {
            let start = address.expose_provenance() as u64;
            (new.address, new.iova, new.length) = (start, start, length as u64);
        }
        let place = domain.filter(|_| changes_domain).map(|domain| domain.place()).transpose()?;
        place.as_ref().map(|place| region.check_context(place.context)).transpose()?;
        new.pd = place.as_ref().map_or(new.pd, |place| place.pd);
        region.checked_adapter()?.reregister(region.key, &new, moves)?;

        region.registration.set(new);
        if moves {
            member!(region, addr).set(address);
            member!(region, length).set(length);
        }
        if let Some(place) = place {
            member!(region, pd).set(place.c);
            region.parent_domain.set(place.hold);
        }
        Ok(())
    });
    done.map_or(failure, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dereg_mr(region: Option<Owned<Region>>) -> c_int {
    destroy("ibv_dereg_mr", region)
}

/// The pages are there when this returns, whether or not the caller asked to wait.
pub unsafe extern "C" fn advise_mr(
    domain: &Object<Domain>,
    advice: u32,
    flags: u32,
    list: *const Sge,
    count: u32,
) -> c_int {
    or_errno("ibv_advise_mr", || {
        require!(
            advice <= IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
            OPNOTSUPP,
            "advice {advice} is unknown"
        );
        known_bits("flags", flags, IBV_ADVISE_MR_FLAG_FLUSH, Errno::INVAL)?;
        let Place { session, pd, .. } = domain.place()?;
        let write = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
        let fault = advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT;
        // SAFETY: the list has that many elements.
        session.adapter.prefetch(pd, unsafe { array(list, count as usize) }, write, fault)
    })
}
