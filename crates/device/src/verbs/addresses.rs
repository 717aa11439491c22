//! Addresses, address handles and multicast groups.

use super::queue_pairs::QpHandle;
use crate::common::port_of;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::require;
use protocol::{LinkKind, Subscription};
use rustix::io::Errno;
use transport::{Path, Pd, QpKind, limits};
use wire::{Address, Gid, Lid};

impl<H: Host> Device<H> {
    pub(crate) fn path(&self, address: &Address) -> Result<(Path, Option<u8>)> {
        self.follow_fabric()?;
        self.check_working()?;
        self.common.path(address)
    }

    /// The handle is the returned value. Requests copy it, so it may go while they wait.
    pub fn create_address_handle(&self, pd: Pd, address: &Address) -> Result<Path> {
        // `mlx5_create_ah` keeps the hop limit that it was given.
        let (path, _) = self.path(address)?;
        let mut registry = self.registry()?;
        let (users, limit) = (registry.pd(pd)?, limits::ADDRESS_HANDLES);
        require!(
            users.address_handles < limit,
            NOMEM,
            "a domain can have at most {limit} address handles"
        );
        users.address_handles += 1;
        Ok(path)
    }

    pub fn destroy_address_handle(&self, pd: Pd) -> Result {
        self.registry_to_clear_up()?.pd(pd)?.address_handles -= 1;
        Ok(())
    }

    pub fn attach_multicast(&self, qp: QpHandle, group: Gid, lid: Lid) -> Result {
        let (attributes, config) = self.query_qp(qp)?;
        // Before INIT a queue pair has no port yet.
        let (kind, port) = (config.kind, attributes.port.max(1));
        require!(
            kind == QpKind::Ud,
            INVAL,
            "only a UD QP can join a multicast group, and this is {kind}"
        );
        require!(group.is_multicast(), INVAL, "{group} is not a multicast GID");
        let on_roce = port_of(&*self.description()?, port)?.link == LinkKind::Roce;
        require!(on_roce || lid.is_multicast(), INVAL, "{lid} is not a multicast LID");

        let mut registry = self.registry()?;
        let attached = registry.groups.get(&(port, group)).map_or(&[][..], Vec::as_slice);
        if attached.contains(&(qp.number, qp.lane)) {
            return Ok(());
        }
        let (qps, groups) = (limits::QPS_IN_GROUP, limits::MULTICAST_GROUPS);
        require!(
            attached.len() < qps as usize,
            NOMEM,
            "a group can have at most {qps} QPs of one process"
        );
        let has_room = !attached.is_empty() || registry.groups.len() < groups as usize;
        require!(has_room, NOMEM, "a process can join at most {groups} groups");
        if attached.iter().all(|&(_, lane)| lane != qp.lane) {
            self.host().subscribe(Subscription { port, group, lane: qp.lane })?;
        }
        registry.groups.entry((port, group)).or_default().push((qp.number, qp.lane));
        self.lock(qp.lane)?.queues.groups.entry(group).or_default().push(qp.number);
        Ok(())
    }

    pub fn detach_multicast(&self, qp: QpHandle, group: Gid) -> Result {
        let mut registry = self.registry_to_clear_up()?;
        let joined = registry.groups_of(qp.number).find(|&(_, joined)| joined == group);
        let (port, _) = joined.ok_or_else(|| {
            Error::new(Errno::INVAL, format!("the QP is not attached to {group}"))
        })?;

        let mut shard = self.lock(qp.lane)?;
        shard.catch_up();
        let groups = &mut shard.queues.groups;
        groups.entry(group).or_default().retain(|&other| other != qp.number);
        groups.extract_if(group..=group, |_, qps| qps.is_empty()).for_each(drop);
        drop(shard);

        let attached = registry.groups.entry((port, group)).or_default();
        attached.retain(|&(other, _)| other != qp.number);
        if attached.iter().all(|&(_, lane)| lane != qp.lane) {
            self.host().unsubscribe(Subscription { port, group, lane: qp.lane });
        }
        if attached.is_empty() {
            registry.groups.remove(&(port, group));
        }
        Ok(())
    }

    pub fn leave_every_group(&self, qp: QpHandle) -> Result {
        let groups: Vec<_> = self.registry_to_clear_up()?.groups_of(qp.number).collect();
        groups.into_iter().try_for_each(|(_, group)| self.detach_multicast(qp, group))
    }
}
