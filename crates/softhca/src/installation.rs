//! The user's private directory, and the embedded library unpacked in it.

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{geteuid, umask};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// A hash of the library, and so of the protocol that it speaks.
pub const VERSION: &str = env!("SOFTHCA_LIBRARY_HASH");
static LIBRARY: &[u8] = include_bytes!(env!("SOFTHCA_LIBRARY"));
const SONAME: &str = "libibverbs.so.1";
const LIBRARY_PREFIX: &str = "lib-";

/// While this lives, no other version removes the library.
pub struct Installation {
    directory: PathBuf,
    _lock: File,
}

impl Installation {
    pub fn new(temporary: &Path) -> Result<Self> {
        umask(0o077.into());
        let directory = private_directory(temporary)?;
        let shown = directory.display();
        ensure!(
            !statvfs(&directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
            "libraries cannot be loaded from {shown}, which is mounted noexec; set TMPDIR"
        );
        ensure!(
            !directory.to_string_lossy().contains([' ', ':', ';', '$']),
            "the loader cannot preload from a path such as {shown:?}; set TMPDIR to a plainer one"
        );
        let lock = unpack(&directory).with_context(|| format!("cannot write to {shown}"))?;
        Ok(Self { directory, _lock: lock })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}

/// The library that belongs to a node's root, which lies two levels below the private directory.
pub fn library_for(root: &Path) -> PathBuf {
    library_directory(root.ancestors().nth(2).unwrap_or(root)).join(SONAME)
}

fn library_directory(private: &Path) -> PathBuf {
    private.join(format!("{LIBRARY_PREFIX}{VERSION}"))
}

/// Passes over names that somebody else has taken, so that they can neither plant nor block.
fn private_directory(temporary: &Path) -> Result<PathBuf> {
    let user = geteuid().as_raw();
    for attempt in 0..1000 {
        let suffix = if attempt == 0 { String::new() } else { format!("-{attempt}") };
        let path = temporary.join(format!("softhca-{user}{suffix}"));
        match DirBuilder::new().mode(0o700).create(&path) {
            Ok(()) => return Ok(path),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => bail!("cannot make {}: {error}; set TMPDIR", path.display()),
        }
        let is_private = |found: fs::Metadata| {
            found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0
        };
        if path.symlink_metadata().is_ok_and(is_private) {
            return Ok(path);
        }
    }
    bail!("other users hold every name for softhca in {}; set TMPDIR", temporary.display())
}

/// Makes sure that the library is there, and locks it. Unused versions make way.
fn unpack(private: &Path) -> io::Result<File> {
    let turn = File::open(private)?;
    turn.lock()?;
    let directory = library_directory(private);
    let (library, link) = (directory.join(SONAME), directory.join("libibverbs.so"));
    // The link is made last, but a cleaner of old files may remove either.
    if !link.metadata().is_ok_and(|found| found.len() == LIBRARY.len() as u64) {
        fabric::remove_unlocked(private, LIBRARY_PREFIX)?;
        fs::create_dir_all(&directory)?;
        let fresh = directory.join("unpacking");
        fs::write(&fresh, LIBRARY)?;
        fs::rename(fresh, library)?;
        if !link.is_symlink() {
            symlink(SONAME, link)?;
        }
    }
    let lock = File::open(directory)?;
    lock.lock_shared()?;
    Ok(lock)
}
