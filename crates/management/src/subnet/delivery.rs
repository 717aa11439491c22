//! Carries MADs from port to port, and to the agent that is to have them.

use super::counters::Traffic;
use super::forwarding::{End, Hazard, Trace};
use super::{Path, Subnet};
use crate::topology::PortId;
use wire::mad::smp::{DirectedRoute, MAX_HOPS, Smp};
use wire::mad::subnet::attribute;
use wire::mad::{Class, MAD_SIZE, MadHeader, Method, Status, opa};
use wire::{Address, GlobalRoute, Lid, PortState, QKey, Qpn};

const DETH_SIZE: usize = 8;

/// A MAD at the port that sends it, or that it has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    pub port: PortId,
    pub peer: Peer,
    pub bytes: Vec<u8>,
}

/// The other end of a MAD: where to send it, or where to send its answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub address: Address,
    pub qp: Qpn,
    pub qkey: QKey,
    /// In the table of the MAD's own port.
    pub pkey_index: u16,
}

/// The port can tell at once that it will not send this MAD. Other MADs are lost in silence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsendable;

impl Mad {
    /// Zeros if the MAD is too short to have a header.
    pub fn header(&self) -> MadHeader {
        MadHeader::of(&self.bytes).copied().unwrap_or_default()
    }

    /// Makes this Get or Set its own response.
    #[must_use]
    pub fn answered(mut self, outcome: Result<(), Status>) -> Self {
        if let Some(header) = MadHeader::of_mut(&mut self.bytes) {
            header.answer(outcome);
        }
        self
    }
}

impl Subnet {
    /// Sends a MAD from a host's software.
    pub fn send(&mut self, mad: Mad) -> Result<(), Unsendable> {
        let outcome = self.transmit(mad);
        while let Some(port) = self.retraining.pop() {
            self.retrain(port);
        }
        outcome
    }

