//! Puts together the ports and drivers that a fabric's options ask for.

use crate::files::Drivers;
use crate::journal::Journal;
use crate::ports::SharedPorts;
use crate::rdma_cm::RdmaCm;
use crate::roce::Roce;
use crate::subnet::{self, ManagementFiles};
use os::capture::Capture;
use protocol::{FabricOptions, LinkKind};
use rustix::io::Errno;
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

impl From<Errno> for StartError {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}

pub fn assemble(
    options: &FabricOptions,
    journal: &Rc<Journal>,
) -> Result<(SharedPorts, Drivers), StartError> {
    let mut drivers = Drivers::default();
    let ports: SharedPorts = match options.link.unwrap_or(LinkKind::Roce) {
        LinkKind::Roce => Rc::new(RefCell::new(Roce::new(options)?)),
        link => {
            let subnet = Rc::new(RefCell::new(subnet::build(options, link)?));
            subnet.borrow_mut().observer = journal.observer();
            drivers.management = Some(Box::new(ManagementFiles::new(subnet.clone())));
            subnet
        }
    };
    drivers.rdma_cm = Some(Box::new(RdmaCm::new(ports.clone(), journal.clone())));
    Ok((ports, drivers))
}

pub fn open_journal(options: &FabricOptions) -> Result<Journal, StartError> {
    let link = options.link.unwrap_or(LinkKind::Roce);
    let capture = options.capture.as_ref().map(|path| {
        Capture::create(path, link).map_err(|errno| {
            let cause = match errno {
                Errno::SPIPE | Errno::NXIO => "it is not a plain file".into(),
                Errno::AGAIN => "another fabric is writing it".into(),
                errno => errno.to_string(),
            };
            StartError::Options(format!("cannot capture to {}: {cause}", path.display()))
        })
    });
    Ok(Journal::new(link, capture.transpose()?))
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
        ("--capture", differs(&running.capture, &wanted.capture)),
        ("--fault", differs(&running.faults, &wanted.faults)),
        ("--seed", differs(&running.seed, &wanted.seed)),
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

pub fn create_arena() -> Result<shm::Arena, StartError> {
    shm::Arena::create().map_err(|errno| match errno {
        rustix::io::Errno::FBIG => StartError::Options(
            "the fabric's shared memory is one sparse file, so its daemon needs `ulimit -f unlimited`".into(),
        ),
        errno => errno.into(),
    })
}
