//! Address handles and multicast groups.

use crate::{Adapter, Result, require};
use protocol::{LinkKind, Request};
use transport::{Path, Pd, QpKind, limits};
use wire::{Address, Gid, Lid, Qpn};

impl Adapter {
    /// The handle is the returned value. Requests copy it, so it may go while they wait.
    pub fn create_address_handle(&self, pd: Pd, address: &Address) -> Result<Path> {
        let state = &mut *self.control()?;
        let (users, limit) = (state.resources.pd(pd)?, limits::ADDRESS_HANDLES);
        require!(
            users.address_handles < limit,
            NOMEM,
            "a domain can have at most {limit} address handles"
        );
        let path = state.paths.routes.path(address, &state.paths.daemon)?;
        users.address_handles += 1;
        Ok(path)
    }

    pub fn destroy_address_handle(&self, pd: Pd) -> Result {
        self.lock().resources.pd(pd)?.address_handles -= 1;
        Ok(())
    }

    pub fn attach_multicast(&self, qpn: Qpn, group: Gid, lid: Lid) -> Result {
        let state = &mut *self.control()?;
        state.catch_up();
        let qp = &state.qps.named(qpn)?.core;
        // Before INIT a queue pair has no port yet.
        let (kind, port) = (qp.config().kind, qp.attributes().port.max(1));
        require!(
            kind == QpKind::Ud,
            INVAL,
            "only a UD QP can join a multicast group, and this is {kind}"
        );
        require!(group.is_multicast(), INVAL, "{group} is not a multicast GID");
        let on_roce = state.paths.routes.port(port)?.link == LinkKind::Roce;
        require!(on_roce || lid.is_multicast(), INVAL, "{lid} is not a multicast LID");

        let attached = state.qps.groups.get(&(port, group)).map_or(&[][..], Vec::as_slice);
        if attached.contains(&qpn) {
            return Ok(());
        }
        let (qps, groups) = (limits::QPS_IN_GROUP, limits::MULTICAST_GROUPS);
        require!(
            attached.len() < qps as usize,
            NOMEM,
            "a group can have at most {qps} QPs of one process"
        );
        if attached.is_empty() {
            require!(
                state.qps.groups.len() < groups as usize,
                NOMEM,
                "a process can join at most {groups} groups"
            );
            state.paths.daemon.tell(Request::Subscribe { port, group })?;
        }
        state.qps.groups.entry((port, group)).or_default().push(qpn);
        state.qps.named(qpn)?.groups.push((port, group));
        Ok(())
    }

    pub fn leave_every_group(&self, qpn: Qpn) {
        let groups = self.lock().qps.get(qpn).map(|qp| qp.groups.to_vec());
        for (_, group) in groups.unwrap_or_default() {
            // It is attached, so this cannot fail.
            let _ = self.detach_multicast(qpn, group);
        }
    }

    pub fn detach_multicast(&self, qpn: Qpn, group: Gid) -> Result {
        let state = &mut *self.lock();
        state.catch_up();
        let groups = &mut state.qps.named(qpn)?.groups;
        let Some((port, _)) = groups.extract_if(.., |(_, joined)| *joined == group).next() else {
            return Err(crate::Error::new(
                rustix::io::Errno::INVAL,
                format!("the QP is not attached to {group}"),
            ));
        };
        let attached = state.qps.groups.entry((port, group)).or_default();
        attached.retain(|&other| other != qpn);
        if attached.is_empty() {
            state.qps.groups.remove(&(port, group));
            // A daemon that has gone sends nothing more either.
            let _ = state.paths.daemon.tell(Request::Unsubscribe { port, group });
        }
        Ok(())
    }
}
