//! Whether the dynamic loader will put our library into a program.

use elf::ElfStream;
use elf::abi::{DT_SONAME, PT_INTERP};
use elf::endian::AnyEndian;
use rustix::fs::{Access, Mode, StatVfsMountFlags, access, getxattr, statvfs};
use rustix::process::{getgid, getuid};
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// The kernel reads this much of a script's first line, and follows this many interpreters.
const LONGEST_LINE: usize = 256;
const DEEPEST_SCRIPT: usize = 4;

/// The file that will run for `program`, and what keeps the library out of it.
///
/// A file that cannot be found or understood is left for `exec` to complain about.
pub fn obstacle(program: &OsStr) -> Option<(PathBuf, &'static str)> {
    let scripts = std::iter::successors(find(program), |path| interpreter_of(path));
    let path = scripts.take(1 + DEEPEST_SCRIPT).last()?;
    let why = gains_privilege(&path).or_else(|| {
        let (own, its) = (Linkage::of("/proc/self/exe".as_ref())?, Linkage::of(&path)?);
        its.differs_from(&own)
    })?;
    Some((path, why))
}

fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Opening anything but a regular file could block.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = [0; LONGEST_LINE];
    let length = open(script)?.read_at(&mut start, 0).ok()?;
    let line = start[..length].strip_prefix(b"#!")?.trim_ascii_start();
    Some(OsStr::from_bytes(line.split(u8::is_ascii_whitespace).next()?).into())
}

/// The loader ignores `LD_PRELOAD` for a program that starts with more rights than its caller.
fn gains_privilege(path: &Path) -> Option<&'static str> {
    let file = path.metadata().ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    let forbidden = statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID)
        || rustix::thread::no_new_privs().unwrap_or(false);
    if forbidden {
        None
    } else if mode.contains(Mode::SUID) && file.uid() != getuid().as_raw() {
        Some("it is setuid; run softhca as its owner instead")
    } else if mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw() {
        Some("it is setgid; run a copy of it instead")
    } else if !getuid().is_root() && getxattr(path, "security.capability", &mut [0; 0]).is_ok() {
        Some("it has file capabilities; run a copy of it instead, as softhca needs none")
    } else {
        None
    }
}

struct Linkage {
    architecture: (elf::file::Class, u16),
    /// The file name of its dynamic loader, which tells its C library.
    loader: Option<PathBuf>,
    /// It is a library, as the loader itself is.
    is_library: bool,
}

impl Linkage {
    fn of(path: &Path) -> Option<Self> {
        let file = open(path)?;
        let mut program = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        let request = program.segments().iter().find(|segment| segment.p_type == PT_INTERP);
        let loader = request.and_then(|segment| {
            let mut text = [0; libc::PATH_MAX as usize];
            file.read_at(&mut text, segment.p_offset).ok()?;
            let path = OsStr::from_bytes(CStr::from_bytes_until_nul(&text).ok()?.to_bytes());
            Path::new(path).file_name().map(PathBuf::from)
        });
        let is_library = (program.dynamic().ok()?)
            .is_some_and(|entries| entries.iter().any(|entry| entry.d_tag == DT_SONAME));
        let architecture = (program.ehdr.class, program.ehdr.e_machine);
        Some(Self { architecture, loader, is_library })
    }

    fn differs_from(&self, own: &Self) -> Option<&'static str> {
        if self.architecture != own.architecture {
            Some("it is built for another architecture")
        } else if self.loader.is_none() {
            (!self.is_library).then_some("it is statically linked; link it dynamically")
        } else {
            (self.loader != own.loader).then_some("it uses another C library; build it with glibc")
        }
    }
}
