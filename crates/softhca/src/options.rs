//! The options that name and describe a fabric.

use crate::installation::VERSION;
use anyhow::Context;
use clap::{Args, ValueEnum};
use host::protocol::{FabricOptions, LinkKind};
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
    #[arg(long, value_name = "N", value_parser = parse_lid)]
    lid: Option<Lid>,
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
            lid: self.lid,
        })
    }
}

fn parse_lid(text: &str) -> Result<Lid, std::num::ParseIntError> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hexadecimal.map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16)).map(Lid)
}
