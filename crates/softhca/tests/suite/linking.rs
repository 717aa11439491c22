//! What the dynamic loader sees of the library.

use crate::behaviour::newest_verbs;
use crate::harness::{Host, conda, old_conda, prepare};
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

/// What Debian's library exports, and conda-forge's two.
fn all_stock_exports() -> BTreeSet<String> {
    let [newest, old] = [conda(), old_conda()].map(|prefix| prefix.join("lib/libibverbs.so"));
    [system_library("libibverbs.so").into(), newest, old]
        .iter()
        .flat_map(|path| exports(path))
        .collect()
}

/// The default versions among them.
fn stock_exports() -> BTreeSet<String> {
    all_stock_exports().into_iter().filter(|name| name.contains("@@")).collect()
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
fn the_only_other_versions_are_those_of_the_first_abi() {
    let mut others = all_stock_exports();
    others.retain(|name| !name.contains("@@") && name != "ibv_register_driver@IBVERBS_1.1");
    assert!(
        others.len() == 33 && others.iter().all(|name| name.ends_with("@IBVERBS_1.0")),
        "{others:?}"
    );
}

#[test]
fn old_providers_load_and_old_programs_run() {
    let (host, prefix) = (Host::new(), old_conda());
    let libraries =
        ["mlx4", "mlx5", "efa"].map(|name| format!("{}/lib/lib{name}.so.1", prefix.display()));
    let line = format!(
        "sh -c 'LD_BIND_NOW=1 LD_PRELOAD=\"$LD_PRELOAD {}\" {}/bin/ibv_devinfo'",
        libraries.join(" "),
        prefix.display()
    );
    let output = host.run(&line).succeeds();
    assert!(output.stdout.contains("PORT_ACTIVE") && output.stderr.is_empty());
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
