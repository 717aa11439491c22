//! Random verbs from several threads, against the model in `tests/c/walk.c`.

use crate::harness::Host;

/// Success, and the eight errors that the model knows.
const KINDS_OF_COMPLETION: usize = 9;

pub fn install(host: &Host) -> &Host {
    host.compile("walk", "cc -O1 walk.c -libverbs")
}

#[test]
fn the_verbs_agree_with_a_simple_model() {
    let host = Host::new();
    install(&host);
    for (seed, options) in [(1, ""), (2, "--link ib"), (3, "--capture walk.pcapng")] {
        let walk = host.run_with(&format!("--quiet {options}"), &format!("walk {seed} 20000"));
        assert_eq!(walk.succeeds().stdout.lines().count(), KINDS_OF_COMPLETION);
    }
}
