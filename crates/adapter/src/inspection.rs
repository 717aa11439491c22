//! Describes this process's objects, chiefly for `softhca status`.

use crate::Adapter;
use crate::device::State;
use crate::paths::Paths;
use crate::queue_pairs::Qp;
use crate::resources::Resources;
use protocol::Reach;
use protocol::status::{Depth, DmaHandleStatus, Objects, QpPeer, QpStatus, RegionStatus};
use transport::{Receives, Region};
use wire::Key;

impl Adapter {
    /// Whether any completion queue has an entry, counting all that peers have sent so far.
    pub fn has_unpolled_completions(&self) -> bool {
        let mut state = self.lock();
        state.catch_up();
        state.resources.cqs.iter().any(|(_, queue)| queue.len() > 0)
    }

    /// Shows a DMA handle in `softhca status`, until the result is given back.
    pub fn list_dma_handle(&self, handle: DmaHandleStatus) -> usize {
        self.lock().resources.dma_handles.insert(handle)
    }

    pub fn unlist_dma_handle(&self, listing: usize) {
        self.lock().resources.dma_handles.remove(listing);
    }
}

impl State {
    pub fn objects(&mut self) -> Objects {
        let Self { qps, resources, paths, .. } = self;
        let listed_qps = qps.iter().take(Objects::LONGEST_LIST);
        let listed_regions = resources.keys.regions().take(Objects::LONGEST_LIST);
        let listed_handles = resources.dma_handles.iter().take(Objects::LONGEST_LIST);
        Objects {
            qp_count: qps.iter().count() as u32,
            region_count: resources.keys.regions().count() as u32,
            qps: listed_qps.map(|qp| describe_qp(qp, resources, paths)).collect(),
            regions: listed_regions.map(describe_region).collect(),
            dma_handles: listed_handles.map(|(_, handle)| handle.clone()).collect(),
        }
    }
}

fn describe_qp(qp: &Qp, resources: &Resources, paths: &mut Paths) -> QpStatus {
    let (config, attributes) = (qp.core.config(), qp.core.query());
    let receives = match config.receives {
        Receives::Shared(srq, _) => &resources.srqs[srq.0 as usize].receives,
        _ => qp.core.receive_queue(),
    };
    let peer = qp.path.map(|path| QpPeer {
        qp: attributes.dest_qp.get(),
        address: match attributes.address.global {
            Some(global) => global.dgid.to_string(),
            None => format!("LID {}", attributes.address.dlid),
        },
        path: match paths.routes.get(&path, &paths.daemon).route.reach {
            Reach::Port { .. } => "direct",
            Reach::Network => "network",
            Reach::Group { .. } | Reach::Nowhere { .. } => "none",
        }
        .into(),
    });
    QpStatus {
        number: qp.core.number().get(),
        service: config.kind.to_string(),
        state: qp.core.state().to_string(),
        peer,
        send_queue: Depth {
            used: qp.core.outstanding_sends() as u32,
            capacity: config.capacities.max_send_wr,
        },
        receive_queue: Depth { used: receives.posted(), capacity: receives.depth() },
        starved: qp.starving,
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
    }
}

fn describe_region((key, region): (Key, Region)) -> RegionStatus {
    RegionStatus {
        key: key.0,
        address: region.iova,
        length: region.length,
        access: region.access.iter_names().map(|(name, _)| name.into()).collect(),
        cpu: region.cpu,
    }
}
