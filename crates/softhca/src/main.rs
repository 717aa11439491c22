//! The `softhca` command.

mod bench;
mod daemon;
mod doctor;
mod fault;
mod installation;
mod lifecycle;
mod loadable;
mod manual;
mod options;
mod run;
mod status;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use options::{FabricArguments, FabricName};
use std::process::ExitCode;

/// The Linux RDMA stack in user space
#[derive(Parser)]
#[command(version, long_about = manual::DESCRIPTION)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unmodified program with the device softhca0
    Run(run::Options),
    /// Start a fabric, and keep it alive between runs
    Up(FabricArguments),
    /// End a fabric
    Down(FabricName),
    /// Show a fabric's nodes, processes, queue pairs, counters and recent errors
    Status(status::Options),
    /// Watch a fabric live
    Top(status::TopOptions),
    /// Break things on a live fabric
    Fault(fault::Options),
    /// Check this host for anything that would block or slow softhca
    Doctor,
    /// Print a script that completes softhca's arguments in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
    /// Measure latency and bandwidth between two processes, and check their data
    Bench(bench::Options),
    /// Serve the fabric whose socket is standard input
    #[command(hide = true)]
    Daemon(daemon::Options),
}

fn main() -> ExitCode {
    let matches = manual::with_examples(Arguments::command()).get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match arguments.command {
        Command::Run(options) => return run::run(options).unwrap_or_else(report),
        Command::Up(fabric) => lifecycle::up(&fabric),
        Command::Down(name) => lifecycle::down(&name),
        Command::Status(options) => status::show(&options),
        Command::Top(options) => status::top(&options),
        Command::Fault(options) => fault::run(options),
        Command::Doctor => doctor::run(),
        Command::Completions { shell } => manual::completions(shell, Arguments::command()),
        Command::Man => manual::man_page(Arguments::command()),
        Command::Bench(options) => bench::run(&options),
        Command::Daemon(options) => return daemon::run(&options),
    };
    result.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(error: anyhow::Error) -> ExitCode {
    eprintln!("softhca: {error:#}");
    ExitCode::FAILURE
}
