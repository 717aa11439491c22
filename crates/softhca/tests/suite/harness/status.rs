//! What `softhca status` says about a host's fabric.

use super::{Host, Output, Program, Running};
use serde_json::Value;

impl Host {
    /// The JSON, or null if the fabric is not running.
    pub fn status(&self) -> Value {
        let output = self.command("softhca status --json").start().quietly().wait();
        serde_json::from_str(&output.stdout).unwrap_or_default()
    }

    /// The payload that all ports together have sent.
    pub fn bytes_sent(&self) -> u64 {
        let status = self.status();
        let nodes = status["nodes"].as_array().expect("the fabric is running");
        let ports = nodes.iter().flat_map(|node| node["ports"].as_array().unwrap());
        ports.map(|port| port["traffic"]["sent_bytes"].as_u64().unwrap()).sum()
    }

    /// One of the first node's counters, named as under `hw_counters`.
    pub fn counter(&self, name: &str) -> u64 {
        let path = format!("/sys/class/infiniband/softhca0/ports/1/hw_counters/{name}");
        self.run(&format!("cat {path}")).start().quietly().succeeds().stdout.trim().parse().unwrap()
    }

    /// Waits until `server`, or anything else in the fabric, listens through `rdma_cm`.
    #[track_caller]
    pub fn wait_for_rdma_listener(&self, server: &Running) {
        server.wait_until("it listened through rdma_cm", || {
            self.status()["listeners"][0].is_object()
        });
    }

    /// Starts `server` on this host, and `client` once it listens. Both must succeed.
    #[track_caller]
    pub fn rdma_pair(&self, server: Program, client: Program) -> (Output, Output) {
        let server = server.start();
        self.wait_for_rdma_listener(&server);
        let client = client.succeeds();
        (server.succeeds(), client)
    }
}
