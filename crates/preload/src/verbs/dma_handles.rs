//! DMA handles, checked as Linux's RDMA core checks them.
//!
//! Of the hints, the CPU has an effect: the engine thread moves there to place a region's data.

use super::call::{known_bits, or_null};
use super::context::Context;
use super::object::{Hold, Kind, Object, Owned, Rank, destroy};
use abi::*;
use device::{Error, Result, require};
use libc::c_int;
use protocol::status::DmaHandleStatus;
use runtime::Adapter;
use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_getaffinity};

/// PCIe has four processing hints.
const LAST_HINT: u8 = 3;

pub struct DmaHandle {
    pub cpu: Option<u16>,
    pub hold: Hold,
    listing: usize,
}

impl Kind for DmaHandle {
    type C = ibv_dmah;
    const NAME: &str = "DMA handle";
    const RANK: Rank = Rank::Foundation;

    fn destroy(&self, adapter: &Adapter) -> Result {
        self.hold.check_unused(Self::NAME, "memory region")?;
        adapter.unlist_dma_handle(self.listing);
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_dmah(
    context: &Context,
    wanted: &ibv_dmah_init_attr,
) -> *mut Object<DmaHandle> {
    or_null("ibv_alloc_dmah", || {
        let ibv_dmah_init_attr { comp_mask, cpu_id, ph, tph_mem_type } = *wanted;
        let [cpu, hint, memory_type] = [
            IBV_DMAH_INIT_ATTR_MASK_CPU_ID,
            IBV_DMAH_INIT_ATTR_MASK_PH,
            IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE,
        ];
        known_bits("comp_mask", comp_mask, cpu | hint | memory_type, Errno::OPNOTSUPP)?;
        require!(
            comp_mask & memory_type == 0 || tph_mem_type <= IBV_TPH_MEM_TYPE_PM,
            OPNOTSUPP,
            "tph_mem_type is {tph_mem_type}, neither volatile nor persistent"
        );
        let cpu = (comp_mask & cpu != 0).then(|| allowed_cpu(cpu_id as usize)).transpose()?;
        require!(comp_mask & hint == 0 || ph <= LAST_HINT, INVAL, "ph is {ph}, above {LAST_HINT}");
        let session = context.session()?;
        let listing = session.adapter.list_dma_handle(DmaHandleStatus {
            cpu,
            processing_hint: (comp_mask & hint != 0).then_some(ph),
            persistent: (comp_mask & memory_type != 0)
                .then_some(tph_mem_type == IBV_TPH_MEM_TYPE_PM),
        });
        let handle = DmaHandle { cpu, hold: Hold::default(), listing };
        Ok(Object::create(&session, handle, |_| ibv_dmah { context: context.c() }))
    })
}

fn allowed_cpu(cpu: usize) -> Result<u16> {
    let allowed =
        sched_getaffinity(None).map_err(Error::from_system("read the thread's affinity"))?;
    if cpu < CpuSet::MAX_CPU && allowed.is_set(cpu) {
        return Ok(cpu as u16);
    }
    // SAFETY: it takes a plain number.
    let possible = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) } as usize;
    require!(cpu < possible, INVAL, "cpu_id is {cpu}, but the machine has {possible} CPUs");
    Err(Error::new(Errno::PERM, format!("CPU {cpu} is outside the calling thread's affinity")))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dealloc_dmah(handle: Option<Owned<DmaHandle>>) -> c_int {
    destroy("ibv_dealloc_dmah", handle)
}
