//! Fits a 32-bit LID into the 16 bits that the user ABI has for it.
//!
//! On Omni-Path ports the loss is expected, and an OPA GID carries the rest.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use wire::{Lid, LinkKind};

/// For umad headers, work completions and address vectors.
#[inline]
pub fn low_bits(lid: Lid, link: LinkKind) -> u16 {
    if lid.0 < 0xc000 {
        return lid.0 as u16;
    }
    if lid.is_extended() && !link.takes_opa_mads() {
        report_once(lid);
    }
    lid.to_short()
}

/// For port attributes, which show an extended LID as 0.
pub fn or_zero(lid: Lid, link: LinkKind) -> u16 {
    let short = low_bits(lid, link);
    if lid.is_extended() { 0 } else { short }
}

static REPORTED: AtomicBool = AtomicBool::new(false);

#[cold]
fn report_once(lid: Lid) {
    if !REPORTED.swap(true, Relaxed) {
        let line = format!("softhca: bug: LID {lid} is too wide for a port that is not OPA\n");
        let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wide_lid_on_another_kind_of_port_is_reported() {
        let lids = [0xbfff, 0xc000, 0x1_0001].map(Lid);
        assert_eq!(lids.map(|lid| low_bits(lid, LinkKind::OmniPath)), [0xbfff, 0xc000, 1]);
        assert_eq!(lids.map(|lid| or_zero(lid, LinkKind::OmniPath)), [0xbfff, 0, 0]);
        assert_eq!(low_bits(Lid::PERMISSIVE, LinkKind::InfiniBand), 0xffff);
        assert_eq!(low_bits(Lid(0xf000_0001), LinkKind::InfiniBand), 0xc001);
        assert!(!REPORTED.load(Relaxed));

        assert_eq!(low_bits(Lid(0x1_0001), LinkKind::InfiniBand), 1);
        assert!(REPORTED.load(Relaxed));
    }
}
