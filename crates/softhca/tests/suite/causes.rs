//! What softhca says when a program makes a mistake. The cases are in `tests/c/behaviour`.

use crate::behaviour::{Side, start};
use crate::harness::{Host, Running};

/// What both sides print on standard error.
#[track_caller]
fn complaints(host: &Host, options: &str, case: &str) -> String {
    complaints_at(Side { options, ..Side::local(host) }, case)
}

#[track_caller]
fn complaints_at(side: Side, case: &str) -> String {
    start("behaviour", side, side, case).map(Running::succeeds).map(|side| side.stderr).concat()
}

/// Each case must print a line that holds all of its pieces.
macro_rules! causes {
    ($($name:ident: $case:literal => $pieces:expr;)*) => {$(
        #[test]
        fn $name() {
            let printed = complaints(&Host::new(), "", $case);
            assert!(printed.lines().all(|line| line.starts_with("softhca: ")));
            assert!(printed.lines().any(|line| $pieces.iter().all(|piece| line.contains(piece))));
        }
    )*};
}

causes! {
    a_missing_attribute: "causes.missing_and" => ["ibv_modify_qp", "IBV_QP_MIN_RNR_TIMER"];
    a_forbidden_attribute: "causes.missing_and" => ["ibv_modify_qp", "IBV_QP_SQ_PSN"];
    a_roce_address_without_a_grh: "causes.no_grh" => ["needs a GRH", "is_global"];
    mixed_ip_versions: "linux.an_address" => ["ibv_create_ah", "differ in IP version"];
    a_zero_gid: "linux.an_address" => ["ibv_modify_qp", "the destination GID is zero"];
    a_bad_invalidation: "linux.a_send_that" => ["IBV_WC_MW_BIND_ERR", "0x07654321"];
    a_long_datagram: "linux.a_datagram" => ["dropped", "101 bytes", "receive's 140"];
    a_damaged_handle: "linux.a_damaged" => ["ibv_modify_qp", "handle has been overwritten"];
    another_context: "linux.objects_of" => ["ibv_create_qp", "belongs to another context"];
    an_inline_read: "mlx5.a_request_that" => ["IBV_WC_LOC_QP_OP_ERR", "IBV_SEND_INLINE"];
    a_wrong_qp_number: "causes.wrong_qp" => ["IBV_WC_RETRY_EXC_ERR", "dest_qp_num is wrong"];
    a_wrong_psn: "errors.a_psn_ahead" => ["IBV_WC_RETRY_EXC_ERR", "0x000002", "expects PSN 0xfffffd"];
    unequal_mtus: "errors.unequal_mtus" => ["path_mtu is 1024 here and 256 there"];
    an_unknown_key: "causes.unknown_key" => ["IBV_WC_REM_ACCESS_ERR", "0x00001234 names no region"];
    a_stale_key: "causes.stale_key" => ["IBV_WC_REM_ACCESS_ERR", "stale"];
    a_range_outside_the_key: "causes.out_of" => ["IBV_WC_REM_ACCESS_ERR", "covers 262144 bytes"];
    a_missing_right: "causes.missing_right" => ["IBV_WC_REM_ACCESS_ERR", "lacks IBV_ACCESS_REMOTE_READ"];
    no_receive: "causes.no_receive" => ["IBV_WC_RNR_RETRY_EXC_ERR", "no receive"];
    a_short_receive: "causes.short_receive" => ["IBV_WC_LOC_LEN_ERR", "100", "101"];
    a_full_send_queue: "queues.full_queues" => ["ibv_post_send", "is full", "max_send_wr is 10"];
    a_full_receive_queue: "queues.full_queues" => ["ibv_post_recv", "is full", "8"];
    a_full_completion_queue: "queues.an_overflowing" => ["completion queue", "overflow"];
    an_object_in_use: "device.objects_in_use" => ["ibv_destroy_cq", "still in use by 1 × QP"];
}

#[test]
fn a_wrong_gid_index() {
    let printed = complaints_at(Side::at(&Host::isolated(), "2001:db8::1"), "causes.wrong_gid");
    assert!(printed.contains("IBV_WC_RETRY_EXC_ERR") && printed.contains("sgid_index 0"));
}

#[test]
fn a_host_that_cannot_be_reached() {
    for (options, address, errno, cause) in [
        ("", "192.0.2.1", "ENETUNREACH", "192.0.2.99 is not on this host"),
        ("--netdev eth0", "192.0.2.1", "ETIMEDOUT", "neither 192.0.2.99 nor a router"),
        ("--netdev eth0", "2001:db8::1", "ETIMEDOUT", "neither 2001:db8::63 nor a router"),
    ] {
        let printed =
            complaints_at(Side { host: &Host::isolated(), options, address }, "causes.absent");
        assert!(printed.contains(errno) && printed.contains(cause), "{printed}");
    }
}

#[test]
fn repeats_are_limited() {
    let lines = complaints(&Host::new(), "", "causes.repeats").lines().count();
    assert!((10..100).contains(&lines));
}

#[test]
fn flushes_and_clean_runs_print_nothing() {
    for cases in ["states.the_error_state_flushes", "queues.sleeping_on_events"] {
        assert_eq!(complaints(&Host::new(), "", cases), "");
    }
}

#[test]
fn a_quiet_run_prints_nothing_but_status_remembers() {
    let host = Host::new();
    host.command("softhca up").succeeds();
    assert_eq!(complaints(&host, "--quiet", "causes.no_grh"), "");
    let error = &host.status()["errors"][0];
    assert_eq!(error["program"]["command"], "behaviour");
    assert!(error["cause"].as_str().unwrap().contains("needs a GRH"));
}
