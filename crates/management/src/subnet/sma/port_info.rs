//! InfiniBand's PortInfo, through which a manager brings a port up.

use super::{Answer, Query, RESPONSE_TIME};
use crate::subnet::Subnet;
use crate::subnet::node::{Port, Tuning, VL_CAP, physical};
use crate::topology::{PortId, Rates, highest_lid};
use wire::mad::Status;
use wire::mad::subnet::{ExtendedPortInfo, PortInfo, capability_2};
use wire::{Lid, Mtu, PortChange};

const ARBITRATION_ENTRIES: u8 = 8;

impl Subnet {
    pub(super) fn port_info(&mut self, query: Query) -> Answer {
        let id = self.named_port(query, query.modifier as u8)?;
        let wanted = query.value()?.map(PortInfo::parse);
        if let Some(wanted) = &wanted {
            self.set_port_info(id, wanted)?;
        }
        let mut info = link_info(self.port(id));
        info.local_port = query.port.number;
        (info.state, info.physical_state) = self.shown_states(id);
        if self.node(id.node).is_end_port(id.number) {
            let endpoint = self.endpoint(id);
            info = PortInfo {
                m_key: if query.hides_m_key { 0 } else { endpoint.m_key },
                m_key_lease: endpoint.m_key_lease,
                m_key_protection: endpoint.m_key_protection,
                m_key_violations: endpoint.m_key_violations,
                pkey_violations: endpoint.pkey_violations,
                subnet_prefix: endpoint.subnet_prefix,
                lid: endpoint.lid.to_short(),
                lmc: endpoint.lmc,
                sm_lid: endpoint.sm_lid.to_short(),
                sm_service_level: endpoint.sm_service_level,
                subnet_timeout: endpoint.subnet_timeout,
                capability_mask: endpoint.capability_mask,
                capability_mask_2: capability_2::WIDTH_2X | capability_2::HDR | capability_2::NDR,
                guid_cap: endpoint.guids.len() as u8,
                client_reregister: wanted.is_some_and(|wanted| wanted.client_reregister),
                response_time: RESPONSE_TIME,
                ..info
            };
        }
        Ok(info.emit().into())
    }

    pub(super) fn extended_port_info(&mut self, query: Query) -> Answer {
        let id = self.named_port(query, query.modifier as u8)?;
        let port = self.port_mut(id);
        if let Some(wanted) = query.value()?.map(ExtendedPortInfo::parse) {
            let fdr10 = if wanted.fdr10_enabled { port.supported.speeds & Rates::FDR10 } else { 0 };
            port.enabled.speeds = port.enabled.speeds & !Rates::FDR10 | fdr10;
        }
        let [fdr10_supported, fdr10_enabled, fdr10_active] =
            [port.supported, port.enabled, port.rate].map(|rates| rates.speeds & Rates::FDR10 != 0);
        Ok(ExtendedPortInfo { fdr10_supported, fdr10_enabled, fdr10_active }.emit().into())
    }

    /// Changes nothing unless every field is right.
    fn set_port_info(&mut self, id: PortId, wanted: &PortInfo) -> Result<(), Status> {
        let is_end_port = self.node(id.node).is_end_port(id.number);
        let [lid, sm_lid] = [wanted.lid, wanted.sm_lid].map(Lid::from_short);
        let states = self.check_states(id, wanted.state, wanted.physical_state)?;
        let enabled = enabled_rates(self.port(id), wanted)?;
        if is_end_port && lid.max(sm_lid) > highest_lid(self.link)
            || wanted.operational_vls > VL_CAP
            || wanted.neighbor_mtu > Mtu::B4096.code()
        {
            return Err(Status::BadField);
        }

        let port = self.port_mut(id);
        port.enabled = enabled;
        port.mtu = Mtu::from_code(wanted.neighbor_mtu.into()).unwrap_or(port.mtu);
        port.tuning = Tuning {
            operational_vls: match wanted.operational_vls {
                0 => port.tuning.operational_vls,
                lanes => lanes,
            },
            vl_high_limit: wanted.vl_high_limit,
            vl_stall_count: wanted.vl_stall_count,
            queue_lifetime: wanted.queue_lifetime,
            error_thresholds: wanted.error_thresholds,
        };
        if is_end_port {
            self.set_lids(id, lid, wanted.lmc, sm_lid);
            self.set_endpoint(id, wanted);
        }
        self.apply_states(id, states);
        Ok(())
    }

