//! XRC domains, and the handles of their receivers.
//!
//! A domain without a file is the device's own, and its receivers are like other queue pairs. One
//! with a file belongs to the fabric, and so do its receivers: see [`crate::shared_receivers`].

use super::queue_pairs::QpHandle;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::events::Cookie;
use crate::host::Host;
use crate::registry::{Registry, Tie, Tied, XrcDomain};
use crate::require;
use protocol::xrc::{DomainId, FileIdentity, Opening, Reply, Request};
use rustix::io::Errno;
use transport::{Receives, Xrcd};
use wire::Qpn;

impl<H: Host> Device<H> {
    /// Opening the same file again gives the same domain. Each opening needs its own close.
    pub fn open_xrcd(&self, file: Option<FileIdentity>, opening: Opening) -> Result<Xrcd> {
        let registry = &mut *self.registry()?;
        let fresh = XrcDomain { shared: None, handles: 1, tied: Tied::default() };
        let fresh = Xrcd(registry.xrcds.insert(fresh) as u32);
        let Some(file) = file else { return Ok(fresh) };
        let joined = self.join(registry, fresh, Request::Join(file, opening));
        if !matches!(joined, Ok(xrcd) if xrcd == fresh) {
            registry.remove(Tie::Xrcd(fresh));
        }
        joined
    }

    /// Returns `fresh`, unless the device is in that domain already.
    fn join(&self, registry: &mut Registry, fresh: Xrcd, request: Request) -> Result<Xrcd> {
        let lane = self.tie(registry, &[Tie::Xrcd(fresh)])?;
        // No news of the domain can be taken before it is listed.
        let mut domains = self.shared_domains();
        let Reply::Domain(id) = self.host().ask_about_xrc(request)? else {
            return Err(unexpected());
        };
        let (xrcd, _) = *domains.entry(id).or_insert((fresh, lane));
        let domain = registry.xrcd(xrcd)?;
        domain.handles += u32::from(domain.shared.replace(id).is_some());
        Ok(xrcd)
    }

    pub fn close_xrcd(&self, xrcd: Xrcd) -> Result {
        let mut registry = self.registry_to_clear_up()?;
        let domain = registry.xrcd(xrcd)?;
        if domain.handles > 1 {
            domain.handles -= 1;
            return Ok(());
        }
        domain.tied.users.check_none("XRC domain")?;
        if let Some(id) = domain.shared {
            self.shared_domains().remove(&id);
            // A daemon that has gone has forgotten the domain too.
            let _ = self.host().ask_about_xrc(Request::Leave(id));
            let mut shard = self.lock(domain.tied.home.get())?;
            for copy in shard.queues.qps.find(|qp| qp.config().receives == Receives::Domain(xrcd)) {
                shard.remove_qp(copy)?;
            }
        }
        registry.remove(Tie::Xrcd(xrcd));
        Ok(())
    }

    pub(crate) fn create_shared_receiver(
        &self,
        domain: &mut XrcDomain,
        id: DomainId,
        cookie: Cookie,
    ) -> Result<QpHandle> {
        match self.host().ask_about_xrc(Request::Create(id))? {
            Reply::Receiver(number) => self.add_shared_handle(domain, number, cookie),
            _ => Err(unexpected()),
        }
    }

    /// Makes another handle for an XRC receiver, which lives until each has been destroyed.
    pub fn open_qp(&self, xrcd: Xrcd, number: Qpn, cookie: Cookie) -> Result<QpHandle> {
        let mut registry = self.registry()?;
        let domain = registry.xrcd(xrcd)?;
        if let Some(id) = domain.shared {
            self.host().ask_about_xrc(Request::Open(id, number))?;
            return self.add_shared_handle(domain, number, cookie);
        }
        let lane = registry.numbers.lane(number).ok_or_else(Error::no_such("queue pair"))?;
        let mut shard = self.lock(lane)?;
        let qp = shard.queues.qps.named(number)?;
        let belongs = qp.core.config().receives == Receives::Domain(xrcd);
        require!(belongs, INVAL, "QP {number} is not a receiver in this XRC domain");
        qp.cookies.push(cookie);
        Ok(QpHandle { number, lane })
    }

    fn add_shared_handle(
        &self,
        domain: &mut XrcDomain,
        number: Qpn,
        cookie: Cookie,
    ) -> Result<QpHandle> {
        let lane = domain.tied.home.get();
        self.lock(lane)?.queues.qps.named(number)?.cookies.push(cookie);
        domain.tied.users.qps += 1;
        Ok(QpHandle { number, lane })
    }
}

fn unexpected() -> Error {
    Error::new(Errno::PROTO, "the fabric gave an unexpected reply about an XRC domain")
}
