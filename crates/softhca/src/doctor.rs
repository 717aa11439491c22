//! `softhca doctor`: what on this host would block or slow softhca, and the cure.

use crate::installation::Installation;
use crate::status::printable;
use anyhow::{Result, bail};
use os::control::{Connection, Listener};
use os::interfaces::{self, Interface};
use rustix::process::{Resource, getrlimit};
use std::fs;
use std::net::IpAddr;

/// Enough for a few hundred processes in a fabric.
const ENOUGH_DESCRIPTORS: u64 = 4096;
/// A socket buffer that holds a burst from several fast senders.
const ENOUGH_BUFFER: u64 = 4 << 20;
const ROCE_PORT: u16 = 4791;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    /// Everything works, more slowly.
    Slows,
    /// Some programs or options do not work.
    Limits,
    /// Nothing works.
    Blocks,
}

struct Problem {
    verdict: Verdict,
    what: String,
    cure: &'static str,
}

/// A check that passes says what it found.
type Finding = Result<String, Problem>;

fn problem(verdict: Verdict, what: impl Into<String>, cure: &'static str) -> Finding {
    Err(Problem { verdict, what: what.into(), cure })
}

pub fn run() -> Result<()> {
    let interfaces = interfaces::list().unwrap_or_default();
    let findings = [
        ("directory", directory()),
        ("/proc", proc_file_system()),
        ("shared memory", shared_memory()),
        ("local sockets", local_sockets()),
        ("peer memory", peer_memory()),
        ("pinned pages", pinned_pages()),
        ("processors", processors()),
        ("descriptors", descriptors()),
        ("addresses", addresses(&interfaces)),
        ("RoCE port", roce_port()),
        ("UDP buffers", udp_buffers()),
    ];
    for (subject, finding) in &findings {
        let (word, what) = match finding {
            Ok(what) => ("ok", what),
            Err(Problem { verdict: Verdict::Slows, what, .. }) => ("slows", what),
            Err(Problem { verdict: Verdict::Limits, what, .. }) => ("limits", what),
            Err(Problem { verdict: Verdict::Blocks, what, .. }) => ("BLOCKS", what),
        };
        println!("{word:<7} {subject:<14} {}", printable(what));
        if let Err(Problem { cure, .. }) = finding {
            println!("{:<22} cure: {cure}", "");
        }
    }
    let mut problems = findings.iter().filter_map(|(_, finding)| finding.as_ref().err());
    if problems.any(|problem| problem.verdict == Verdict::Blocks) {
        bail!("this host cannot run a fabric until what BLOCKS is cured");
    }
    Ok(())
}

fn setting(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok()
}

fn directory() -> Finding {
    // Past a limit on file sizes, unpacking the library would kill this process.
    if getrlimit(Resource::Fsize).current.is_some() {
        return Ok("not tried, because file sizes are limited".into());
    }
    match Installation::new(&std::env::temp_dir()) {
        Ok(installation) => Ok(format!("{} is private", installation.directory().display())),
        Err(error) => {
            let cure = "point TMPDIR at a writable directory that is not mounted noexec";
            problem(Verdict::Blocks, format!("{error:#}"), cure)
        }
    }
}

fn proc_file_system() -> Finding {
    match fs::File::open("/proc/self/maps") {
        Ok(_) => Ok("is mounted".into()),
        Err(error) => problem(Verdict::Blocks, error.to_string(), "mount -t proc proc /proc"),
    }
}

fn shared_memory() -> Finding {
    if let Err(errno) = os::memory::empty_memfd("softhca-doctor") {
        let what = format!("memfd_create fails: {errno}");
        return problem(Verdict::Blocks, what, "allow it in the seccomp profile");
    }
    if let Some(limit) = getrlimit(Resource::Fsize).current {
        let what = format!("files, and so memfds, are limited to {limit} bytes");
        return problem(Verdict::Blocks, what, "ulimit -f unlimited");
    }
    if let Some(limit) = getrlimit(Resource::As).current {
        let what = format!(
            "a process maps 135 MiB and more for each peer, and its address space has {limit} bytes"
        );
        return problem(Verdict::Limits, what, "ulimit -v unlimited");
    }
    Ok("memfds work; neither /dev/shm nor locked memory is needed".into())
}

