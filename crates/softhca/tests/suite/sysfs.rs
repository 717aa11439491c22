//! The sysfs tree and `/dev/infiniband`, as programs in several languages see them.

use crate::harness::{Host, wait_until};

const PORT: &str = "/sys/class/infiniband/softhca0/ports/1";
const REAL_PATH: &str = "/sys/devices/pci7368:00/7368:00:00.0/infiniband/softhca0";

#[test]
fn c_reaches_the_tree_by_every_call_and_other_files_are_untouched() {
    for (name, flags) in
        [("paths", ""), ("paths64", "-O2 -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64")]
    {
        Host::new().compile(name, &format!("cc paths.c {flags}")).run(name).succeeds();
    }
}

#[test]
fn cpp_walks_the_tree() {
    let host = Host::new();
    let output = host.compile("paths-cpp", "c++ -std=c++17 paths.cpp").run("paths-cpp").succeeds();
    assert_eq!(output.stdout, format!("{REAL_PATH} Ethernet\n"));
}

#[test]
fn python_walks_the_tree() {
    let script = "from pathlib import Path
for device in Path('/sys/class/infiniband').iterdir():
    print(device.resolve(), (device / 'node_type').read_text(), end='')
print(Path('/dev/infiniband/rdma_cm').is_char_device())";
    let output = Host::new().run(&format!("python3 -c \"{script}\"")).succeeds();
    assert_eq!(output.stdout, format!("{REAL_PATH} 1: CA\nTrue\n"));
}

#[test]
fn shells_walk_the_tree() {
    let host = Host::isolated();
    let script = "cd /sys/class; echo infiniband/*; cd infiniband/softhca0; cat ports/*/rate
                  ls device/net; [ -c /dev/infiniband/uverbs0 ]; ls -l /dev/infiniband | grep -c ^c";
    for shell in ["dash", "bash"] {
        let output = host.run(&format!("{shell} -ec '{script}'")).succeeds();
        assert_eq!(output.stdout, "infiniband/softhca0\n100 Gb/sec (4X EDR)\neth0\n2\n");
        assert_eq!(output.stderr, "");
    }
    assert!(host.run("ibstatus").succeeds().stdout.contains("4: ACTIVE"));
    assert!(host.run("ibstat").succeeds().stdout.contains("Link layer: Ethernet"));
}

#[test]
fn the_gid_table_follows_the_hosts_addresses() {
    let host = Host::isolated();
    host.command("softhca up").succeeds();
    let gid = |index: u8| host.run(&format!("cat {PORT}/gids/{index}")).succeeds().stdout;
    assert!(gid(0).starts_with("fe80:0000:0000:0000:"));
    assert!(gid(1).ends_with(":ffff:c000:0201\n"));
    assert!(gid(2).starts_with("2001:0db8:"));

    host.administer("ip address del 192.0.2.1/24 dev eth0");
    wait_until("the GID has gone", || gid(1) == format!("{}0000\n", "0000:".repeat(7)));
    host.run(&format!("cat {PORT}/gid_attrs/types/1")).fails();
    host.administer("ip address add 198.51.100.7/24 dev eth0");
    wait_until("the GID has come", || gid(1).ends_with(":ffff:c633:6407\n"));
    assert!(gid(2).starts_with("2001:0db8:"));
    let attributes = host.run(&format!("cat {PORT}/gid_attrs/types/1 {PORT}/gid_attrs/ndevs/1"));
    assert_eq!(attributes.succeeds().stdout, "RoCE v2\neth0\n");
}

#[test]
fn the_rdma_tool_shows_the_device() {
    let host = Host::isolated();
    let link = host.run("rdma link").succeeds().stdout;
    assert_eq!(link.trim(), "link softhca0/1 state ACTIVE physical_state LINK_UP netdev eth0");
    let json = host.run("rdma -j link show softhca0/1").succeeds().stdout;
    assert!(json.contains(r#""netdev":"eth0""#), "{json}");
    assert!(host.run("rdma dev").succeeds().stdout.starts_with("0: softhca0: node_type ca"));
}

#[test]
fn a_device_files_descriptor_behaves_as_the_kernels() {
    Host::new().compile("device_file", "cc device_file.c").run("device_file").succeeds();
}
