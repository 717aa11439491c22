//! The daemon's process. Its starter reads standard error until it closes: text means failure.

use crate::installation::Installation;
use anyhow::{Context, Result};
use clap::Args;
use fabric::Daemon;
use rustix::stdio::{dup2_stderr, dup2_stdin, stdin};
use std::fs::{self, File};
use std::process::ExitCode;

#[derive(Args)]
pub struct Options {
    /// Only so that `ps` shows it
    name: String,
    /// The fabric's options, in JSON
    options: String,
}

pub fn run(options: &Options) -> ExitCode {
    match serve(options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn serve(options: &Options) -> Result<()> {
    let temporary = std::env::temp_dir();
    let temporary = temporary
        .canonicalize()
        .with_context(|| format!("cannot use {}; set TMPDIR", temporary.display()))?;
    os::process::detach()?;
    os::thread::schedule_freely();
    let listener = stdin().try_clone_to_owned()?.into();
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;

    let installation = Installation::new(&temporary)?;
    let options = serde_json::from_str(&options.options)?;
    let daemon = Daemon::new(listener, options, installation.directory())?;

    let crash_log = installation.directory().join("crash.log");
    std::panic::set_hook(Box::new(move |panic| drop(fs::write(&crash_log, format!("{panic}\n")))));
    dup2_stderr(&null)?;
    Ok(daemon.run()?)
}
