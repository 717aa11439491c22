//! Counts the MADs that the daemon carries, and writes them to the capture file.

use crate::traffic::{PortTraffic, Volume};
use management::cm::Path;
use management::subnet::Observer;
use os::capture::Capture;
use protocol::{LinkKind, NodeId};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use wire::capture::Framing;
use wire::link::LinkHeader;
use wire::packet::{Header, Service};
use wire::roce::{self, Envelope};
use wire::{Lid, PKey, Psn, QKey, Qpn};

const MANAGEMENT_LANE: u8 = 15;

pub struct Journal {
    link: LinkKind,
    pub capture: Option<Capture>,
    traffic: RefCell<FxHashMap<(NodeId, u8), PortTraffic>>,
    next_psn: Cell<Psn>,
}

/// The two ends of a MAD's way, where they are ports of this fabric.
#[derive(Clone, Copy)]
pub struct Ends {
    pub from: Option<(NodeId, u8)>,
    pub to: Option<(NodeId, u8)>,
}

impl Journal {
    pub fn new(link: LinkKind, capture: Option<Capture>) -> Self {
        Self { link, capture, traffic: RefCell::default(), next_psn: Cell::default() }
    }

    pub fn traffic(&self, node: NodeId, port: u8) -> PortTraffic {
        self.traffic.borrow().get(&(node, port)).copied().unwrap_or_default()
    }

    pub fn count(&self, ends: Ends, mad: &[u8]) {
        let (mut traffic, volume) =
            (self.traffic.borrow_mut(), Volume { packets: 1, bytes: mad.len() as u64 });
        if let Some(from) = ends.from {
            traffic.entry(from).or_default().sent += volume;
        }
        if let Some(to) = ends.to {
            traffic.entry(to).or_default().received += volume;
        }
    }

    /// The transport headers of the next MAD between two of QP0 or two of QP1.
    pub fn header(&self, qp: Qpn, pkey: PKey) -> Header {
        Header {
            service: Service::Ud,
            first: true,
            last: true,
            pkey,
            destination: qp,
            psn: self.next_psn.replace(self.next_psn.get().plus(1)),
            qkey: if qp == Qpn::SUBNET { QKey(0) } else { QKey::GENERAL_SERVICES },
            source: qp,
            ..Header::default()
        }
    }

    /// Notes a connection manager's MAD that stays in the fabric.
    pub fn note_on_path(&self, ends: Ends, path: &Path, mad: &[u8]) {
        let qp = Qpn::GENERAL_SERVICES;
        self.count(ends, mad);
        if self.link == LinkKind::Roce {
            let envelope = envelope_of(path, source_port_of(path));
            self.record(&Framing::Roce(envelope), &self.header(qp, path.pkey), mad);
        } else {
            self.record_switched((path.slid, path.dlid), qp, path.pkey, mad);
        }
    }

    /// What records a subnet's own MADs, if there is a capture file.
    pub fn observer(self: &Rc<Self>) -> Option<Observer> {
        let journal = self.capture.is_some().then(|| self.clone())?;
        Some(Box::new(move |path, pkey, mad| {
            let is_smp = mad.header().class.is_subnet();
            let qp = if is_smp { Qpn::SUBNET } else { Qpn::GENERAL_SERVICES };
            journal.record_switched((path.slid, path.dlid), qp, pkey, &mad.bytes);
        }))
    }

    fn record_switched(&self, (slid, dlid): (Lid, Lid), qp: Qpn, pkey: PKey, mad: &[u8]) {
        let lane = if qp == Qpn::SUBNET { MANAGEMENT_LANE } else { 0 };
        let header =
            LinkHeader { slid, dlid, lane, service_level: 0, pkey, global: false, following: 0 };
        self.record(
            &Framing::Switched { link: self.link, header, grh: None },
            &self.header(qp, pkey),
            mad,
        );
    }

    /// The daemon has nowhere to say that the disk is full, but the programs do.
    pub fn record(&self, framing: &Framing, header: &Header, mad: &[u8]) {
        if let Some(capture) = &self.capture {
            let _ = capture.record(framing, header, mad);
        }
    }
}

pub fn source_port_of(path: &Path) -> u16 {
    roce::source_port(path.flow_label, Qpn::GENERAL_SERVICES, Qpn::GENERAL_SERVICES)
}

pub fn envelope_of(path: &Path, source_port: u16) -> Envelope {
    let Path { sgid, dgid, traffic_class, hop_limit, flow_label, .. } = *path;
    Envelope { source: sgid, destination: dgid, source_port, traffic_class, hop_limit, flow_label }
}
