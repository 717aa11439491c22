//! `softhca run`: joins a fabric, then becomes the program.

use crate::installation::library_for;
use crate::lifecycle::{Attachment, attach};
use crate::loadable::obstacle;
use crate::options::{FABRIC_VARIABLE, FabricArguments};
use anyhow::Result;
use clap::Args;
use protocol::environment;
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Above the descriptors that shell scripts choose for themselves.
const OUT_OF_THE_WAY: i32 = 300;

#[derive(Args)]
pub struct Options {
    /// The host to run on: its id, description or GUID in the topology
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Do not print the causes of errors
    #[arg(long)]
    quiet: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    fabric: FabricArguments,
}

/// Returns only if the program cannot be run.
pub fn run(options: Options) -> Result<ExitCode> {
    // The pidfd holds the fabric for the program, and the connection for its descendants.
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty());
    let pidfds: Vec<_> = pidfd.iter().map(AsFd::as_fd).collect();
    let Attachment { connection, node, root } =
        attach(&options.fabric, options.node.as_deref(), &pidfds)?;
    let _inherited = bequeath(connection.into())?;

    let library = library_for(&root);
    let directory = library.parent().unwrap_or(&library).as_os_str();
    let (program, arguments) = (&options.program[0], &options.program[1..]);
    // It runs all the same: it may only be the launcher of programs that can use the device.
    if let Some((path, why)) = obstacle(program).filter(|_| !options.quiet) {
        eprintln!("softhca: {path:?} cannot load the library and will see no device: {why}");
    }
    let error = Command::new(program)
        .args(arguments)
        // Last, because sanitizers must be first, and other wrappers call on to ours.
        .env("LD_PRELOAD", join(&variable("LD_PRELOAD"), library.as_os_str()))
        .env("LD_LIBRARY_PATH", join(directory, &variable("LD_LIBRARY_PATH")))
        // AddressSanitizer otherwise refuses to follow a preloaded library. Ours has no allocator.
        .env("ASAN_OPTIONS", join("verify_asan_link_order=0".as_ref(), &variable("ASAN_OPTIONS")))
        .env(FABRIC_VARIABLE, options.fabric.name.to_string())
        .env(environment::SOCKET, options.fabric.name.socket())
        .env(environment::NODE, node.0.to_string())
        .env(environment::ROOT, &root)
        .envs(options.quiet.then_some((environment::QUIET, "1")))
        .exec();
    eprintln!("softhca: cannot run {}: {error}", program.display());
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

fn bequeath(descriptor: OwnedFd) -> Result<OwnedFd> {
    // Under a low limit on descriptors, it stays where it is.
    let descriptor = fcntl_dupfd_cloexec(&descriptor, OUT_OF_THE_WAY).unwrap_or(descriptor);
    fcntl_setfd(&descriptor, FdFlags::empty())?;
    Ok(descriptor)
}

fn variable(name: &str) -> OsString {
    std::env::var_os(name).unwrap_or_default()
}

/// An empty element would make the loader search the working directory.
fn join(first: &OsStr, second: &OsStr) -> OsString {
    let parts: Vec<_> = [first, second].into_iter().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
