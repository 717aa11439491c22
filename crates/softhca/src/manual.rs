//! Examples for `--help`, and the man page and completions that are made from the same text.

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use std::io::{Write, stdout};

pub const DESCRIPTION: &str = "\
The Linux RDMA stack in user space.

softhca gives unmodified libibverbs, librdmacm and libibumad programs a working
adapter, softhca0, with no hardware, kernel module or privilege. Programs on one
host meet in a fabric, which starts when needed and ends with its last program.";

/// For the command itself and for each subcommand that has any: comments and command lines.
const EXAMPLES: &[(&str, &str)] = &[
    (
        "softhca",
        "# A server and its client on this host
softhca run -- ib_write_bw &
softhca run -- ib_write_bw localhost
# Watch them, or check the host
softhca top
softhca doctor",
    ),
    (
        "run",
        "# A shell in which every program has the device
softhca run -- bash
# Connect through rdma_cm
softhca run -- rping -s -C 3 &
softhca run -- rping -c -a 127.0.0.1 -C 3 -V
# RoCEv2 with other hosts
softhca run --netdev eth0 -- ib_send_bw -R 192.0.2.2
# One host of a simulated InfiniBand subnet
softhca run --topology cluster.net --node host7 -- ibstat",
    ),
    (
        "up",
        "# Keep a subnet, its counters and its errors between programs
softhca up --fabric lab --topology cluster.net
softhca run --fabric lab -- ibnetdiscover
softhca down --fabric lab",
    ),
    (
        "status",
        "# The bytes that the first port has sent
softhca status --json | jq '.nodes[0].ports[0].traffic.sent_bytes'",
    ),
    (
        "fault",
        "# A lossy link, then a clean one
softhca fault drop=2% delay=1ms
softhca fault clear
# Pull the cable for a second
softhca fault port=down; sleep 1; softhca fault port=up
# One process's device dies
softhca fault --pid 4242 fatal",
    ),
    (
        "completions",
        "# For this shell
source <(softhca completions bash)",
    ),
    (
        "man",
        "# Read it without installing it
softhca man | man -l -",
    ),
];

const ENVIRONMENT: &[(&str, &str)] = &[
    ("SOFTHCA_FABRIC", "The fabric's name, unless --fabric gives one. Programs inherit it."),
    ("TMPDIR", "Where the library and the sysfs tree are kept. It must not be mounted noexec."),
];

fn examples_for(command: &Command) -> Option<&'static str> {
    EXAMPLES.iter().find(|(name, _)| *name == command.get_name()).map(|&(_, text)| text)
}

pub fn with_examples(command: Command) -> Command {
    let style = command.get_styles().get_header();
    let help = examples_for(&command)
        .map(|text| format!("{style}Examples:{style:#}\n  {}", text.replace('\n', "\n  ")));
    match help {
        Some(help) => command.after_help(help),
        None => command,
    }
    .mut_subcommands(with_examples)
}

pub fn completions(shell: Shell, mut command: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "softhca", &mut script);
    Ok(stdout().write_all(&script)?)
}

/// One page, with a section for each subcommand.
pub fn man_page(command: Command) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let (page, mut text) = (Man::new(command.clone()), Vec::new());
    page.render_title(&mut text)?;
    page.render_name_section(&mut text)?;
    page.render_synopsis_section(&mut text)?;
    page.render_description_section(&mut text)?;
    render_examples(&command, &mut text)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (part, mut body) = (Man::new(subcommand.clone()), Vec::new());
        part.render_synopsis_section(&mut body)?;
        part.render_description_section(&mut body)?;
        part.render_options_section(&mut body)?;
        render_examples(subcommand, &mut body)?;
        writeln!(text, ".SH \"SOFTHCA {}\"", subcommand.get_name().to_uppercase())?;
        text.extend(String::from_utf8(body)?.replace("\n.SH ", "\n.SS ").bytes());
    }
    let mut roff = Roff::new();
    roff.control("SH", ["ENVIRONMENT"]);
    for &(name, meaning) in ENVIRONMENT {
        roff.control("TP", []).control("B", [name]).text([roman(meaning)]);
    }
    roff.control("SH", ["EXIT STATUS"]).text([roman(
        "The status of run is the program's own, or 126 if it cannot be executed and 127 if it \
         is not found. Otherwise 0 is success, 1 a failure and 2 a wrong command line.",
    )]);
    roff.to_writer(&mut text)?;
    Ok(stdout().write_all(&text)?)
}

fn render_examples(command: &Command, text: &mut Vec<u8>) -> std::io::Result<()> {
    let Some(examples) = examples_for(command) else { return Ok(()) };
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]).control("EX", []).text([roman(examples)]).control("EE", []);
    roff.to_writer(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    #[test]
    fn every_example_is_a_valid_command_line() {
        for line in EXAMPLES.iter().flat_map(|(_, text)| text.lines()) {
            let Some(start) = line.find("softhca ") else { continue };
            let words =
                line[start..].split(['|', '&', ')', ';']).next().unwrap().split_whitespace();
            let parsed = crate::Arguments::command().try_get_matches_from(words);
            assert!(parsed.is_ok(), "{line}");
        }
    }
}
