//! The options that name and describe a fabric.

use crate::installation::VERSION;
use anyhow::Context;
use clap::{Args, ValueEnum};
use protocol::faults::{Spec, number};
use protocol::{FabricOptions, LinkKind};
use std::fmt;
use std::path::PathBuf;
use wire::Lid;

pub const FABRIC_VARIABLE: &str = "SOFTHCA_FABRIC";
/// Leaves room for the rest of the socket's name.
const LONGEST_NAME: usize = 64;

#[derive(Args)]
pub struct FabricName {
    /// Programs reach each other if they name the same fabric
    #[arg(long = "fabric", value_name = "NAME", env = FABRIC_VARIABLE)]
    #[arg(default_value = "default", value_parser = parse_name)]
    name: String,
}

impl FabricName {
    /// The name of the daemon's socket. Users and versions each have their own.
    pub fn socket(&self) -> String {
        format!("softhca/{}/{VERSION}/{}", rustix::process::geteuid().as_raw(), self.name)
    }
}

impl fmt::Display for FabricName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn parse_name(name: &str) -> Result<String, String> {
    match name.len() {
        0 => Ok("default".into()),
        1..=LONGEST_NAME => Ok(name.into()),
        _ => Err(format!("a fabric's name has at most {LONGEST_NAME} bytes")),
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Link {
    /// RDMA over Converged Ethernet, addressed by IP
    Roce,
    /// InfiniBand
    Ib,
    /// Omni-Path
    Opa,
}

#[derive(Args)]
#[command(next_help_heading = "Fabric")]
pub struct FabricArguments {
    #[command(flatten)]
    pub name: FabricName,
    /// The kind of link [default: roce, or ib with --topology or --lid]
    #[arg(long)]
    link: Option<Link>,
    /// Speak RoCEv2 to other hosts through this network interface
    #[arg(long, value_name = "IFACE")]
    netdev: Option<String>,
    /// Hosts and switches, as ibsim reads them and ibnetdiscover writes them
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The first LID to give out
    #[arg(long, value_name = "N", value_parser = number::<u32>)]
    lid: Option<u32>,
    /// Write every packet of the fabric to a pcapng file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Make something go wrong, such as drop=2%; `softhca fault --help` has the forms
    #[arg(long = "fault", value_name = "SPEC")]
    faults: Vec<Spec>,
    /// Make chance repeat itself
    #[arg(long, value_name = "N", value_parser = number::<u64>)]
    seed: Option<u64>,
}

impl FabricArguments {
    pub fn options(&self) -> anyhow::Result<FabricOptions> {
        let topology = self.topology.as_ref().map(|path| {
            path.canonicalize().with_context(|| format!("cannot read {}", path.display()))
        });
        Ok(FabricOptions {
            link: self.link.map(|link| match link {
                Link::Roce => LinkKind::Roce,
                Link::Ib => LinkKind::InfiniBand,
                Link::Opa => LinkKind::OmniPath,
            }),
            netdev: self.netdev.clone(),
            topology: topology.transpose()?,
            lid: self.lid.map(Lid),
            capture: self.capture.as_ref().map(std::path::absolute).transpose()?,
            faults: Some(self.faults.clone()).filter(|faults| !faults.is_empty()),
            seed: self.seed,
        })
    }
}