    fn set_endpoint(&mut self, id: PortId, wanted: &PortInfo) {
        let endpoint = self.endpoint_mut(id);
        endpoint.m_key = wanted.m_key;
        endpoint.m_key_lease = wanted.m_key_lease;
        endpoint.m_key_protection = wanted.m_key_protection;
        endpoint.sm_service_level = wanted.sm_service_level;
        endpoint.subnet_timeout = wanted.subnet_timeout;
        // A Set can only clear these.
        if wanted.m_key_violations == 0 {
            endpoint.m_key_violations = 0;
        }
        if wanted.pkey_violations == 0 {
            endpoint.pkey_violations = 0;
        }
        let prefix = wanted.subnet_prefix;
        if std::mem::replace(&mut endpoint.subnet_prefix, prefix) != prefix {
            self.raise(id, PortChange::Gids);
        }
        if wanted.client_reregister {
            self.raise(id, PortChange::ClientReregister);
        }
    }
}

/// The fields that a switch's external ports have too.
fn link_info(port: &Port) -> PortInfo {
    let basic = |rates: Rates| rates.speeds & Rates::BASIC_SPEEDS;
    let extended = |rates: Rates| rates.speeds >> Rates::EXTENDED_SHIFT;
    PortInfo {
        widths_enabled: port.enabled.widths,
        widths_supported: port.supported.widths,
        width_active: port.rate.widths,
        speeds_supported: basic(port.supported),
        speeds_enabled: basic(port.enabled),
        // A faster link shows QDR here.
        speed_active: port.rate.speeds.min(4),
        extended_speeds_supported: extended(port.supported),
        extended_speeds_enabled: extended(port.enabled),
        extended_speed_active: extended(port.rate),
        default_physical_state: physical::POLLING,
        neighbor_mtu: port.mtu.code(),
        mtu_cap: Mtu::B4096.code(),
        vl_cap: VL_CAP,
        vl_arbitration_high_cap: ARBITRATION_ENTRIES,
        vl_arbitration_low_cap: ARBITRATION_ENTRIES,
        operational_vls: port.tuning.operational_vls,
        vl_high_limit: port.tuning.vl_high_limit,
        vl_stall_count: port.tuning.vl_stall_count,
        queue_lifetime: port.tuning.queue_lifetime,
        error_thresholds: port.tuning.error_thresholds,
        ..PortInfo::default()
    }
}

/// The rates that the port may use from its next training on.
fn enabled_rates(port: &Port, wanted: &PortInfo) -> Result<Rates, Status> {
    const NO_EXTENDED_SPEEDS: u8 = 30;
    let now = link_info(port);
    let choose = |wanted: u8, all: u8, enabled: u8, supported: u8| match wanted {
        0 => Ok(enabled),
        _ if wanted == all => Ok(supported),
        _ if wanted & !supported == 0 => Ok(wanted),
        _ => Err(Status::BadField),
    };
    let widths = choose(wanted.widths_enabled, 0xff, now.widths_enabled, now.widths_supported)?;
    let basic = choose(wanted.speeds_enabled, 0xf, now.speeds_enabled, now.speeds_supported)?;
    let extended = match wanted.extended_speeds_enabled {
        NO_EXTENDED_SPEEDS => 0,
        speeds => choose(speeds, 0x1f, now.extended_speeds_enabled, now.extended_speeds_supported)?,
    };
    let fdr10 = port.enabled.speeds & Rates::FDR10;
    Ok(Rates { widths, speeds: basic | fdr10 | extended << Rates::EXTENDED_SHIFT })
}
