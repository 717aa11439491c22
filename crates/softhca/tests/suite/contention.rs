//! Nothing waits for what it does not need: another QP, another thread or a peer that stands still.

use crate::behaviour::{Side, finish, on_one_host, start, step_in};
use crate::harness::{ControlGroup, Host, prepare, require_root};
use std::os::unix::fs::symlink;
use std::process::Command;

#[test]
fn thousands_of_busy_qps_do_not_time_out() {
    on_one_host("busy.");
}

#[test]
fn unreliable_messages_hold_nothing_up() {
    on_one_host("unreliable.");
}

#[test]
fn threads_work_side_by_side() {
    on_one_host("threads.");
}

#[test]
fn a_signal_handler_can_clean_up() {
    on_one_host("handlers.");
}

#[test]
fn a_frozen_peer_blocks_no_verb() {
    require_root("to make a control group");
    let (host, group) = (Host::new(), ControlGroup::new());
    symlink(group.path(), host.path("cgroup")).unwrap();
    let side = Side::local(&host);
    let [writer, target] = start("behaviour", side, side, "staged.a_frozen_writer");
    step_in(&host, &writer, |pid| group.add(pid));
    // A target that fails leaves the writer frozen.
    target.succeeds();
    writer.succeeds();
}

#[test]
fn our_threads_do_not_take_after_a_pinned_batch_thread() {
    on_one_host("scheduling.a_batch_opener");
}

#[test]
fn our_threads_do_not_take_after_a_pinned_real_time_thread() {
    require_root("to give a process real-time priority");
    let host = Host::new();
    let side = Side::local(&host);
    let sides = start("behaviour", side, side, "scheduling.a_real_time_opener");
    step_in(&host, &sides[1], |pid| {
        prepare(Command::new("chrt").args(["--fifo", "--pid", "10", pid]));
    });
    finish(sides);
}
