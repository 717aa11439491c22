//! Joins the fabric, and starts the adapter's threads.

use crate::adapter::Adapter;
use crate::alarm::{Alarm, Sockets};
use crate::daemon::Daemon;
use crate::member::{Audience, Member};
use crate::report::report_through;
use crate::{engine, notices};
use device::{Device, Error, Result, Tables};
use os::memory::AddressSpace;
use pinning::{Pinning, Pins, ProgramMemory};
use ports::{Accelerations, Home, RouteTable};
use protocol::environment::ACCELERATIONS;
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub fn open(
    entrust: impl FnOnce(&'static Pins) -> ProgramMemory,
    audience: &'static dyn Audience,
) -> Result<&'static Adapter> {
    let (accelerations, secret) = (accelerations()?, secret()?);
    let unreadable = Error::from_system("read /proc/self/maps");
    let space = AddressSpace::open().map_err(&unreadable)?;
    let (daemon, node) = (Daemon::connect()?, os::control::node());
    let (member, arena) = daemon.join(node)?;
    let network = daemon.open_network()?.map(|(interface, socket)| (interface, Arc::new(socket)));
    let sockets = network.as_ref().map(|(_, socket)| Sockets::new(socket.clone()));
    let sockets =
        sockets.transpose().map_err(Error::from_system("make a descriptor to wake its thread"))?;
    let (orders, capture) = daemon.take_orders()?;
    // It is never dropped, so it comes after all else that needs a descriptor.
    let pinning = Pinning::new().map_err(unreadable)?;

    let unmappable = Error::from_system("map the fabric's shared memory");
    let fabric = arena.fabric_page().map_err(&unmappable)?.leak();
    let (epoch, description) = (fabric.epoch(), daemon.describe(node)?);
    let (board, ledger) =
        (arena.board(member).map_err(&unmappable)?, arena.ledger(member).map_err(&unmappable)?);
    let keys = arena.key_records(member).leak().map_err(&unmappable)?;
    let qps = arena.qp_records(member).leak().map_err(unmappable)?;

    let (daemon, board) = (leak(daemon), board.leak());
    let tables = Tables { fabric, qps, keys, key_header: &board.keys };
    let home = leak(Home {
        member,
        node,
        memory: entrust(pinning.pins()),
        arena,
        board,
        ledger,
        tables,
        routes: RouteTable::new(node, description.clone()),
        accelerations,
        network,
        capture: capture.map(Into::into),
        has_packet_faults: false.into(),
        report: Box::new(move |cause| report_through(daemon, cause)),
    });
    let host = Member {
        home,
        daemon,
        faults: leak(Default::default()),
        space: leak(space),
        pinning,
        alarm: Alarm::new(&board.doorbell, daemon, sockets),
        audience,
        mailboxes: Default::default(),
        routing: Default::default(),
    };
    let adapter = leak(Adapter::new(Device::new(host, tables, secret, (epoch, description))));
    os::lock::allow_favourites();
    shm::admit_peers();
    notices::obey(adapter, orders)?;
    start_threads(adapter).inspect_err(|_| daemon.leave())?;
    Ok(adapter)
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn accelerations() -> Result<Accelerations> {
    let text = std::env::var_os(ACCELERATIONS).unwrap_or_default();
    text.to_string_lossy()
        .parse()
        .map_err(|cause| Error::new(Errno::INVAL, format!("{ACCELERATIONS}: {cause}")))
}

fn secret() -> Result<[u32; 5]> {
    let mut bytes = [0; 20];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(Error::from_system("get random numbers"))?;
    Ok(std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word])))
}

/// Returns once peers can tell that this member lives.
fn start_threads(adapter: &'static Adapter) -> Result {
    let failed = |error| {
        Error::new(
            Errno::AGAIN,
            format!("this process cannot start another thread (see ulimit -u): {error}"),
        )
    };
    let identity = &adapter.host().home.board.identity;
    os::thread::spawn_guest("softhca-relay", || adapter.host().alarm.relay()).map_err(failed)?;
    let (has_begun, begun) = std::sync::mpsc::sync_channel(1);
    let work = move || {
        identity.assume();
        let _ = has_begun.send(());
        if catch_unwind(AssertUnwindSafe(|| engine::run(adapter))).is_err() {
            adapter.note_panic();
        }
    };
    os::thread::spawn_guest("softhca", work).map_err(failed)?;
    let _ = begun.recv();
    Ok(())
}
