//! The widths and speeds of links.

/// Names and bits of the widths, narrowest first. The bits are InfiniBand's.
const WIDTHS: [(&str, u8); 5] = [("1", 1), ("2", 16), ("4", 2), ("8", 4), ("12", 8)];
/// Names of the speeds, slowest first. Each has the bit of its position, as in `ibv_port_attr`.
const SPEEDS: [&str; 8] = ["SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR"];

/// A set of widths and a set of speeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    pub widths: u8,
    pub speeds: u8,
}

impl Rates {
    /// 4x EDR, which is also Omni-Path's 100 Gb/s.
    pub const DEFAULT: Self = Self { widths: 2, speeds: 32 };
    /// SDR, DDR and QDR, which have their own field in PortInfo.
    pub const BASIC_SPEEDS: u8 = 0x07;
    pub const FDR10: u8 = 0x08;
    /// Where the speeds from FDR up begin, which have a field of their own too.
    pub const EXTENDED_SHIFT: u8 = 4;

    /// Reads a rate as `ibnetdiscover` writes it, such as `4xEDR`.
    pub fn named(name: &str) -> Option<Self> {
        let (width, speed) = name.split_once(['x', 'X'])?;
        let speed = if speed.eq_ignore_ascii_case("XDR") { "NDR" } else { speed };
        Some(Self {
            widths: WIDTHS.iter().find(|(name, _)| *name == width)?.1,
            speeds: 1 << SPEEDS.iter().position(|name| name.eq_ignore_ascii_case(speed))?,
        })
    }

    /// The widest width and the highest speed.
    #[must_use]
    pub fn best(self) -> Self {
        let mut widths = WIDTHS.iter().map(|&(_, bit)| bit);
        Self {
            widths: widths.rfind(|bit| self.widths & bit != 0).unwrap_or(0),
            speeds: self.speeds.checked_ilog2().map_or(0, |position| 1 << position),
        }
    }

    /// What a port supports whose best rate this is.
    #[must_use]
    pub fn and_below(self) -> Self {
        let best = self.best();
        let narrower = WIDTHS.iter().map(|&(_, bit)| bit).take_while(|&bit| bit != best.widths);
        Self {
            widths: best.widths | narrower.sum::<u8>(),
            speeds: best.speeds | best.speeds.saturating_sub(1),
        }
    }

    /// The rate at which two ports train, if they have one in common.
    pub fn negotiate(self, other: Self) -> Option<Self> {
        let common =
            Self { widths: self.widths & other.widths, speeds: self.speeds & other.speeds };
        (common.widths != 0 && common.speeds != 0).then(|| common.best())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_trains_at_what_both_ends_can_do() {
        let [near, far] = ["2xHDR", "12xFDR10"].map(|name| Rates::named(name).unwrap().and_below());
        assert_eq!(near.negotiate(far), Rates::named("2xFDR10"));
        assert_eq!(near.negotiate(Rates::named("4xSDR").unwrap()), None);
        assert_eq!(Rates::named("4x???"), None);
    }
}
