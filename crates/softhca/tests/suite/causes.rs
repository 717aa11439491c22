//! What softhca says when a program makes a mistake. The cases are in `tests/c/behaviour`.

use crate::behaviour::{Side, start};
use crate::harness::{Host, Running};

/// What both sides print on standard error.
#[track_caller]
fn complaints(host: &Host, options: &str, case: &str) -> String {
    let side = Side { options, ..Side::at(host, "127.0.0.1") };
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
    a_wrong_gid_index: "causes.wrong_gid" => ["IBV_WC_RETRY_EXC_ERR", "sgid_index 0"];
    a_wrong_qp_number: "causes.wrong_qp" => ["IBV_WC_RETRY_EXC_ERR", "dest_qp_num is wrong"];
    a_wrong_psn: "errors.a_psn_ahead" => ["IBV_WC_RETRY_EXC_ERR", "0x000002", "expects PSN 0xfffffd"];
    unequal_mtus: "errors.unequal_mtus" => ["path_mtu is 1024 here and 256 there"];
    an_unknown_key: "causes.unknown_key" => ["IBV_WC_REM_ACCESS_ERR", "0x00001234 names no region"];
    a_stale_key: "causes.stale_key" => ["IBV_WC_REM_ACCESS_ERR", "stale"];
    a_range_outside_the_key: "causes.out_of" => ["IBV_WC_REM_ACCESS_ERR", "covers 262144 bytes"];
    a_missing_right: "causes.missing_right" => ["IBV_WC_REM_ACCESS_ERR", "lacks IBV_ACCESS_REMOTE_READ"];
    no_receive: "causes.no_receive" => ["IBV_WC_RNR_RETRY_EXC_ERR", "no receive"];
    a_short_receive: "causes.short_receive" => ["IBV_WC_LOC_LEN_ERR", "100", "101"];
    a_full_send_queue: "queues.full_queues" => ["ibv_post_send", "is full", "8"];
    a_full_receive_queue: "queues.full_queues" => ["ibv_post_recv", "is full", "8"];
    a_full_completion_queue: "queues.an_overflowing" => ["completion queue", "overflow"];
    an_object_in_use: "device.objects_in_use" => ["ibv_destroy_cq", "still in use by 1 × QP"];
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
