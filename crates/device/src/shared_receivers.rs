//! A device's copies of the receivers in XRC domains that span processes.
//!
//! Every change goes to the fabric first, even one that this process makes, and reaches all copies
//! as news. The copies share only the PSN that they expect, and each gets the packets for the SRQs
//! beside it.

use crate::error::Result;
use crate::events::Event;
use crate::host::Host;
use crate::shard::Shard;
use protocol::xrc::{Change, DomainId};
use protocol::{Lane, QpBlock};
use rustc_hash::FxHashMap;
use transport::{Path, QpConfig, QueuePair, Xrcd};
use wire::Qpn;

/// What the device calls each domain that it is in, and the lane of its copies.
pub type SharedDomains = FxHashMap<DomainId, (Xrcd, Lane)>;

impl<H: Host> Shard<H> {
    /// `path` is the way to the peer, if the change gives the receiver one.
    pub(crate) fn follow_receiver(
        &mut self,
        (xrcd, lane): (Xrcd, Lane),
        receiver: Qpn,
        change: Change,
        path: Option<Path>,
    ) -> Result {
        match change {
            Change::Created => {
                let index =
                    QpBlock::shared_index(receiver).expect("the fabric gives shared numbers");
                self.add_qp(
                    QueuePair::new(receiver, QpConfig::xrc_receiver(xrcd))?,
                    index,
                    lane,
                    None,
                );
            }
            Change::Modified(attributes) => self.modify_qp(receiver, &attributes, path)?,
            Change::Event(event) => {
                let (cookies, common) =
                    (&self.queues.qps.named(receiver)?.cookies, &self.queues.resources.common);
                cookies.iter().for_each(|&cookie| common.host.raise(Event::Qp(cookie, event)));
            }
            Change::Destroyed => self.remove_qp(receiver)?,
        }
        Ok(())
    }
}