    /// The next MAD that has reached a node and is not for its SMA or PMA.
    pub fn next_arrival(&mut self) -> Option<Mad> {
        self.arrivals.pop_front()
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    /// Sends a MAD from one of the subnet's own agents, which has nobody to tell of a failure.
    pub(super) fn emit(&mut self, mad: Mad) {
        let _ = self.transmit(mad);
    }

    fn transmit(&mut self, mut mad: Mad) -> Result<(), Unsendable> {
        let header = mad.header();
        let is_smp = header.class.is_subnet();
        let takes_opa = self.link.takes_opa_mads();
        let length = match header.base_version {
            MadHeader::INFINIBAND_VERSION => MAD_SIZE,
            MadHeader::OPA_VERSION if takes_opa => mad.bytes.len().next_multiple_of(opa::FLIT),
            _ => return Ok(()),
        };
        mad.bytes.resize(length, 0);
        let route = match is_smp {
            true => Smp::new(&mad.bytes).ok_or(Unsendable)?.route(),
            false if mad.peer.qp == Qpn::GENERAL_SERVICES && mad.peer.qkey.is_controlled() => None,
            false => return Ok(()),
        };

        let from = mad.port;
        let mut path = self.addressed(from, &mad.peer.address);
        let trace = match route {
            Some(route) => self.direct(&mut mad, route, &mut path)?,
            // This is how Omni-Path's tools reach their own port before it is active.
            None if takes_opa && path.dlid == Lid::PERMISSIVE => {
                path.slid = Lid::PERMISSIVE;
                Trace::of(|_| Ok(from))
            }
            None => {
                let needed = if is_smp { PortState::Init } else { PortState::Active };
                Trace::of(|hops| self.forward(from, path.dlid, needed, hops))
            }
        };
        let traffic = Traffic { packets: 1, bytes: length as u64 };
        self.count(&trace, traffic.with_headers(path.overhead() + DETH_SIZE), false);
        let pkey = self.endpoint(from).pkeys.get(usize::from(mad.peer.pkey_index)).copied();
        if let Some(observer) = &self.observer {
            observer(&path, pkey.unwrap_or_default(), &mad);
        }
        let Ok(to) = trace.end else { return Ok(()) };
        if route.is_none() && path.dlid != Lid::PERMISSIVE {
            if self.check_gids(&mut path, from, to).is_err() {
                return Ok(());
            }
        } else {
            path.gids = None;
        }

        let is_local = route.map_or(to == from, |route| route.is_local());
        let pkey_index = if is_smp && is_local {
            if header.is_opa() && !self.admits_local_smp(to, path.slid, pkey) {
                return if route.is_some() { Err(Unsendable) } else { Ok(()) };
            }
            Some(mad.peer.pkey_index)
        } else {
            self.admit(to, &header, path.slid, pkey.unwrap_or_default())
        };
        if let Some(pkey_index) = pkey_index {
            let address = self.return_address(to, &path, &mad.peer.address);
            let (qp, qkey) = match is_smp {
                true => (Qpn::SUBNET, QKey(0)),
                false => (Qpn::GENERAL_SERVICES, QKey::GENERAL_SERVICES),
            };
            let peer = Peer { address, qp, qkey, pkey_index };
            self.arrive(Mad { port: to, peer, bytes: mad.bytes });
        }
        Ok(())
    }

    fn arrive(&mut self, mad: Mad) {
        let header = mad.header();
        match (header.class, header.method) {
            (class, Method::TRAP_REPRESS) if class.is_subnet() => {}
            (class, Method::GET | Method::SET)
                if class.is_subnet() && header.attribute_id != attribute::SM_INFO =>
            {
                self.serve_smp(mad);
            }
            (Class::PERFORMANCE, Method::GET | Method::SET) => self.serve_performance_query(mad),
            _ => self.arrivals.push_back(mad),
        }
    }

    /// The address by which the receiver at `to` can answer a packet that came along `path`.
    fn return_address(&self, to: PortId, path: &Path, sent: &Address) -> Address {
        let endpoint = self.endpoint(to);
        let global = path.gids.map(|(sgid, dgid)| {
            let own = endpoint.gids(self.link).iter().position(|&gid| gid == dgid);
            let real = sent.global.filter(|_| path.carries_grh());
            let made_up = GlobalRoute { hop_limit: 1, ..GlobalRoute::default() };
            GlobalRoute {
                dgid: sgid,
                sgid_index: own.unwrap_or(0) as u8,
                ..real.unwrap_or(made_up)
            }
        });
        Address {
            port: to.number,
            dlid: path.slid,
            service_level: sent.service_level,
            source_path_bits: if endpoint.owns(path.dlid) {
                endpoint.path_bits(path.dlid)
            } else {
                0
            },
            static_rate: 0,
            global,
        }
    }

    /// Takes a directed SMP along its whole route, or back. `path` becomes that of the last leg.
    fn direct(
        &self,
        smp: &mut Mad,
        mut route: DirectedRoute,
        path: &mut Path,
    ) -> Result<Trace, Unsendable> {
        let returning = smp.header().is_returning();
        let is_sound = match returning {
            true => route.hop_count <= MAX_HOPS,
            false => route.can_start_at(smp.port.number),
        };
        if !is_sound {
            return Err(Unsendable);
        }
        let (near, far) =
            if returning { (route.dlid, route.slid) } else { (route.slid, route.dlid) };
        let trace = Trace::of(|hops| {
            let mut at = smp.port;
            if near != Lid::PERMISSIVE && path.dlid != Lid::PERMISSIVE {
                at = self.forward(at, path.dlid, PortState::Init, hops)?;
            }
            at = self.follow(at, &mut route, returning, hops)?;
            (path.slid, path.dlid) = (Lid::PERMISSIVE, far);
            if far != Lid::PERMISSIVE {
                path.slid = self.endpoint(at).lid;
                at = self.forward(at, far, PortState::Init, hops)?;
            }
            Ok(at)
        });
        route.hop_pointer = if returning { 0 } else { route.hop_count + 1 };
        Smp::new(&mut smp.bytes[..]).ok_or(Unsendable)?.record_travel(&route);
        Ok(trace)
    }

    /// The stretch of a directed route that goes by port numbers.
    fn follow(
        &self,
        mut at: PortId,
        route: &mut DirectedRoute,
        returning: bool,
        hops: &mut Vec<(PortId, PortId)>,
    ) -> End {
        let count = usize::from(route.hop_count);
        for step in 1..=count {
            let number = match returning {
                true => route.return_path[count + 1 - step],
                false => route.initial_path[step],
            };
            let may_leave = match self.is_switch(at.node) {
                true => self.node(at.node).has_port(number),
                false => step == 1 && number == at.number,
            };
            if !may_leave {
                return Err((at, Hazard::NoEntry));
            }
            at = self.cross(PortId { node: at.node, number }, PortState::Init, hops)?;
            if !returning {
                route.return_path[step] = at.number;
            }
        }
        Ok(at)
    }
}
