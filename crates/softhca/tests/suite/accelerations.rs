//! An acceleration changes the speed and nothing else: the same cases pass with each forced on and
//! forced off, and the counters show which ran.

use crate::behaviour::{GROUPS, Side, finish, start};
use crate::harness::Host;
use crate::random_walk;
use std::fs;

const VARIABLE: &str = "SOFTHCA_ACCELERATIONS";

const SHORTCUTS: &str = "shortcuts";
const VIEWS: &str = "views";
const LOANS: &str = "loans";
const JOINT_COPIES: &str = "joint-copies";
const HUGE_PAGES: &str = "huge-pages";

/// These are on and the others off, or the other way round.
#[derive(Clone, Copy)]
enum Setting {
    Only(&'static [&'static str]),
    AllBut(&'static [&'static str]),
}
use Setting::{AllBut, Only};

impl Setting {
    fn has(self, name: &str) -> bool {
        match self {
            Only(names) => names.contains(&name),
            AllBut(names) => !names.contains(&name),
        }
    }

    /// The words that put it in front of a command.
    fn prefix(self) -> String {
        let (all, names, these) = match self {
            Only(names) => ("off", names, "on"),
            AllBut(names) => ("on", names, "off"),
        };
        let exceptions = names.iter().map(|name| format!(",{name}={these}"));
        format!("env {VARIABLE}=all={all}{}", exceptions.collect::<Vec<_>>().concat())
    }
}

/// A host whose counters outlive its programs.
fn host() -> Host {
    let host = Host::new();
    host.command("softhca up").succeeds();
    host
}

#[track_caller]
fn check(host: &Host, setting: Setting, cases: &str) {
    let side = Side::local(host);
    finish(start(&format!("{} behaviour", setting.prefix()), side, side, cases));
}

fn system_has_huge_pages() -> bool {
    let policy = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    policy.is_ok_and(|policy| !policy.contains("[never]"))
}

/// Joint copies take two processes and huge pages long messages, and the walk has neither.
#[track_caller]
fn assert_paths(host: &Host, setting: Setting, was_walk: bool) {
    let has = |name| setting.has(name);
    let expected = [
        ("shortcuts", has(SHORTCUTS)),
        ("mapped_copies", has(SHORTCUTS) && has(VIEWS)),
        ("loans", has(LOANS)),
        ("joint_copies", !was_walk && has(JOINT_COPIES) && (has(SHORTCUTS) || has(LOANS))),
        ("huge_page_requests", !was_walk && has(HUGE_PAGES) && system_has_huge_pages()),
    ];
    assert_eq!(expected.map(|(counter, _)| (counter, host.counter(counter) > 0)), expected);
}

fn the_cases_pass(setting: Setting) {
    let host = host();
    for group in GROUPS.split_whitespace() {
        check(&host, setting, &format!("{group}."));
    }
    for group in ["atomics", "messages"] {
        check(&host, setting, &format!("--shared-memory {group}."));
    }
    // One case is about when huge pages come by themselves. Another reads from a stopped peer.
    let mut exceptions = String::from("--except bulk.only_registered_memory_that_is_busy");
    if !setting.has(SHORTCUTS) {
        exceptions += " --except bulk.a_helper_that_is_stopped";
    }
    check(&host, setting, &format!("{exceptions} bulk."));
    assert_paths(&host, setting, false);
}

/// The walk's model checks each step. Its tally of completions must not depend on the path either.
fn the_walk_agrees(setting: Setting) {
    let host = host();
    let walk = |setting: Setting| {
        let line = format!("{} walk 4 5000", setting.prefix());
        random_walk::install(&host).run_with("--quiet", &line).succeeds().stdout
    };
    assert_eq!(walk(setting), walk(Only(&[])));
    assert_paths(&host, setting, true);
}

macro_rules! settings {
    ($($name:ident: $setting:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn cases() {
                the_cases_pass($setting);
            }

            #[test]
            fn walk() {
                the_walk_agrees($setting);
            }
        }
    )*};
}

settings! {
    none: Only(&[]);
    only_shortcuts: Only(&[SHORTCUTS]);
    only_views: Only(&[SHORTCUTS, VIEWS]);
    only_loans: Only(&[LOANS]);
    only_joint_copies: Only(&[SHORTCUTS, JOINT_COPIES]);
    only_huge_pages: Only(&[HUGE_PAGES]);
    all: AllBut(&[]);
    without_shortcuts: AllBut(&[SHORTCUTS]);
    without_views: AllBut(&[VIEWS]);
    without_loans: AllBut(&[LOANS]);
    without_joint_copies: AllBut(&[JOINT_COPIES]);
    without_huge_pages: AllBut(&[HUGE_PAGES]);
}

#[test]
fn each_case_about_loans_lends_without_huge_pages() {
    let host = host();
    for case in ["a_deep_queue", "a_lent_send", "a_buffer_that_was_taken_back"] {
        let before = host.counter("loans");
        check(&host, Only(&[LOANS, JOINT_COPIES]), &format!("bulk.{case}"));
        assert!(host.counter("loans") > before, "{case}");
    }
}

#[test]
fn a_shortcut_that_is_declined_is_counted() {
    let host = host();
    let declined = || -> u64 {
        let line = "sh -c 'cat /sys/class/infiniband/*/ports/1/hw_counters/shortcut_declined_*'";
        host.run(line).succeeds().stdout.lines().map(|count| count.parse::<u64>().unwrap()).sum()
    };
    assert_eq!(declined(), 0);
    check(&host, Only(&[SHORTCUTS]), "causes.missing_right");
    assert!(declined() > 0);
    assert_eq!(host.counter("shortcuts"), 0);
}

#[test]
fn a_bad_setting_is_refused_with_its_cause() {
    let host = Host::new();
    let side = Side::local(&host);
    for setting in ["loans", "loans=yes", "lones=on", "all=off,views"] {
        let program = format!("env {VARIABLE}={setting} behaviour");
        for side in start(&program, side, side, "staged.the_device_does_not_open") {
            assert!(side.succeeds().stderr.contains(VARIABLE));
        }
    }
}
