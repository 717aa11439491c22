//! `softhca bench`: a verbs client and server, each under `softhca run`, that check what they move.

mod verbs;

use abi::{
    IBV_WC_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM,
};
use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use rustix::fd::{AsFd, OwnedFd};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, iter};
use verbs::{DEPTH, Endpoint};

const MIB: usize = 1 << 20;
const TIME_PER_TEST: Duration = Duration::from_millis(250);
/// Requests between signalled ones, and between looks at the clock.
const BATCH: u64 = DEPTH / 4;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    PingPong,
    Send,
    Write,
    Read,
}

const TESTS: [(&str, Kind, usize); 8] = [
    ("send latency, 8 B", Kind::PingPong, 8),
    ("send rate, 8 B", Kind::Send, 8),
    ("send bandwidth, 64 KiB", Kind::Send, 64 << 10),
    ("send bandwidth, 1 MiB", Kind::Send, MIB),
    ("write bandwidth, 64 KiB", Kind::Write, 64 << 10),
    ("write bandwidth, 1 MiB", Kind::Write, MIB),
    ("read bandwidth, 64 KiB", Kind::Read, 64 << 10),
    ("read bandwidth, 1 MiB", Kind::Read, MIB),
];

#[derive(Args)]
pub struct Options {
    /// Be one end, with the other on standard input
    #[arg(long, hide = true)]
    role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Role {
    Client,
    Server,
}

pub fn run(options: &Options) -> Result<()> {
    match options.role {
        None => start_both_ends(),
        Some(role) => take_part(role, io::stdin().as_fd().try_clone_to_owned()?.into()),
    }
}

fn start_both_ends() -> Result<()> {
    let softhca = env::current_exe()?;
    let fabric = format!("bench-{}", std::process::id());
    let start = |role: &str, socket: UnixStream| {
        Command::new(&softhca)
            .args(["run", "--fabric", &fabric, "--"])
            .arg(&softhca)
            .args(["bench", "--role", role])
            .stdin(OwnedFd::from(socket))
            .spawn()
    };
    let sockets = UnixStream::pair()?;
    let (mut server, mut client) = (start("server", sockets.0)?, start("client", sockets.1)?);
    let statuses = [client.wait()?, server.wait()?];
    ensure!(statuses.iter().all(|status| status.success()), "the benchmark failed");
    Ok(writeln!(io::stdout(), "Data verified between two processes, through libibverbs.")?)
}

fn take_part(role: Role, mut peer: UnixStream) -> Result<()> {
    let mut endpoint = Endpoint::open(MIB)?;
    let card = exchange(&mut peer, endpoint.card())?;
    endpoint.connect(card)?;
    for (number, (name, kind, size)) in TESTS.into_iter().enumerate() {
        let mut random = fastrand::Rng::with_seed(number as u64);
        let content: Vec<u8> = iter::repeat_with(|| random.u8(..)).take(size).collect();
        let is_source = (role == Role::Server) == (kind == Kind::Read);
        endpoint.store(&if is_source { content.clone() } else { vec![0; size] });
        exchange(&mut peer, [0])?;

        let start = Instant::now();
        let messages = match (role, kind) {
            (Role::Client, Kind::PingPong) => ping(&mut endpoint, start)?,
            (Role::Client, _) => stream(&mut endpoint, kind, size, start)?,
            (Role::Server, Kind::PingPong | Kind::Send) => serve(&mut endpoint, kind, size)?,
            (Role::Server, _) => 0,
        };
        let rate = messages as f64 / start.elapsed().as_secs_f64();

        let counted = u64::from_ne_bytes(exchange(&mut peer, messages.to_ne_bytes())?);
        ensure!(kind != Kind::Send || counted == messages, "{name}: messages were lost");
        ensure!(endpoint.load(size) == content, "{name}: wrong data arrived");
        if role == Role::Client {
            writeln!(io::stdout(), "{name:24}{}", figure(kind, size, rate))?;
        }
    }
    exchange(&mut peer, [0]).map(drop)
}

fn figure(kind: Kind, size: usize, messages_per_second: f64) -> String {
    match (kind, size) {
        (Kind::PingPong, _) => format!("{:7.2} µs", 1e6 / messages_per_second / 2.0),
        (_, 8) => format!("{:7.2} M/s", messages_per_second / 1e6),
        _ => format!("{:7.2} GB/s", messages_per_second * size as f64 / 1e9),
    }
}

fn exchange<const N: usize>(peer: &mut UnixStream, mut bytes: [u8; N]) -> Result<[u8; N]> {
    (peer.write_all(&bytes).and_then(|()| peer.read_exact(&mut bytes)))
        .context("the other end has stopped")?;
    Ok(bytes)
}

fn is_time_up(messages: u64, start: Instant) -> bool {
    messages.is_multiple_of(BATCH) && start.elapsed() > TIME_PER_TEST
}

/// Immediate data marks the last send.
fn send_opcode(is_last: bool) -> u32 {
    if is_last { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND }
}

fn ping(endpoint: &mut Endpoint, start: Instant) -> Result<u64> {
    let mut rounds = 0;
    loop {
        rounds += 1;
        let is_last = is_time_up(rounds, start);
        endpoint.post(send_opcode(is_last), 8, rounds.is_multiple_of(BATCH))?;
        ensure!(endpoint.receive()?.byte_len == 8, "a reply has the wrong length");
        if is_last {
            return Ok(rounds);
        }
    }
}

fn stream(endpoint: &mut Endpoint, kind: Kind, size: usize, start: Instant) -> Result<u64> {
    let mut messages = 0;
    loop {
        messages += 1;
        let is_last = is_time_up(messages, start);
        let opcode = match kind {
            Kind::Write => IBV_WR_RDMA_WRITE,
            Kind::Read => IBV_WR_RDMA_READ,
            _ => send_opcode(is_last),
        };
        endpoint.post(opcode, size, messages.is_multiple_of(BATCH))?;
        if is_last {
            return endpoint.finish_requests().map(|()| messages);
        }
    }
}

fn serve(endpoint: &mut Endpoint, kind: Kind, size: usize) -> Result<u64> {
    let mut messages = 0u64;
    loop {
        messages += 1;
        let arrival = endpoint.receive()?;
        ensure!(arrival.byte_len as usize == size, "a message has the wrong length");
        if kind == Kind::PingPong {
            endpoint.post(IBV_WR_SEND, size, messages.is_multiple_of(BATCH))?;
        }
        if arrival.wc_flags & IBV_WC_WITH_IMM != 0 {
            return Ok(messages);
        }
    }
}
