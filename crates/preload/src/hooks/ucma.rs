//! Commands written to `rdma_cm`. They point into the program, which the daemon cannot see.

use super::device::File;
use super::{errno_to_result, forecast};
use crate::verbs::has_unpolled_completions;
use os::process::copy_checked;
use protocol::files::{CommandResult, DeviceFile, FileId, Operation};
use rustix::io::{Errno, Result};
use std::cell::Cell;

const GET_EVENT: u32 = 12;
const SET_OPTION: u32 = 14;
const MIGRATE_ID: u32 = 18;
/// Where commands keep their fields.
const BODY_SIZE: usize = 4;
const ROOM: usize = 6;
const HEADER_END: usize = 8;
const QUERY_ID: usize = 16;
const QUERY_SUBJECT: usize = 20;
const QUERY_END: usize = 24;
const GET_EVENT_END: usize = 16;
const OPTION_POINTER: usize = 8;
const OPTION_LENGTH: usize = 28;
const OPTION_END: usize = 32;
const OLD_DESCRIPTOR: usize = 20;
/// Many times any real command or option.
const LONGEST: usize = 1 << 16;

thread_local! {
    /// The file on which this thread's last look for an event found none.
    static FOUND_EMPTY: Cell<Option<FileId>> = const { Cell::new(None) };
}

/// # Safety
/// The program must mean the pointers inside `written` as the kernel would take them.
pub unsafe fn write(file: File, written: &[u8]) -> Result<usize> {
    if let Some((address, bytes)) = foreseen(file, written) {
        // SAFETY: the caller's promise.
        return unsafe { respond(address, &bytes) }.map(|()| written.len());
    }
    let mut command = written[..written.len().min(LONGEST)].to_vec();
    let mut old_channel = None;
    match field(written, 0).map(u32::from_ne_bytes)? {
        // The socket holds a token whenever an event waits, so the daemon need not be asked.
        GET_EVENT if written.len() >= GET_EVENT_END && !has_token(file)? => {
            FOUND_EMPTY.set(Some(file.id));
            return Err(Errno::AGAIN);
        }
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
    let began = forecast::note_change();
    let outcome = file.operate(Operation::Write(command))?;
    forecast::note_change();
    let result = CommandResult::of(&outcome)?;
    forecast::keep(result.foreseen, file.id, began);
    if let Some(cause) = result.cause {
        runtime::report("rdma_cm", cause);
    }
    errno_to_result(outcome.errno)?;
    if let Some(old) = old_channel {
        // Its events may have left with the identifier. Any operation makes it stop being readable.
        old.operate(Operation::Read { capacity: 0 })?;
    }
    // SAFETY: the caller's promise. The daemon gives no more than the command had room for.
    unsafe { respond(result.address, &result.bytes) }.map(|()| written.len())
}

/// # Safety
/// Whatever is mapped at `address` must be free to change.
unsafe fn respond(address: u64, bytes: &[u8]) -> Result<()> {
    match bytes.len() {
        0 => Ok(()),
        // SAFETY: the caller's promise.
        length => unsafe { copy_checked(bytes.as_ptr(), address as *mut u8, length) },
    }
}

/// The response to a well-formed query, and its address, if the daemon has sent it ahead.
fn foreseen(file: File, written: &[u8]) -> Option<(u64, Vec<u8>)> {
    let written: &[u8; QUERY_END] = written.try_into().ok()?;
    let word = |offset| field(written, offset).map(u32::from_ne_bytes).ok();
    let half = |offset| field(written, offset).map(u16::from_ne_bytes).map(usize::from).ok();
    let bytes = forecast::look_up(file.id, [word(0)?, word(QUERY_ID)?, word(QUERY_SUBJECT)?])?;
    let address = u64::from_ne_bytes(field(written, HEADER_END).ok()?);
    let fits = half(BODY_SIZE)? == QUERY_END - HEADER_END && half(ROOM)? >= bytes.len();
    fits.then_some((address, bytes))
}

pub fn asks_for_event(written: &[u8]) -> bool {
    field(written, 0).map(u32::from_ne_bytes) == Ok(GET_EVENT)
}

/// Whether to give `AGAIN` once more, so that a disconnection overtakes no completion.
///
/// A thread that polls its CQ and then its events may lose the CPU in between, for far longer than
/// it would beside hardware. It would destroy the QP, and the last completions with it. To a thread
/// that has been finding no event, this one only seems to come a moment later.
pub fn puts_event_off(file: File) -> Result<bool> {
    Ok(FOUND_EMPTY.take() == Some(file.id)
        && file.socket().is_readable()
        && !file.may_block()?
        && has_unpolled_completions()
        && file.operate(Operation::PutOffDisconnection)?.errno == 0)
}

fn has_token(file: File) -> Result<bool> {
    let socket = file.socket();
    if !socket.is_readable() && file.may_block()? {
        socket.linger();
    }
    Ok(socket.is_readable())
}

fn field<const N: usize>(command: &[u8], offset: usize) -> Result<[u8; N]> {
    command.get(offset..).and_then(|rest| rest.first_chunk().copied()).ok_or(Errno::INVAL)
}
