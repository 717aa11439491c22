//! Asks the kernel for transparent huge pages.
#![allow(unsafe_code)]

use crate::process::read_start;

/// `MADV_COLLAPSE`, from Linux 6.1.
const COLLAPSE: libc::c_int = 25;

/// The proof that the machine's owner allows them.
#[derive(Clone, Copy, Debug)]
pub struct HugePages {
    pub size: u64,
}

impl HugePages {
    pub fn if_allowed() -> Option<Self> {
        let read = |name| read_start(format_args!("/sys/kernel/mm/transparent_hugepage/{name}"));
        // The kernel would collapse pages in spite of this setting.
        read("enabled").filter(|modes| !modes.contains("[never]"))?;
        Some(Self { size: read("hpage_pmd_size")?.trim().parse().ok()? })
    }

    /// Moves the memory at an aligned address onto one huge page. Returns whether it is on one now.
    pub fn collapse(self, address: u64) -> bool {
        // SAFETY: this advice changes neither a byte nor a mapping. It is what the kernel does by
        // itself where huge pages are always on.
        unsafe { libc::syscall(libc::SYS_madvise, address, self.size, COLLAPSE) == 0 }
    }
}
