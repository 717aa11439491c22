//! Topology files, and the subnets made from those that are accepted.
#![no_main]

use management::subnet::Subnet;
use management::topology::Topology;
use std::path::Path;
use wire::{Address, Lid, LinkKind, NodeId};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let link =
        if bytes.len().is_multiple_of(2) { LinkKind::InfiniBand } else { LinkKind::OmniPath };
    // What follows a form feed stands for every file that is included.
    let mut files = bytes.split(|&byte| byte == 0x0c);
    let (top, included) = (files.next().unwrap_or_default(), files.next().unwrap_or_default());
    let mut read = |path: &Path| Ok(if path == "top" { top } else { included }.to_vec());
    let Ok(mut topology) = Topology::load(Path::new("top"), link, &mut read) else { return };
    topology.assign_lids(Lid(1)).unwrap();

    let subnet = Subnet::self_managed(topology);
    let hosts = (0..4).map(NodeId).filter_map(|node| subnet.host_port(node, 1));
    for (from, to) in hosts.clone().flat_map(|from| hosts.clone().map(move |to| (from, to))) {
        let dlid = subnet.host(to.node).unwrap().endpoint(1).lid;
        let (_, end) = subnet.path(from, &Address { port: 1, dlid, ..Address::default() });
        assert!(end.is_err() || end == Ok(to), "LID {dlid} leads to {end:?}, not {to:?}");
    }
});
