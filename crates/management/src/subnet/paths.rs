//! Where an address vector leads, by what the manager has set.

use super::Subnet;
use super::counters::Traffic;
use super::forwarding::{Hazard, Trace};
use crate::topology::PortId;
use wire::link::LinkFormat;
use wire::{Address, Gid, Lid, PortState};

const GRH_SIZE: usize = 40;
/// The BTH and the ICRC, which every packet has.
const TRANSPORT_OVERHEAD: usize = 16;

/// How packets to an address look to their receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub slid: Lid,
    pub dlid: Lid,
    /// The source and destination GIDs, if the receiver is to see a GRH.
    pub gids: Option<(Gid, Gid)>,
}

impl Path {
    pub fn is_multicast(&self) -> bool {
        self.dlid.is_multicast()
    }

    /// Whether the GRH really travels. Omni-Path's receivers make one up for a 16B unicast.
    pub fn carries_grh(&self) -> bool {
        self.gids.is_some() && (self.format() == LinkFormat::Short || self.is_multicast())
    }

    /// The bytes that each packet has beyond its payload and extension headers.
    pub(super) fn overhead(&self) -> usize {
        self.format().size() + TRANSPORT_OVERHEAD + if self.carries_grh() { GRH_SIZE } else { 0 }
    }

    fn format(&self) -> LinkFormat {
        LinkFormat::between(self.slid, self.dlid)
    }
}

impl Subnet {
    /// The path from a host's port to `address`, and the port at which a unicast arrives or else
    /// why it is lost. A multicast "arrives" at its sender.
    pub fn path(&self, from: PortId, address: &Address) -> (Path, Result<PortId, String>) {
        let mut path = self.addressed(from, address);
        let end = match path.is_multicast() {
            true if self.port(from).state == PortState::Active => Ok(from),
            true => Err((from, Hazard::PortNotReady)),
            false => self.forward(from, path.dlid, PortState::Active, &mut Vec::new()),
        };
        let end =
            end.map_err(|(port, hazard)| self.explain(port, hazard, path.dlid)).and_then(|to| {
                let name = &self.node(to.node).identity.description;
                if self.host(to.node).is_none() {
                    return Err(format!("LID {} is {name:?}, which is not a host", path.dlid));
                }
                self.check_gids(&mut path, from, to).map(|()| to)
            });
        (path, end)
    }

    /// Whether a multicast from one host's port reaches another's.
    ///
    /// A group that no manager has set up reaches whatever a unicast would.
    pub fn multicast_reaches(&self, from: PortId, address: &Address, to: PortId) -> bool {
        match self.flood(from, self.addressed(from, address).dlid) {
            Some(hops) => from == to || hops.iter().any(|&(_, receiver)| receiver == to),
            None => {
                self.forward(from, self.endpoint(to).lid, PortState::Active, &mut Vec::new())
                    == Ok(to)
            }
        }
    }

    /// Counts payload that went to `address`, and that came back from it, along the way.
    pub fn credit(&mut self, from: PortId, address: &Address, sent: Traffic, returned: Traffic) {
        let path = self.addressed(from, address);
        let out = Trace::of(|hops| match self.flood(from, path.dlid) {
            Some(tree) => {
                *hops = tree;
                Ok(from)
            }
            None if path.is_multicast() => self.cross(from, PortState::Active, hops),
            None => self.forward(from, path.dlid, PortState::Active, hops),
        });
        self.count(&out, sent.with_headers(path.overhead()), path.is_multicast());
        if let (Ok(to), false) = (out.end, path.is_multicast()) {
            let back = Trace::of(|hops| self.forward(to, path.slid, PortState::Active, hops));
            self.count(&back, returned.with_headers(path.overhead()), false);
        }
    }

    /// The addresses that the sender puts in its packets.
    pub(super) fn addressed(&self, from: PortId, address: &Address) -> Path {
        let endpoint = self.endpoint(from);
        let gids = address.global.map(|global| {
            let table = endpoint.gids(self.link);
            (table.get(usize::from(global.sgid_index)).copied().unwrap_or(Gid::ZERO), global.dgid)
        });
        let in_gid = gids.filter(|_| self.link.takes_opa_mads()).and_then(|(_, gid)| gid.opa_lid());
        let slid = endpoint.source_lid(address.source_path_bits);
        Path { slid, dlid: in_gid.unwrap_or(address.dlid), gids }
    }

    /// Does what the receiver does about the GRH: checks a real one, or makes one up.
    pub(super) fn check_gids(
        &self,
        path: &mut Path,
        from: PortId,
        to: PortId,
    ) -> Result<(), String> {
        let table = self.endpoint(to).gids(self.link);
        match path.gids {
            _ if path.format() == LinkFormat::Long && !path.is_multicast() => {
                let source = Gid::opa(self.endpoint(from).subnet_prefix, path.slid);
                path.gids = Some((source, table[0]));
                Ok(())
            }
            None if path.is_multicast() => Err("a multicast needs a GRH".into()),
            None => Ok(()),
            Some((Gid::ZERO, _)) => Err("the address names no source GID in use".into()),
            Some((_, dgid)) if path.is_multicast() && dgid.is_multicast() => Ok(()),
            Some((_, dgid)) => {
                let answers_to = |gid: &Gid| {
                    let link_local = Gid::new(Gid::DEFAULT_PREFIX, gid.interface_id());
                    *gid != Gid::ZERO && (dgid == *gid || dgid == link_local)
                };
                let stranger = || format!("LID {} does not have the GID {dgid}", path.dlid);
                table.iter().any(answers_to).then_some(()).ok_or_else(stranger)
            }
        }
    }

    fn explain(&self, port: PortId, hazard: Hazard, dlid: Lid) -> String {
        let name = &self.node(port.node).identity.description;
        match (hazard, self.port(port).state) {
            (Hazard::PortNotReady, PortState::Down) => {
                format!("port {} of {name:?} is down", port.number)
            }
            (Hazard::PortNotReady, _) => {
                format!("no subnet manager has made port {} of {name:?} active", port.number)
            }
            _ if dlid == Lid::NONE && self.link.takes_opa_mads() => {
                "the destination LID is 0; address an extended LID by its OPA GID, at index 1"
                    .into()
            }
            (Hazard::NoEntry, _) => format!("switch {name:?} has no route to LID {dlid}"),
            (Hazard::Loop, _) => format!("the route to LID {dlid} loops through {name:?}"),
            (Hazard::WrongHost, _) => {
                format!("the route to LID {dlid} ends at {name:?}, which does not have that LID")
            }
        }
    }
}
