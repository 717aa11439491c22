//! Reads and writes this process's private pages whatever their protection, as a debugger would.

use crate::kernel;
use os::lock::lock;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::{pread, pwrite};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock};

#[derive(Default)]
pub struct Forced {
    /// `/proc/self/mem`, once it has been needed.
    file: OnceLock<OwnedFd>,
    works: OnceLock<bool>,
    /// Held by an atomic operation. The program cannot store to such a page.
    word: Mutex<()>,
}

impl Forced {
    /// Returns whether the file is open. One thread at a time may call this.
    pub fn open(&self) -> bool {
        let open =
            || rustix::fs::open(c"/proc/self/mem", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        self.file.get().is_some()
            || open().is_ok_and(|file| self.file.set(os::kept::keep(file)).is_ok())
    }

    /// A kernel can be told to respect protections here too. One thread at a time may call this.
    pub fn works(&self) -> bool {
        *self.works.get_or_init(|| {
            let Ok(page) = kernel::reserve(0, 1) else { return false };
            let writes = |file| pwrite(file, &[1], page).is_ok();
            let works = self.open() && self.file.get().is_some_and(writes);
            kernel::unmap_own(page..page + 1);
            works
        })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.get().map(AsFd::as_fd)
    }

    /// Returns whether it has read all.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        let length = bytes.len();
        self.file.get().is_some_and(|file| pread(file, bytes, address) == Ok(length))
    }

    /// The last byte lands last.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let Some((file, (last, body))) = self.file.get().zip(bytes.split_last()) else { return };
        // Only a lack of memory can fail these, if it works at all.
        let _ = pwrite(file, body, address)
            .and_then(|length| pwrite(file, &[*last], address + length as u64));
    }

    pub fn with_word<T>(&self, address: u64, change: impl FnOnce(&AtomicU64) -> T) -> T {
        let (_alone, mut bytes) = (lock(&self.word), [0; 8]);
        self.read(address, &mut bytes);
        let word = AtomicU64::new(u64::from_ne_bytes(bytes));
        let result = change(&word);
        self.write(address, &word.into_inner().to_ne_bytes());
        result
    }
}