fn local_sockets() -> Finding {
    let name = format!("softhca/doctor/{}", std::process::id());
    match Listener::bind(&name).and_then(|_listener| Connection::to(&name)) {
        Ok(_) => Ok("abstract Unix sockets work".into()),
        Err(errno) => {
            let what = format!("an abstract Unix socket fails: {errno}");
            problem(Verdict::Blocks, what, "allow AF_UNIX in the sandbox's policy")
        }
    }
}

fn peer_memory() -> Finding {
    const SLOW: &str = "so large transfers are copied twice";
    if !os::process::copies_by_system_call() {
        let cure = "allow process_vm_readv and process_vm_writev (Docker: --cap-add SYS_PTRACE)";
        return problem(Verdict::Slows, format!("process_vm_readv is refused, {SLOW}"), cure);
    }
    match setting("kernel/yama/ptrace_scope") {
        Some(scope @ 2..) => {
            let what = format!("Yama's ptrace scope is {scope}, {SLOW}");
            problem(Verdict::Slows, what, "set kernel.yama.ptrace_scope=1 (from 3, at boot)")
        }
        _ => Ok("processes can copy straight to each other".into()),
    }
}

fn pinned_pages() -> Finding {
    let cause = match pinning::check() {
        Ok(Ok(())) => return Ok("a region keeps its pages when the program unmaps them".into()),
        Ok(Err(obstacle)) => obstacle.to_string(),
        Err(errno) => format!("/proc/self/maps cannot be read: {errno}"),
    };
    let what = format!("a region loses the pages that its program unmaps, because {cause}");
    problem(
        Verdict::Limits,
        what,
        "use glibc on x86-64 and allow writable code, or deregister memory before freeing it",
    )
}

fn processors() -> Finding {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => {
            let what = "there is only one, so programs that poll wait for each other";
            problem(Verdict::Slows, what, "allow two or more, or use completion events")
        }
        count => Ok(format!("{count} can be used")),
    }
}

fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).maximum {
        Some(limit @ ..ENOUGH_DESCRIPTORS) => {
            let what = format!("the daemon needs some for each process, and may have {limit}");
            problem(Verdict::Limits, what, "raise the hard limit: ulimit -Hn 4096")
        }
        Some(limit) => Ok(format!("up to {limit}")),
        None => Ok("without limit".into()),
    }
}

fn addresses(interfaces: &[Interface]) -> Finding {
    let with_ipv4 = |loopback| {
        let mut up = interfaces.iter().filter(|each| each.running && each.loopback == loopback);
        up.find(|interface| interface.addresses.iter().any(IpAddr::is_ipv4))
    };
    match (with_ipv4(true), with_ipv4(false)) {
        (None, _) => {
            let what = "loopback is down, so programs cannot reach localhost";
            problem(Verdict::Limits, what, "ip link set lo up")
        }
        (_, None) => {
            let what = "only loopback has an IPv4 address, and libfabric ignores it";
            problem(Verdict::Limits, what, "give another interface, even a dummy, an address")
        }
        (_, Some(interface)) => Ok(format!("loopback and {} have IPv4", interface.name)),
    }
}

fn roce_port() -> Finding {
    let suffix = format!(":{ROCE_PORT:04X}");
    let is_taken = ["udp", "udp6"].iter().any(|table| {
        let sockets = fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
        let mut addresses = sockets.lines().filter_map(|line| line.split_whitespace().nth(1));
        addresses.any(|address| address.ends_with(&suffix))
    });
    if is_taken {
        let what = format!("UDP port {ROCE_PORT} is taken, so no new fabric can have --netdev");
        return problem(Verdict::Limits, what, "end the fabric that has it, or rmmod rdma_rxe");
    }
    Ok(format!("UDP port {ROCE_PORT} is free for --netdev"))
}

fn udp_buffers() -> Finding {
    match setting("net/core/rmem_max") {
        Some(bytes @ ..ENOUGH_BUFFER) => {
            let what = format!("with --netdev, {bytes} bytes overflow under several senders");
            problem(Verdict::Slows, what, "sysctl net.core.rmem_max=4194304")
        }
        Some(bytes) => Ok(format!("up to {bytes} bytes")),
        None => Ok("their limit is set outside this network namespace".into()),
    }
}
