//! The performance management agent (PMA) that every node has, and InfiniBand's attributes for it.

mod opa;

use super::counters::{Count, Counters};
use super::sma::RESPONSE_TIME;
use super::{Mad, Subnet};
use crate::topology::PortId;
use wire::mad::performance::{
    ALL_PORTS, ClassPortInfo, DATA_OFFSET, PortCounters, PortCountersExtended, Selection,
    attribute, capability,
};
use wire::mad::{MadHeader, Method, Status};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// InfiniBand counts data in words of this many bytes.
const WORD: u64 = 4;

/// The counters that can be other than 0, by their bits in PortCounters' selection.
const COUNTERS: [(u32, Count); 8] = [
    (2, Count::LinkDowned),
    (5, Count::RelayErrors),
    (6, Count::Discards),
    (8, Count::ConstraintErrors),
    (12, Count::SentBytes),
    (13, Count::ReceivedBytes),
    (14, Count::SentPackets),
    (15, Count::ReceivedPackets),
];

/// Likewise for PortCountersExtended, which has them in this order.
const EXTENDED_COUNTERS: [(u32, Count); 8] = [
    (0, Count::SentBytes),
    (1, Count::ReceivedBytes),
    (2, Count::SentPackets),
    (3, Count::ReceivedPackets),
    (4, Count::SentUnicast),
    (5, Count::ReceivedUnicast),
    (6, Count::SentMulticast),
    (7, Count::ReceivedMulticast),
];

impl Subnet {
    pub(super) fn serve_performance_query(&mut self, mut mad: Mad) {
        let header = mad.header();
        let offset = if header.is_opa() { MadHeader::SIZE } else { DATA_OFFSET };
        let data = &mad.bytes[offset..];
        let answer = match header.base_version {
            version if version != header.class_version => Err(Status::BadVersion),
            MadHeader::OPA_VERSION => self.answer_opa_counters(mad.port, &header, data),
            _ => self.answer_counters(mad.port, &header, data),
        };
        let outcome = answer.map(|value| drop(mad.bytes.splice(offset.., value)));
        self.emit(mad.answered(outcome));
    }

    fn answer_counters(
        &mut self,
        at: PortId,
        header: &MadHeader,
        data: &[u8],
    ) -> Result<Vec<u8>, Status> {
        let (selection, _) = Selection::read_from_prefix(data).map_err(|_| Status::BadField)?;
        let clears = if header.method == Method::SET { selection.counters.get().into() } else { 0 };
        match header.attribute_id.get() {
            attribute::CLASS_PORT_INFO if header.method == Method::GET => {
                let all = capability::ALL_PORT_SELECT | capability::EXTENDED_WIDTH;
                Ok(class_port_info(header, all | capability::XMIT_WAIT))
            }
            attribute::PORT_COUNTERS => {
                let sum = self.select(at, selection.port, clears, &COUNTERS)?;
                let up_to = |count, highest: u64| in_units(&sum, count, WORD).min(highest);
                let short = |count| (up_to(count, 0xffff) as u16).into();
                let long = |count| (up_to(count, 0xffff_ffff) as u32).into();
                let counters = PortCounters {
                    selection,
                    link_downed: up_to(Count::LinkDowned, 0xff) as u8,
                    switch_relay_errors: short(Count::RelayErrors),
                    transmit_discards: short(Count::Discards),
                    receive_constraint_errors: up_to(Count::ConstraintErrors, 0xff) as u8,
                    transmit_data: long(Count::SentBytes),
                    receive_data: long(Count::ReceivedBytes),
                    transmit_packets: long(Count::SentPackets),
                    receive_packets: long(Count::ReceivedPackets),
                    ..PortCounters::new_zeroed()
                };
                Ok(counters.as_bytes().into())
            }
            attribute::PORT_COUNTERS_EXTENDED => {
                let sum = self.select(at, selection.port, clears, &EXTENDED_COUNTERS)?;
                let counters =
                    EXTENDED_COUNTERS.map(|(_, count)| in_units(&sum, count, WORD).into());
                Ok(PortCountersExtended { selection, reserved: 0.into(), counters }
                    .as_bytes()
                    .into())
            }
            _ => Err(Status::BadAttribute),
        }
    }

    /// The counters of one port, or of all, after clearing those with a bit in `clears`.
    fn select(
        &mut self,
        at: PortId,
        number: u8,
        clears: u32,
        bits: &[(u32, Count)],
    ) -> Result<Counters, Status> {
        let node = self.node_mut(at.node);
        let numbers = match number {
            ALL_PORTS => node.numbers(),
            _ if node.has_port(number) => number..=number,
            0 => at.number..=at.number,
            _ => return Err(Status::BadField),
        };
        Ok(numbers.fold(Counters::default(), |sum, number| {
            let counters = &mut node.port_mut(number).counters;
            for &(_, count) in bits.iter().filter(|(bit, _)| clears >> bit & 1 != 0) {
                counters[count] = 0;
            }
            sum.plus(*counters)
        }))
    }
}

/// A counter's value, with data counted in units of `unit` bytes.
fn in_units(counters: &Counters, count: Count, unit: u64) -> u64 {
    match count {
        Count::SentBytes | Count::ReceivedBytes => counters[count] / unit,
        _ => counters[count],
    }
}

fn class_port_info(request: &MadHeader, capability_mask: u16) -> Vec<u8> {
    let info = ClassPortInfo {
        base_version: request.base_version,
        class_version: request.class_version,
        capability_mask: capability_mask.into(),
        capability_mask_2_and_response_time: u32::from(RESPONSE_TIME).into(),
        redirection_and_traps: [0; _],
    };
    info.as_bytes().into()
}
