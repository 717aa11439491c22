//! Builds `crates/preload` into the library that `softhca run` preloads, and names the file in
//! `SOFTHCA_LIBRARY`.
//!
//! Cargo cannot yet depend on another crate's artifact, so a second cargo builds an archive.
//! We link that ourselves, because a `cdylib` gives its symbols no versions.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// rdma-core renames its private version node every few releases; v65 has number 65.
const PRIVATE_VERSIONS: std::ops::RangeInclusive<u32> = 25..=80;

const SOURCES: [&str; 13] = [
    "Cargo.lock",
    "Cargo.toml",
    "crates/abi",
    "crates/device",
    "crates/os",
    "crates/pinning",
    "crates/ports",
    "crates/preload",
    "crates/protocol",
    "crates/runtime",
    "crates/shm",
    "crates/transport",
    "crates/wire",
];

fn main() {
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("../..");
    let out = PathBuf::from(variable("OUT_DIR"));
    let library = out.join("libibverbs.so.1");
    println!("cargo::rustc-env=SOFTHCA_LIBRARY={}", library.display());

    if cfg!(clippy) {
        println!("cargo::rerun-if-changed=build.rs");
        println!("cargo::rustc-env=SOFTHCA_LIBRARY_HASH=0");
        return fs::write(&library, []).expect("OUT_DIR is writable");
    }
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let release = variable("PROFILE") == "release";
    let archive = compile(&workspace, &out, release);
    link(&archive, &write_version_script(&workspace, &out), &library, release);

    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&library).expect("the linker wrote it"));
    println!("cargo::rustc-env=SOFTHCA_LIBRARY_HASH={:016x}", hasher.finish());
}

fn compile(workspace: &Path, out: &Path, release: bool) -> PathBuf {
    let profile = if release { "library" } else { "library-dev" };
    let target = variable("TARGET");
    run(Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["rustc", "--locked", "--package=softhca-preload", "--crate-type=staticlib"])
        .args(["--profile", profile, "--target", &target, "--target-dir"])
        .arg(out)
        // Sharing the outer cargo's directory would mean waiting for its lock for ever.
        .env("CARGO_BUILD_BUILD_DIR", out));
    out.join(target).join(profile).join("libsofthca_preload.a")
}

fn write_version_script(workspace: &Path, out: &Path) -> PathBuf {
    let mut script = fs::read_to_string(workspace.join("crates/preload/exports.map"))
        .expect("the checkout is whole");
    script.extend(PRIVATE_VERSIONS.map(|number| format!("IBVERBS_PRIVATE_{number} {{}};\n")));
    let path = out.join("exports.map");
    fs::write(&path, script).expect("OUT_DIR is writable");
    path
}

fn link(archive: &Path, version_script: &Path, library: &Path, release: bool) {
    run(Command::new(env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into()))
        .args(["-shared", "-Wl,-soname,libibverbs.so.1", "-Wl,--gc-sections", "-Wl,-Bsymbolic"])
        // The engine thread outlives `dlclose`, so its code must too.
        .arg("-Wl,-z,nodelete,-z,defs,-z,now,-z,noexecstack")
        // See crates/preload/src/hooks/closing.rs.
        .arg("-Wl,--wrap=close,--wrap=getrandom,--defsym=close=softhca_close")
        .args(release.then_some("-Wl,--strip-debug"))
        .args(["-Xlinker", "--version-script", "-Xlinker"])
        .arg(version_script)
        .arg("-Wl,--whole-archive")
        .arg(archive)
        .args(["-Wl,--no-whole-archive,--as-needed", "-lpthread", "-ldl", "-lm", "-o"])
        .arg(library));
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}
