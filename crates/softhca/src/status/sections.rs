//! The tables that `status` prints and `top` draws.

use super::table::{Table, printable, scaled};
use protocol::status::{Depth, Endpoint, FabricStatus, Objects, ProcessStatus};
use std::fmt::Display;

/// The longest table in the text form. The JSON form is not cut.
const MOST_ROWS: usize = 64;

pub fn report(name: &str, status: &FabricStatus) -> String {
    let sections = [
        ("Ports", ports(status)),
        ("GIDs", gids(status)),
        ("Processes", processes(status)),
        ("Queue pairs", queue_pairs(status)),
        ("Memory regions", regions(status)),
        ("DMA handles", dma_handles(status)),
        ("rdma_cm", endpoints(status)),
        ("Counters", counters(status)),
        ("Recent errors", errors(status)),
    ];
    let mut text = title(name, status) + "\n";
    for (heading, table) in sections {
        let lines = cut(table.lines(), 1 + MOST_ROWS);
        if !lines.is_empty() {
            text += &format!("\n{heading}\n  {}\n", lines.join("\n  "));
        }
    }
    text
}

/// Shortens a table to `height` lines, the last of which says what is missing.
pub fn cut(mut lines: Vec<String>, height: usize) -> Vec<String> {
    if lines.len() > height {
        let hidden = lines.split_off(height.saturating_sub(1));
        lines.push(format!("... and {} more", hidden.len()));
    }
    lines
}

pub fn title(name: &str, status: &FabricStatus) -> String {
    let network = status.netdev.as_ref().map_or(String::new(), |netdev| format!(" on {netdev}"));
    printable(&format!("Fabric {name}: {}{network}, daemon {}", status.link, status.daemon_pid))
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn qp_number(number: u32) -> String {
    wire::Qpn::new(number).to_string()
}

fn ports(status: &FabricStatus) -> Table {
    let mut ports: Vec<_> = (status.nodes.iter())
        .flat_map(|node| node.ports.iter().map(move |port| (node, port)))
        .collect();
    // In a large fabric, the ports that carry something must survive the cut.
    ports.sort_by_key(|(_, port)| port.traffic == Default::default());
    let rows = ports.into_iter().map(|(node, port)| {
        [
            node.name.clone(),
            port.number.to_string(),
            port.state.clone(),
            or_dash((port.lid != 0).then_some(wire::Lid(port.lid))),
            port.mtu.to_string(),
            scaled(port.traffic.sent_bytes as f64, "B"),
            scaled(port.traffic.received_bytes as f64, "B"),
        ]
    });
    Table::new(&["NODE", "PORT>", "STATE", "LID>", "MTU>", "SENT>", "RECEIVED>"], rows)
}

/// Only RoCE's, among which a program must choose.
fn gids(status: &FabricStatus) -> Table {
    let ports = status.nodes.iter().flat_map(|node| &node.ports).filter(|_| status.link == "roce");
    let rows =
        ports.flat_map(|port| &port.gids).map(|(index, gid)| [index.to_string(), gid.clone()]);
    Table::new(&["INDEX>", "GID"], rows)
}

pub fn node_name<'a>(status: &'a FabricStatus, process: &ProcessStatus) -> &'a str {
    status.nodes.iter().find(|node| node.id == process.node).map_or("", |node| &node.name)
}

fn processes(status: &FabricStatus) -> Table {
    let rows = status.processes.iter().map(|process| {
        let objects = process.objects.as_ref();
        [
            process.program.pid.to_string(),
            process.program.command.clone(),
            node_name(status, process).into(),
            or_dash(objects.map(|objects| objects.qp_count)),
            or_dash(objects.map(|objects| objects.region_count)),
            scaled(process.traffic.sent_bytes as f64, "B"),
            scaled(process.traffic.received_bytes as f64, "B"),
            if objects.is_some() { "" } else { "does not answer; is it stopped?" }.into(),
        ]
    });
    Table::new(&["PID>", "COMMAND", "NODE", "QPS>", "MRS>", "SENT>", "FETCHED>", ""], rows)
}

/// One kind of object from every process, each with the process's id.
fn each<'a, T: 'a>(
    status: &'a FabricStatus,
    list: fn(&Objects) -> &Vec<T>,
) -> impl Iterator<Item = (String, &'a T)> {
    status.processes.iter().flat_map(move |process| {
        process.objects.iter().flat_map(list).map(|item| (process.program.pid.to_string(), item))
    })
}

pub fn queue_pairs(status: &FabricStatus) -> Table {
    let depth = |depth: Depth| format!("{}/{}", depth.used, depth.capacity);
    let rows = each(status, |objects| &objects.qps).map(|(pid, qp)| {
        let peer = qp.peer.as_ref();
        [
            pid,
            qp_number(qp.number),
            qp.service.clone(),
            qp.state.clone(),
            depth(qp.send_queue),
            if qp.starved { "starved".into() } else { depth(qp.receive_queue) },
            or_dash(peer.map(|peer| &peer.path)),
            or_dash(peer.map(|peer| format!("{} at {}", qp_number(peer.qp), peer.address))),
        ]
    });
    Table::new(&["PID>", "QP", "TYPE", "STATE", "SENDS>", "RECVS>", "PATH", "PEER"], rows)
}

fn regions(status: &FabricStatus) -> Table {
    let rows = each(status, |objects| &objects.regions).map(|(pid, region)| {
        [
            pid,
            wire::Key(region.key).to_string(),
            format!("{:#x}", region.address),
            region.length.to_string(),
            or_dash(region.cpu),
            region.access.join(" "),
        ]
    });
    Table::new(&["PID>", "KEY", "ADDRESS>", "BYTES>", "CPU>", "ACCESS"], rows)
}

fn dma_handles(status: &FabricStatus) -> Table {
    let rows = each(status, |objects| &objects.dma_handles).map(|(pid, handle)| {
        [
            pid,
            or_dash(handle.cpu),
            or_dash(handle.processing_hint),
            or_dash(handle.persistent.map(|is| if is { "persistent" } else { "volatile" })),
        ]
    });
    Table::new(&["PID>", "CPU>", "HINT>", "MEMORY"], rows)
}

pub fn endpoints(status: &FabricStatus) -> Table {
    let row = |endpoint: &Endpoint| {
        [
            endpoint.program.pid.to_string(),
            endpoint.port_space.clone(),
            endpoint.state.clone(),
            or_dash(endpoint.qp.map(qp_number)),
            endpoint.address.clone(),
            or_dash(endpoint.peer.as_ref()),
        ]
    };
    let rows = status.listeners.iter().chain(&status.connections).map(row);
    Table::new(&["PID>", "SPACE", "STATE", "QP", "ADDRESS", "PEER"], rows)
}

/// Those that are not zero.
pub fn counters(status: &FabricStatus) -> Table {
    let rows = status.nodes.iter().flat_map(|node| {
        let raised = node.counters.iter().filter(|(_, count)| **count != 0);
        raised.map(|(name, count)| [node.name.clone(), name.clone(), count.to_string()])
    });
    Table::new(&["NODE", "COUNTER", "COUNT>"], rows)
}

/// The newest comes first.
pub fn errors(status: &FabricStatus) -> Table {
    let rows = status.errors.iter().rev().map(|error| {
        let (pid, command) = (error.program.pid.to_string(), error.program.command.clone());
        [format!("{} s", error.seconds_ago), pid, command, error.cause.clone()]
    });
    Table::new(&["AGO>", "PID>", "COMMAND", "CAUSE"], rows)
}
