//! What the dynamic loader sees of the library.

use crate::behaviour::newest_verbs;
use crate::harness::{Host, conda, prepare};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

const LIBRARY: &str = env!("SOFTHCA_LIBRARY");

/// As `NAME@@VERSION`, or `NAME` if it has none.
fn exports(library: &Path) -> BTreeSet<String> {
    let listing = prepare(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library));
    let symbols = listing.lines().filter(|line| !line.contains(" A "));
    symbols.filter_map(|line| line.split(' ').nth(2)).map(String::from).collect()
}

fn system_library(name: &str) -> String {
    prepare(Command::new("cc").arg(format!("-print-file-name={name}"))).trim().into()
}

/// The default versions in Debian's library and in conda-forge's.
fn stock_exports() -> BTreeSet<String> {
    let libraries = [system_library("libibverbs.so").into(), conda().join("lib/libibverbs.so")];
    libraries.iter().flat_map(|path| exports(path)).filter(|name| name.contains("@@")).collect()
}

#[test]
fn the_library_answers_to_the_stock_name_and_never_unloads() {
    let dynamic = prepare(Command::new("readelf").args(["--dynamic", LIBRARY]));
    assert!(dynamic.contains("Library soname: [libibverbs.so.1]"), "{dynamic}");
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
}

#[test]
fn every_stock_symbol_is_found_by_name_and_version() {
    let host = Host::new();
    let symbols = Vec::from_iter(stock_exports()).join(" ");
    host.compile("look_up", "cc look_up.c");
    for name in ["libibverbs.so", "libibverbs.so.1"] {
        host.run(&format!("look_up {name} {symbols}")).succeeds();
    }
}

#[test]
fn nothing_is_exported_but_verbs_and_unversioned_libc_wrappers() {
    let unversioned = |symbol: &String| symbol.split('@').next().unwrap().to_owned();
    let verbs: BTreeSet<_> = stock_exports().iter().map(unversioned).collect();
    let libc: BTreeSet<_> =
        exports(system_library("libc.so.6").as_ref()).iter().map(unversioned).collect();
    let mut strays = exports(LIBRARY.as_ref());
    strays.retain(|symbol| {
        !verbs.contains(&unversioned(symbol))
            && !libc.contains(symbol)
            && !symbol.contains("_register_driver")
    });
    assert!(strays.is_empty(), "{strays:?}");
}

#[test]
fn helpers_give_what_the_stock_library_gives() {
    let host = Host::new();
    host.compile("helpers", &format!("cc helpers.c {}", newest_verbs()));
    let stock = host.command("helpers").env("LD_LIBRARY_PATH", conda().join("lib")).succeeds();
    assert_eq!(host.run("helpers").succeeds().stdout, stock.stdout);
}
