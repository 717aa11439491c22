//! Who the device says it is, through verbs and sysfs alike.

pub const NAME: &str = "softhca0";
pub const FIRMWARE_VERSION: &str = env!("CARGO_PKG_VERSION");
/// A locally administered OUI: programs treat several real vendors' devices specially.
pub const VENDOR_ID: u32 = 0x02_7368;
/// Programs expect a PCI function. This one is in a domain that hosts do not use.
pub const PCI_ADDRESS: &str = "7368:00:00.0";
pub const PCI_BUS: &str = "pci7368:00";

/// How fast a port says that it is.
pub struct Rate {
    pub gigabits: f64,
    pub lanes: u8,
    pub name: &'static str,
}

impl Rate {
    /// From the codes of `ibv_port_attr`.
    pub fn of(width: u8, speed: u8) -> Self {
        let lanes = match width {
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 1,
        };
        let (name, gigabits_per_lane) = match speed {
            2 => ("DDR", 5.0),
            4 => ("QDR", 10.0),
            8 => ("FDR10", 10.0),
            16 => ("FDR", 14.0),
            32 => ("EDR", 25.0),
            64 => ("HDR", 50.0),
            128 => ("NDR", 100.0),
            _ => ("SDR", 2.5),
        };
        Self { gigabits: f64::from(lanes) * gigabits_per_lane, lanes, name }
    }
}
