//! Faults that the user has asked for. Those that befall packets strike as they arrive, on
//! either path.

mod calls;
mod weather;

pub use calls::check_call;

use crate::device::State;
use os::thread::now;
use protocol::faults::{Fault, Orders, Spec};
use transport::{Arrival, Cq, Origin, Payload, QpState, Status};
use weather::{Fate, Odds, Weather};
use wire::packet::Header;
use wire::{Counter, Mtu, Qpn, grh};

const CAUSE: &str = "a fault was injected";

#[derive(Clone)]
struct Kept {
    qpn: Qpn,
    header: Header,
    payload: Vec<u8>,
    mtu: Option<Mtu>,
    origin: Origin,
    grh: Option<[u8; grh::LENGTH]>,
}

pub struct Faults {
    weather: Weather<Kept>,
    /// Each counts down the packets that are to come before it.
    waiting: Vec<Spec>,
    /// The next send request of this QP, or of any, is to fail so.
    doomed: Vec<(Option<Qpn>, Status)>,
}

impl State {
    pub fn obey(&mut self, Orders { specs, seed, concern_packets }: Orders) {
        self.paths.faulty = concern_packets;
        self.paths.packetwise = concern_packets || self.home.capture.is_some();
        self.paths.links.outdate_hops();
        for spec in specs {
            let faults = self.faults.get_or_insert_with(|| {
                Box::new(Faults {
                    weather: Weather::new(seed),
                    waiting: Vec::new(),
                    doomed: Vec::new(),
                })
            });
            if spec.after > 0 {
                faults.waiting.push(spec);
            } else {
                self.strike(spec.fault);
            }
        }
    }

    fn strike(&mut self, fault: Fault) {
        let Some(faults) = &mut self.faults else { return };
        let odds = &mut faults.weather.odds;
        match fault {
            Fault::Drop(chance) => odds.drop = chance,
            Fault::Corrupt(chance) => odds.corrupt = chance,
            Fault::Duplicate(chance) => odds.duplicate = chance,
            Fault::Reorder(chance) => odds.reorder = chance,
            Fault::Delay(delay) => odds.delay = delay,
            Fault::Qp { qp, status: Some(status) } => {
                faults.doomed.push((qp, status));
                for qpn in self.qps.numbers() {
                    self.serve_qp(qpn);
                }
            }
            Fault::Qp { qp, status: None } => {
                let working = self.qps.iter().find(|qp| qp.core.state().receives());
                if let Some(qpn) = qp.or(working.map(|qp| qp.core.number())) {
                    self.break_qp(qpn, None);
                    self.serve_qp(qpn);
                }
            }
            Fault::CqError { qp } => {
                let cqs: Vec<Cq> = match qp {
                    Some(qpn) => {
                        self.qps.get(qpn).map(|qp| qp.core.config().send_cq).into_iter().collect()
                    }
                    None => self.resources.cqs.iter().map(|(index, _)| Cq(index as u32)).collect(),
                };
                for cq in cqs {
                    self.break_cq(cq, CAUSE);
                }
            }
            Fault::Fatal => self.fail(CAUSE),
            Fault::Call { verb, nth, errno } => calls::doom(verb, nth, errno),
            Fault::Clear => {
                *odds = Odds::default();
                faults.waiting.clear();
                faults.doomed.clear();
                calls::clear();
            }
            // Ports and links are the daemon's.
            Fault::Link { .. } => {}
        }
    }

    fn break_qp(&mut self, qpn: Qpn, status: Option<Status>) {
        if let Some(qp) = self.qps.get(qpn) {
            qp.published.catch_up(&mut qp.core);
            qp.core.fail(status, CAUSE.to_owned(), &mut self.resources);
            self.paths.publish(qp);
            self.paths.links.revoke(shm::Withdrawn::Qp(qpn));
        }
    }

    /// Fails a queue pair's oldest send request, if that has been asked for.
    #[cold]
    pub fn fail_if_doomed(&mut self, qpn: Qpn) {
        let (Some(faults), Some(qp)) = (&mut self.faults, self.qps.get(qpn)) else { return };
        if qp.core.outstanding_sends() > 0
            && qp.core.state() != QpState::Error
            && let Some(index) =
                faults.doomed.iter().position(|(qp, _)| qp.is_none_or(|qp| qp == qpn))
        {
            let (_, status) = faults.doomed.remove(index);
            self.break_qp(qpn, Some(status));
        }
    }

    /// Delivers a packet to a queue pair, or not, as the faults have it.
    #[cold]
    pub fn deliver_with_faults(&mut self, qpn: Qpn, arrival: &Arrival<'_>) {
        let Some(faults) = &mut self.faults else { return };
        let keep = || Kept {
            qpn,
            header: *arrival.header,
            payload: arrival.payload.carried().into(),
            mtu: arrival.mtu,
            origin: arrival.origin,
            grh: arrival.grh.copied(),
        };
        let fate = faults.weather.admit(now(), keep);
        let is_due = |spec: &mut Spec| {
            spec.after -= 1;
            spec.after == 0
        };
        let due: Vec<_> = faults.waiting.extract_if(.., is_due).collect();
        match fate {
            Fate::Untouched => self.accept(qpn, arrival),
            Fate::Dropped => self.home.count(Counter::Injected),
            Fate::Corrupted => self.home.count(Counter::BadIcrc),
            Fate::Held => _ = self.release_packets(),
        }
        for spec in due {
            // What has arrived is answered first.
            self.finish_batch();
            self.strike(spec.fault);
        }
    }

    /// Delivers the held packets that are due. Returns whether there were any.
    #[cold]
    pub fn serve_faults(&mut self) -> bool {
        let released = self.release_packets();
        self.finish_batch();
        self.faults.take_if(|faults| {
            faults.weather.is_calm() && faults.waiting.is_empty() && faults.doomed.is_empty()
        });
        released
    }

    fn release_packets(&mut self) -> bool {
        let (time, mut released) = (now(), false);
        while let Some(kept) = self.faults.as_mut().and_then(|faults| faults.weather.release(time))
        {
            let Kept { qpn, ref header, ref payload, mtu, origin, ref grh } = kept;
            let payload = Payload::Carried(payload);
            self.accept(qpn, &Arrival { header, payload, mtu, origin, grh: grh.as_ref() });
            released = true;
        }
        if self.faults.as_ref().is_some_and(|faults| faults.weather.holds_packets()) {
            self.agenda.stir(self.home);
        }
        released
    }
}
