//! Fault specifications.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let parsed = text.parse::<protocol::faults::Spec>();
    assert_eq!(parsed, format!(" {text}\n").parse());
});
