//! Commands written to `rdma_cm`. They point into the program, which the daemon cannot see.

use super::device::File;
use super::errno_to_result;
use host::files::{CommandResult, DeviceFile, Operation};
use host::process::copy_checked;
use rustix::io::{Errno, Result};

const SET_OPTION: u32 = 14;
const MIGRATE_ID: u32 = 18;
/// Where these two keep their fields, counting the 8 bytes of header.
const OPTION_POINTER: usize = 8;
const OPTION_LENGTH: usize = 28;
const OPTION_END: usize = 32;
const OLD_DESCRIPTOR: usize = 20;
/// Many times any real command or option.
const LONGEST: usize = 1 << 16;

/// # Safety
/// The program must mean the pointers inside `written` as the kernel would take them.
pub unsafe fn write(file: File, written: &[u8]) -> Result<usize> {
    let mut command = written[..written.len().min(LONGEST)].to_vec();
    let mut old_channel = None;
    match field(written, 0).map(u32::from_ne_bytes)? {
        SET_OPTION => {
            let length = u32::from_ne_bytes(field(written, OPTION_LENGTH)?) as usize;
            let value = u64::from_ne_bytes(field(written, OPTION_POINTER)?) as *const u8;
            if length > LONGEST {
                return Err(Errno::INVAL);
            }
            command.resize(OPTION_END + length, 0);
            // SAFETY: the caller's promise.
            unsafe { copy_checked(value, command[OPTION_END..].as_mut_ptr(), length)? };
        }
        MIGRATE_ID => {
            let old = File::at(i32::from_ne_bytes(field(written, OLD_DESCRIPTOR)?));
            let old = old.filter(|old| old.device == DeviceFile::RdmaCm).ok_or(Errno::INVAL)?;
            command[OLD_DESCRIPTOR..][..4].copy_from_slice(&old.id.0.to_ne_bytes());
            old_channel = Some(old);
        }
        _ => {}
    }
    let outcome = file.operate(Operation::Write(command))?;
    let result = CommandResult::of(&outcome)?;
    if let Some(cause) = result.cause {
        adapter::report("rdma_cm", cause);
    }
    errno_to_result(outcome.errno)?;
    if let Some(old) = old_channel {
        // Its events may have left with the identifier. Any operation makes it stop being readable.
        old.operate(Operation::Read { capacity: 0 })?;
    }
    if !result.bytes.is_empty() {
        // SAFETY: the caller's promise. The daemon gives no more than the command had room for.
        unsafe {
            copy_checked(result.bytes.as_ptr(), result.address as *mut u8, result.bytes.len())?
        };
    }
    Ok(written.len())
}

fn field<const N: usize>(command: &[u8], offset: usize) -> Result<[u8; N]> {
    command.get(offset..).and_then(|rest| rest.first_chunk().copied()).ok_or(Errno::INVAL)
}
