//! Describes a device's objects for `softhca status`.

use crate::device::Device;
use crate::error::Result;
use crate::host::Host;
use crate::shard::Shard;
use protocol::status::{Depth, Objects, QpPeer, QpStatus, RegionStatus};
use std::collections::{BTreeMap, BTreeSet};
use transport::Region;
use wire::{Key, Qpn};

impl<H: Host> Device<H> {
    /// The device knows of no DMA handles.
    pub fn objects(&self) -> Result<Objects> {
        let (mut numbers, mut qps) = (BTreeSet::new(), BTreeMap::new());
        self.for_each_shard(|shard| {
            for qpn in shard.queues.qps.find(|_| true) {
                if numbers.insert(qpn) && qps.len() < Objects::LONGEST_LIST {
                    qps.extend(describe_qp(shard, qpn).map(|status| (qpn, status)));
                }
            }
        })?;
        let keys = self.common.keys();
        Ok(Objects {
            qp_count: numbers.len() as u32,
            region_count: keys.regions().count() as u32,
            qps: qps.into_values().collect(),
            regions: keys.regions().take(Objects::LONGEST_LIST).map(describe_region).collect(),
            dma_handles: Vec::new(),
        })
    }
}

fn describe_qp(shard: &mut Shard<impl Host>, qpn: Qpn) -> Option<QpStatus> {
    let path = shard.describe_path(qpn);
    let qp = shard.queues.qps.get(qpn)?;
    let (config, attributes) = (qp.core.config(), qp.core.query());
    let receives = qp.receives(&shard.queues.resources);
    let peer = path.map(|path| QpPeer {
        qp: attributes.dest_qp.get(),
        address: match attributes.address.global {
            Some(global) => global.dgid.to_string(),
            None => format!("LID {}", attributes.address.dlid),
        },
        path: path.into(),
    });
    Some(QpStatus {
        number: qpn.get(),
        service: config.kind.to_string(),
        state: qp.core.state().to_string(),
        peer,
        send_queue: Depth {
            used: qp.core.outstanding_sends() as u32,
            capacity: config.capacities.max_send_wr,
        },
        receive_queue: Depth { used: receives.posted(), capacity: receives.depth() },
        starved: qp.is_starving,
        max_rd_atomic: attributes.max_rd_atomic,
        max_dest_rd_atomic: attributes.max_dest_rd_atomic,
    })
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
