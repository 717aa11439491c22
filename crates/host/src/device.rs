//! Who the device says it is, through verbs and sysfs alike.

pub const NAME: &str = "softhca0";
pub const FIRMWARE_VERSION: &str = env!("CARGO_PKG_VERSION");
/// A locally administered OUI: programs treat several real vendors' devices specially.
pub const VENDOR_ID: u32 = 0x02_7368;
/// perftest sends inline only on parts that it knows, and assumes nothing else of this one.
pub const PART_ID: u32 = 26418;
/// Programs expect a PCI function. This one is in a domain that hosts do not use.
pub const PCI_ADDRESS: &str = "7368:00:00.0";
pub const PCI_BUS: &str = "pci7368:00";
