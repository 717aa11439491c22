//! `softhca fault`: breaks things on a live fabric.

use crate::lifecycle::{find, refusal};
use crate::options::FabricName;
use anyhow::{Context, Result};
use clap::Args;
use protocol::faults::{FORMS, Spec};
use protocol::{Reply, Request};

#[derive(Args)]
pub struct Options {
    /// What is to go wrong; see --help for the forms
    #[arg(required = true, value_name = "SPEC", long_help = format!("What is to go wrong:\n  {FORMS}"))]
    specs: Vec<Spec>,
    /// Only on this host of the topology
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only in this process
    #[arg(long)]
    pid: Option<u32>,
    #[command(flatten)]
    fabric: FabricName,
}

pub fn run(Options { specs, node, pid, fabric }: Options) -> Result<()> {
    let connection = find(&fabric)?.with_context(|| format!("fabric {fabric} is not running"))?;
    for spec in specs {
        match connection.call(&Request::Fault { spec, node: node.clone(), pid }, &[])? {
            (Reply::Done, _) => {}
            (reply, _) => return Err(refusal(reply)),
        }
    }
    Ok(())
}
