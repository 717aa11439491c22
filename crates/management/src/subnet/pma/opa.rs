//! Omni-Path's status and error records. All traffic shows on lane 0.

use super::{class_port_info, in_units};
use crate::subnet::Subnet;
use crate::subnet::counters::{Count, Counters};
use crate::topology::PortId;
use wire::PortState;
use wire::mad::opa::{
    ConstraintError, DataPortCounters, ErrorCounters, ErrorInfo, ErrorPortCounters, FLIT, MAD_SIZE,
    PortStatus, PortStatusRequest, Selection, performance_attribute as attribute,
};
use wire::mad::performance::attribute::CLASS_PORT_INFO;
use wire::mad::{MadHeader, Method, Status};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Eight for data, and the management lane.
const LANES: u32 = 0x80ff;
const EXCELLENT_LINK: u8 = 5;
const CLASS_PORT_INFO_SIZE: usize = 80;

/// The counters that can be other than 0, by their bits in ClearPortStatus. Records of traffic
/// start with the first six, and those of a lane with the first four.
const COUNTERS: [(u32, Count); 10] = [
    (31, Count::SentBytes),
    (30, Count::ReceivedBytes),
    (29, Count::SentPackets),
    (28, Count::ReceivedPackets),
    (27, Count::SentMulticast),
    (26, Count::ReceivedMulticast),
    (16, Count::ConstraintErrors),
    (15, Count::RelayErrors),
    (14, Count::Discards),
    (6, Count::LinkDowned),
];

impl Subnet {
    pub(super) fn answer_opa_counters(
        &mut self,
        at: PortId,
        header: &MadHeader,
        data: &[u8],
    ) -> Result<Vec<u8>, Status> {
        let reply = match (header.method, header.attribute_id.get()) {
            (Method::GET, CLASS_PORT_INFO) => {
                let mut info = class_port_info(header, 0);
                info.resize(CLASS_PORT_INFO_SIZE, 0);
                info
            }
            (Method::GET, attribute::PORT_STATUS) => self.port_status(at, header, data)?,
            (Method::SET, attribute::CLEAR_PORT_STATUS)
            | (Method::GET, attribute::DATA_PORT_COUNTERS | attribute::ERROR_PORT_COUNTERS)
            | (_, attribute::ERROR_INFO) => self.port_records(at, header, data)?,
            _ => return Err(Status::BadAttribute),
        };
        if MadHeader::SIZE + reply.len() > MAD_SIZE { Err(Status::TooLarge) } else { Ok(reply) }
    }

    fn port_status(
        &mut self,
        at: PortId,
        header: &MadHeader,
        data: &[u8],
    ) -> Result<Vec<u8>, Status> {
        let (request, _) =
            PortStatusRequest::read_from_prefix(data).map_err(|_| Status::BadField)?;
        let port = PortId { number: request.port, ..at };
        let port = if self.node(at.node).has_port(request.port) { port } else { at };
        if header.attribute_modifier.get() >> 24 != 1 || ![0, port.number].contains(&request.port) {
            return Err(Status::BadField);
        }
        let counters = &self.port(port).counters;
        let status = PortStatus {
            request: PortStatusRequest { port: port.number, ..request },
            traffic: traffic(counters, 6),
            errors: errors(counters),
            link_quality: self.link_quality(port),
            reserved: [0; _],
        };
        let mut first_lane: [U64; 14] = traffic(counters, 4);
        first_lane[13].set(counters[Count::Discards]);
        with_lanes(status.as_bytes(), request.lanes.get(), first_lane.as_bytes())
    }

