//! Puts together the ports and drivers that a fabric's options ask for.

use crate::files::Drivers;
use crate::ports::SharedPorts;
use crate::rdma_cm::RdmaCm;
use crate::roce::Roce;
use crate::subnet::{self, ManagementFiles};
use host::protocol::{FabricOptions, LinkKind};
use std::cell::RefCell;
use std::rc::Rc;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The options cannot be met; the text says why.
    #[error("{0}")]
    Options(String),
    #[error("cannot start the fabric: {0}")]
    System(#[from] std::io::Error),
}

impl From<rustix::io::Errno> for StartError {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

pub fn assemble(options: &FabricOptions) -> Result<(SharedPorts, Drivers), StartError> {
    let mut drivers = Drivers::default();
    let ports: SharedPorts = match options.link.unwrap_or(LinkKind::Roce) {
        LinkKind::Roce => Rc::new(RefCell::new(Roce::new(options)?)),
        link => {
            let subnet = Rc::new(RefCell::new(subnet::build(options, link)?));
            drivers.management = Some(Box::new(ManagementFiles::new(subnet.clone())));
            subnet
        }
    };
    drivers.rdma_cm = Some(Box::new(RdmaCm::new(ports.clone())));
    Ok((ports, drivers))
}

/// The first option in `wanted` that a fabric started with `running` does not meet.
pub fn contradiction(running: &FabricOptions, wanted: &FabricOptions) -> Option<&'static str> {
    fn differs<T: PartialEq>(running: &Option<T>, wanted: &Option<T>) -> bool {
        wanted.is_some() && wanted != running
    }
    [
        ("--link", differs(&running.link, &wanted.link)),
        ("--netdev", differs(&running.netdev, &wanted.netdev)),
        ("--topology", differs(&running.topology, &wanted.topology)),
        ("--lid", differs(&running.lid, &wanted.lid)),
    ]
    .into_iter()
    .find_map(|(option, differs)| differs.then_some(option))
}

/// `options` with the kind of link filled in: a topology or a LID implies InfiniBand.
pub fn with_defaults(options: FabricOptions) -> FabricOptions {
    let has_subnet = options.topology.is_some() || options.lid.is_some();
    let implied = if has_subnet { LinkKind::InfiniBand } else { LinkKind::Roce };
    FabricOptions { link: options.link.or(Some(implied)), ..options }
}
