//! Everything that softhca does for one client's sake. `docs/compatibility.md` lists the same.

use crate::packet::RemoteAddress;
use crate::{Gid, Key};
use std::time::Duration;

/// UCX 1.22 fences with a read of these bytes. On mlx5 it names a region of its own, and on other
/// devices it sends the placeholder key all the same. The read touches no memory, and gives zeros.
pub const FENCE_READ: (RemoteAddress, u32) = (RemoteAddress { address: 0, key: Key(0xff) }, 8);

/// How long a request waits for a listener that seems about to come.
///
/// perftest and qperf let their client go before they listen. Hardware resolves addresses slowly
/// enough to hide that race, and a fast client here would lose it.
pub const LISTENER_WAIT: Duration = Duration::from_secs(1);

/// perftest sends inline only on parts that it knows, and assumes nothing else of this one.
pub const PART_ID: u32 = 26418;

/// On RoCE, mlx5 reports a datagram's kind of network header as its service level. UCX relies on
/// that to find the sender's address.
pub fn roce_service_level(destination: Gid) -> u8 {
    if destination.to_ip().is_ipv4() { 2 } else { 1 }
}
