//! Acts on what the daemon has to tell.

use crate::adapter::Adapter;
use device::{Event, Host, Result};
use os::control::Connection;
use protocol::faults::Orders;
use protocol::{MemberId, Notice};
use rustix::io::Errno;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

pub fn take_all(adapter: &Adapter) -> Result {
    let member = adapter.host();
    let has_notices = &member.home.board.has_notices;
    if has_notices.load(Relaxed) == 0 || has_notices.swap(0, Acquire) == 0 {
        return Ok(());
    }
    adapter.follow_fabric()?;
    loop {
        match member.daemon.take_notice() {
            Ok(Some((Notice::Departed(peer), _))) => part_with(adapter, peer)?,
            Ok(Some((Notice::Orders(orders), _))) => obey(adapter, orders)?,
            Ok(Some((Notice::Port { port, change }, _))) => {
                member.raise(Event::Port { port, change })
            }
            Ok(Some((Notice::Inspect, sockets))) => {
                for socket in sockets {
                    // Whoever asked may have stopped waiting.
                    let _ = Connection::from(socket).try_send(&adapter.all_objects()?, &[]);
                }
            }
            // Only an inspection needs a descriptor, and whoever asked for it copes without.
            Err(error) if error.errno() == Errno::MFILE => {}
            // If the daemon has gone, the alarm says so.
            Ok(None) | Err(_) => return Ok(()),
        }
    }
}

pub fn obey(adapter: &Adapter, Orders { specs, seed, concern_packets }: Orders) -> Result {
    let member = adapter.host();
    member.home.has_packet_faults.store(concern_packets, Relaxed);
    member.faults.add(specs, seed).iter().try_for_each(|fault| adapter.inject(fault))
}

fn part_with(adapter: &Adapter, peer: MemberId) -> Result {
    let mut has_frames = true;
    while std::mem::take(&mut has_frames) {
        adapter.for_each_shard(|shard| {
            if shard
                .ports()
                .map(|(_, port)| port.inner.part_with(peer))
                .filter(|parted| !parted)
                .count()
                > 0
            {
                has_frames = true;
                shard.catch_up();
            }
        })?;
    }
    Ok(())
}
