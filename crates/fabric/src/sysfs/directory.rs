//! Keeps files on disk, and leaves none behind.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const PREFIX: &str = "fabric-";

/// A daemon's own directory. It is locked while the daemon lives, and removed when it ends.
pub struct FabricDirectory {
    directory: TempDir,
    _lock: File,
}

impl FabricDirectory {
    /// Also removes what dead daemons have left in `parent`.
    pub fn create(parent: &Path) -> io::Result<Self> {
        // Without this, another daemon's new directory could be found before it is locked.
        let turn = File::open(parent)?;
        turn.lock()?;
        remove_unlocked(parent, PREFIX)?;
        let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent)?;
        let lock = File::open(directory.path())?;
        lock.lock()?;
        Ok(Self { directory, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// Removes the directories in `parent` whose names have `prefix` and that no process has locked.
pub fn remove_unlocked(parent: &Path, prefix: &str) -> io::Result<()> {
    for entry in fs::read_dir(parent)?.flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && File::open(entry.path()).is_ok_and(|remains| remains.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Text(String),
    Link(String),
}

/// Entries by their paths. Directories are implied.
pub type Listing = BTreeMap<String, Entry>;

/// Makes the files under a root match a listing, touching only what differs.
pub struct Mirror {
    root: PathBuf,
    shown: Listing,
}

impl Mirror {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), shown: Listing::new() }
    }

    pub fn show(&mut self, listing: Listing) -> io::Result<()> {
        for (name, _) in self.shown.extract_if(.., |name, _| !listing.contains_key(name)) {
            fs::remove_file(self.root.join(name))?;
        }
        for (name, entry) in listing {
            if self.shown.get(&name) != Some(&entry) {
                let path = self.root.join(&name);
                write(&path, &entry).or_else(|_| {
                    fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
                    write(&path, &entry)
                })?;
                self.shown.insert(name, entry);
            }
        }
        Ok(())
    }
}

fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    match entry {
        Entry::Link(target) => symlink(target, path),
        // In place and never empty, because programs keep attributes open and read them again.
        Entry::Text(text) => {
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            file.write_all_at(text.as_bytes(), 0)?;
            if file.metadata()?.len() > text.len() as u64 {
                file.set_len(text.len() as u64)?;
            }
            Ok(())
        }
    }
}
