//! The texts and rates behind enum values. Programs match on these, so they are the stock ones.

use libc::{c_char, c_int};
use std::ffi::CStr;

macro_rules! names {
    ($($function:ident from $first:literal: $names:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $function(value: c_int) -> *const c_char {
            const NAMES: &[&CStr] = &$names;
            NAMES.get(value.wrapping_sub($first) as usize).unwrap_or(&c"unknown").as_ptr()
        }
    )*};
}

names! {
    ibv_node_type_str from 1: [
        c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router", c"iWARP NIC",
        c"usNIC", c"usNIC UDP", c"unspecified",
    ];
    ibv_port_state_str from 0: [
        c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer",
    ];
    ibv_event_type_str from 0: [
        c"CQ error", c"local work queue catastrophic error",
        c"invalid request local work queue error", c"local access violation work queue error",
        c"communication established", c"send queue drained", c"path migrated",
        c"path migration request error", c"local catastrophic error", c"port active",
        c"port error", c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
        c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change",
        c"WQ fatal", c"Device link speed change",
    ];
    ibv_wc_status_str from 0: [
        c"success", c"local length error", c"local QP operation error",
        c"local EE context operation error", c"local protection error",
        c"Work Request Flushed Error", c"memory management operation error", c"bad response error",
        c"local access error", c"remote invalid request error", c"remote access error",
        c"remote operation error", c"transport retry counter exceeded",
        c"RNR retry counter exceeded", c"local RDD violation error", c"remote invalid RD request",
        c"aborted error", c"invalid EE context number", c"invalid EE context state",
        c"fatal error", c"response timeout error", c"general error", c"TM error",
        c"TM software rendezvous",
    ];
    ibv_wr_opcode_str from 0: [
        c"rdma-write", c"rdma-write-with-imm", c"send", c"send-with-imm", c"rdma-read",
        c"atomic-cmp-and-swp", c"atomic-fetch-and-add", c"local-inv", c"bind-mw", c"send-with-inv",
        c"tso", c"driver1", c"unknown", c"unknown", c"flush", c"atomic-write",
    ];
}

const NONE: c_int = -1;

/// By `enum ibv_rate`: the multiple of 2.5 Gb/s, where one is defined.
const MULTIPLES: [c_int; 25] = [
    NONE, NONE, 1, 4, 12, 2, 8, 16, 24, 32, 48, NONE, NONE, NONE, NONE, NONE, NONE, NONE, NONE, 11,
    20, 160, 240, 320, 480,
];

/// By `enum ibv_rate`: the signalling rate.
const MEGABITS: [c_int; 25] = [
    NONE, NONE, 2500, 10000, 30000, 5000, 20000, 40000, 60000, 80000, 120000, 14062, 56250, 112500,
    168750, 25781, 103125, 206250, 309375, 28125, 53125, 425000, 637500, 850000, 1275000,
];

macro_rules! rates {
    ($($table:ident: $from_rate:ident, $to_rate:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $from_rate(rate: c_int) -> c_int {
            *$table.get(rate as usize).unwrap_or(&NONE)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn $to_rate(value: c_int) -> c_int {
            $table.iter().position(|&known| known == value).unwrap_or(0) as c_int
        }
    )*};
}

rates! {
    MULTIPLES: ibv_rate_to_mult, mult_to_ibv_rate;
    MEGABITS: ibv_rate_to_mbps, mbps_to_ibv_rate;
}
