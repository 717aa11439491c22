//! Reads and writes of `umadN` that need not wait for the daemon.
//!
//! The daemon pushes ordinary MADs into the file's socket, and an empty message for any other.

use super::device::File;
use super::line;
use rustix::io::{Errno, Result};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use wire::mad::smp::Smp;
use wire::mad::umad::{Header, MAX_AGENTS, ORDINARY_MESSAGE};
use wire::mad::{MadHeader, Method};
use zerocopy::FromBytes;

/// For each agent's number, the file on which it last proved to be registered.
static REGISTERED_ON: [AtomicU32; MAX_AGENTS] = [const { AtomicU32::new(0) }; _];

pub fn write(file: File, port: u8, bytes: &[u8]) -> Result<usize> {
    let Some(registered_on) = agent_of_plain_smp(bytes, port) else { return file.write(bytes) };
    if registered_on.load(Relaxed) == file.id.0 && file.socket().try_send(&bytes, &[]).is_ok() {
        return Ok(bytes.len());
    }
    file.write(bytes).inspect(|_| registered_on.store(file.id.0, Relaxed))
}

/// If `bytes` hold a Get or Set that the port is sure to take, its agent's entry.
fn agent_of_plain_smp(bytes: &[u8], port: u8) -> Option<&'static AtomicU32> {
    let (header, mad) = Header::ref_from_prefix(bytes).ok()?;
    let common = MadHeader::of(mad)?;
    let is_plain = bytes.len() == ORDINARY_MESSAGE
        && !common.is_opa()
        && !common.is_returning()
        && matches!(common.method, Method::GET | Method::SET)
        && Smp::new(mad)?.route().is_none_or(|route| route.can_start_at(port));
    REGISTERED_ON.get(header.agent.get() as usize).filter(|_| is_plain)
}

pub fn read(file: File, buffer: &mut [u8]) -> Result<usize> {
    let socket = file.socket();
    if buffer.len() < ORDINARY_MESSAGE {
        let (next, _) = socket.try_peek::<Vec<u8>>().map_err(line::gone_is_no_device)?;
        if next.len() > buffer.len() {
            return Err(Errno::INVAL);
        }
    }
    let (message, _) = socket.try_receive::<Vec<u8>>().map_err(line::gone_is_no_device)?;
    if message.is_empty() {
        return file.read(buffer);
    }
    buffer.get_mut(..message.len()).ok_or(Errno::INVAL)?.copy_from_slice(&message);
    Ok(message.len())
}

/// To be called before an ioctl, which may unregister an agent.
pub fn forget_agents(file: File) {
    for registered_on in &REGISTERED_ON {
        let _ = registered_on.compare_exchange(file.id.0, 0, Relaxed, Relaxed);
    }
}