    /// The attributes that select ports by a mask, and have a record for each.
    fn port_records(
        &mut self,
        at: PortId,
        header: &MadHeader,
        data: &[u8],
    ) -> Result<Vec<u8>, Status> {
        let (selection, _) = Selection::read_from_prefix(data).map_err(|_| Status::BadField)?;
        let items = selection.items.get();
        let node = self.node(at.node);
        let attribute = header.attribute_id.get();
        // One ClearPortStatus is a single block, however many ports it selects.
        let blocks = match attribute {
            attribute::CLEAR_PORT_STATUS => 1,
            _ => selection.ports().count() as u32,
        };
        if header.attribute_modifier.get() >> 24 != blocks
            || selection.ports().any(|number| !node.has_port(number))
        {
            return Err(Status::BadField);
        }
        let mut reply = selection.as_bytes().to_vec();
        for number in selection.ports() {
            let port = PortId { number, ..at };
            let counters = self.port(port).counters;
            match attribute {
                attribute::CLEAR_PORT_STATUS => drop(self.select(at, number, items, &COUNTERS)?),
                attribute::DATA_PORT_COUNTERS => {
                    let summed = COUNTERS[6..].iter().map(|&(_, count)| counters[count]);
                    let record = DataPortCounters {
                        port: number,
                        reserved: [0; _],
                        link_quality: self.link_quality(port),
                        traffic: traffic(&counters, 6),
                        error_summary: summed.fold(0, u64::saturating_add).into(),
                    };
                    let first_lane: [U64; 13] = traffic(&counters, 4);
                    reply.extend(with_lanes(record.as_bytes(), items, first_lane.as_bytes())?);
                }
                attribute::ERROR_PORT_COUNTERS => {
                    let record = ErrorPortCounters {
                        port: number,
                        errors: errors(&counters),
                        ..ErrorPortCounters::new_zeroed()
                    };
                    let first_lane = counters[Count::Discards].to_be_bytes();
                    reply.extend(with_lanes(record.as_bytes(), items, &first_lane)?);
                }
                _ => {
                    let clears =
                        header.method == Method::SET && items & Selection::RECEIVE_CONSTRAINT != 0;
                    reply.extend(self.error_info(port, clears).as_bytes());
                }
            }
        }
        Ok(reply)
    }

    fn error_info(&mut self, port: PortId, clears: bool) -> ErrorInfo {
        let mut info = ErrorInfo { port: port.number, ..ErrorInfo::new_zeroed() };
        if self.node(port.node).is_end_port(port.number) {
            let refused = &mut self.endpoint_mut(port).refused;
            refused.recorded &= !clears;
            info.receive_constraint = ConstraintError {
                status: if refused.recorded { ConstraintError::RECORDED } else { 0 },
                reserved: 0,
                pkey: refused.pkey.0.into(),
                slid: refused.slid.0.into(),
            };
        }
        info
    }

    fn link_quality(&self, port: PortId) -> u8 {
        if self.port(port).state == PortState::Down { 0 } else { EXCELLENT_LINK }
    }
}

/// The first `counted` of [`COUNTERS`], and zeros for the kinds of congestion that follow them.
fn traffic<const LENGTH: usize>(counters: &Counters, counted: usize) -> [U64; LENGTH] {
    std::array::from_fn(|index| match COUNTERS[..counted].get(index) {
        Some(&(_, count)) => in_units(counters, count, FLIT as u64).into(),
        None => U64::ZERO,
    })
}

fn errors(counters: &Counters) -> ErrorCounters {
    ErrorCounters {
        receive_constraint: counters[Count::ConstraintErrors].into(),
        switch_relay: counters[Count::RelayErrors].into(),
        transmit_discards: counters[Count::Discards].into(),
        link_downed: u32::try_from(counters[Count::LinkDowned]).unwrap_or(u32::MAX).into(),
        ..ErrorCounters::new_zeroed()
    }
}

/// `record`, followed by a block for each lane in the mask.
fn with_lanes(record: &[u8], lanes: u32, first_lane: &[u8]) -> Result<Vec<u8>, Status> {
    if lanes & !LANES != 0 {
        return Err(Status::BadField);
    }
    let mut bytes = [record, if lanes & 1 != 0 { first_lane } else { &[] }].concat();
    bytes.resize(record.len() + lanes.count_ones() as usize * first_lane.len(), 0);
    Ok(bytes)
}
