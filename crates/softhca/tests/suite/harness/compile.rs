//! Compiles the C programs in `tests/c`.

use super::{checkout, prepare};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

/// Builds `name` from `command`, a compiler with its sources and flags, once for all tests.
pub fn once(name: &str, command: &str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let program = directory.join(name);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if built.get(name).is_none_or(|earlier| earlier != command) {
        // Another test process may be copying the old file.
        let fresh = directory.join(format!("{name}.{}", std::process::id()));
        prepare(
            Command::new("sh")
                .current_dir(checkout("crates/softhca/tests/c"))
                .arg("-c")
                .arg(format!(r#"{command} -D_GNU_SOURCE -g -Wall -Werror -pthread -o "$0""#))
                .arg(&fresh),
        );
        fs::rename(fresh, &program).unwrap();
        built.insert(name.into(), command.into());
    }
    program
}
