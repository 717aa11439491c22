//! The device without a daemon, a thread or a clock.

mod verbs;
mod world;

use rustix::io::Errno;
use softhca_device::{CqHandle, Event};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use transport::{Action, Completion, QpState, Status};
use verbs::{User, connect, users};
use wire::packet::Extra;
use world::World;

const SEND: Action = Action::Send(Extra::None);

fn outcomes(completions: &[Completion]) -> Vec<(u64, Status)> {
    completions.iter().map(|completion| (completion.id, completion.status)).collect()
}

/// Posts random requests on several connections, each with queues of its own. `meanwhile` runs
/// while they are under way. Checks every completion and byte, and returns how many packets were lost.
fn exchange(seed: u64, meanwhile: impl Fn(&World, &User<'_>, &[CqHandle])) -> u32 {
    const CONNECTIONS: usize = 4;
    const REQUESTS: usize = 20;
    const PLACE: usize = 5000;
    const COUNTER: usize = CONNECTIONS * REQUESTS * PLACE;

    let (world, mut random) = (World::new(seed), fastrand::Rng::with_seed(seed));
    let users = users(&world);
    let [asker, answerer] = &users;
    let cqs = users.each_ref().map(|user| [(); CONNECTIONS].map(|()| user.cq()));
    world.state().loss = 5;
    world.state().programs[1].memory[COUNTER..][..8].fill(0);
    let mut expected = world.state().programs.each_ref().map(|program| program.memory.clone());
    let (mut receives, mut additions) = ([const { Vec::new() }; CONNECTIONS], Vec::new());
    for connection in 0..CONNECTIONS {
        let qps = connect(&users, [&cqs[0][connection], &cqs[1][connection]]);
        for id in 0..REQUESTS as u64 {
            let (at, length) =
                ((connection * REQUESTS + id as usize) * PLACE, random.usize(1..PLACE));
            let (action, length, source) = match random.u32(..4) {
                0 => (SEND, length, 0),
                1 => (Action::Write(answerer.remote(at), Extra::None), length, 0),
                2 => (Action::Read(answerer.remote(at)), length, 1),
                _ => (Action::FetchAdd { remote: answerer.remote(COUNTER), add: 1 }, 8, 1),
            };
            let bytes = expected[source][at..][..length].to_vec();
            expected[1 - source][at..][..length].copy_from_slice(&bytes);
            additions.extend(matches!(action, Action::FetchAdd { .. }).then_some(at));
            if matches!(action, Action::Send(_)) {
                let sges = answerer.sge(at, PLACE);
                answerer.device.receive(qps[1], |mut receiver| receiver.post(id, &sges)).unwrap();
                receives[connection].push((id, Status::Success));
            }
            asker.post(qps[0], id, action, asker.sge(at, length)).unwrap();
        }
    }
    (0..2).for_each(|side| meanwhile(&world, &users[side], &cqs[side]));

    let sends: Vec<_> = (0..REQUESTS as u64).map(|id| (id, Status::Success)).collect();
    for (connection, receives) in receives.iter().enumerate() {
        let sent = asker.wait_for(&world, &cqs[0][connection], REQUESTS);
        let received = answerer.wait_for(&world, &cqs[1][connection], receives.len());
        assert_eq!((&outcomes(&sent), &outcomes(&received)), (&sends, receives), "seed {seed}");
    }
    let state = world.state();
    let mut fetched = Vec::new();
    for &at in &additions {
        let word = &state.programs[0].memory[at..][..8];
        expected[0][at..][..8].copy_from_slice(word);
        fetched.push(u64::from_ne_bytes(word.try_into().unwrap()));
    }
    fetched.sort();
    assert!(fetched.into_iter().eq(0..additions.len() as u64), "seed {seed}");
    expected[1][COUNTER..][..8].copy_from_slice(&(additions.len() as u64).to_ne_bytes());
    assert!(state.programs.iter().map(|program| &program.memory).eq(&expected), "seed {seed}");
    state.lost
}

#[test]
fn every_request_is_executed_once_despite_loss() {
    for seed in 0..30 {
        let lost = exchange(seed, |_, user, cqs| assert_eq!(user.device.lanes().len(), cqs.len()));
        assert!(lost > 0);
    }
}

#[test]
fn requests_go_on_while_their_shards_are_merged() {
    for seed in 30..60 {
        exchange(seed, |world, user, cqs| {
            for neighbours in cqs.windows(2) {
                (0..seed % 7).for_each(|_| world.step());
                user.qp(&neighbours[0], &neighbours[1]);
            }
            let shard = |cq| user.device.lock_cq(cq).unwrap().lane();
            assert!(cqs.iter().all(|cq| shard(cq) == shard(&cqs[0])));
        });
    }
}

#[test]
fn queues_that_share_nothing_share_no_lock() {
    let world = World::new(0);
    let users = users(&world);
    let (cqs, theirs) = ([users[0].cq(), users[0].cq()], users[1].cq());
    let [_, [qp, _]] = cqs.each_ref().map(|cq| connect(&users, [cq, &theirs]));
    let _first = users[0].device.lock_cq(&cqs[0]).unwrap();
    users[0].post(qp, 0, SEND, users[0].sge(0, 8)).unwrap();
    assert_eq!(users[0].device.lock_cq(&cqs[1]).unwrap().unpolled(cqs[1].id).unwrap(), 0);
}

#[test]
fn silence_fails_a_request_after_its_retries_and_only_its_timer_is_looked_at() {
    let world = World::new(0);
    let users = users(&world);
    let cqs = users.each_ref().map(User::cq);
    let connections: Vec<_> = (0..200).map(|_| connect(&users, cqs.each_ref())).collect();
    world.state().loss = 100;
    users[0].post(connections[100][0], 7, SEND, users[0].sge(0, 8)).unwrap();

    assert_eq!(outcomes(&users[0].wait_for(&world, &cqs[0], 1)), [(7, Status::RetryExceeded)]);
    let (state, timeout) = (world.state(), Duration::from_nanos(4096 << 8));
    assert_eq!(state.lost, 8);
    assert!((8 * timeout..32 * timeout).contains(&state.now), "{:?}", state.now);
    assert!(state.programs[0].timers_looked_at < 20, "{}", state.programs[0].timers_looked_at);
    assert_eq!(state.programs[0].causes.len(), 1);
}

#[test]
fn a_modification_that_its_port_refuses_changes_nothing() {
    let world = World::new(0);
    let [user, _] = users(&world);
    let cq = user.cq();
    let qp = user.qp(&cq, &cq);
    user.modify(qp, QpState::Init, qp.number).unwrap();
    let before = user.device.query_qp(qp).unwrap();

    world.state().programs[0].is_out_of_memory = true;
    assert_eq!(user.modify(qp, QpState::Rtr, qp.number).unwrap_err().errno(), Errno::NOMEM);
    assert_eq!(user.device.query_qp(qp).unwrap(), before);

    world.state().programs[0].is_out_of_memory = false;
    user.modify(qp, QpState::Rtr, qp.number).unwrap();
}

#[test]
fn a_panic_in_one_shard_fails_every_verb() {
    let world = World::new(0);
    let users = users(&world);
    let (user, cqs, theirs) = (&users[0], [users[0].cq(), users[0].cq()], users[1].cq());
    let [[first, _], [second, _]] = cqs.each_ref().map(|cq| connect(&users, [cq, &theirs]));

    world.state().programs[0].has_bug = true;
    assert!(catch_unwind(AssertUnwindSafe(|| user.post(first, 0, SEND, user.sge(0, 8)))).is_err());
    world.state().programs[0].has_bug = false;

    let refusals = [
        user.post(first, 1, SEND, user.sge(0, 8)).err(),
        user.post(second, 1, SEND, user.sge(0, 8)).err(),
        user.device.lock_cq(&cqs[1]).err(),
        user.device.allocate_pd().err(),
        user.device.deregister(user.key).err(),
    ];
    assert_eq!(refusals.map(|error| error.map(|error| error.errno())), [Some(Errno::IO); 5]);
    let program = &world.state().programs[0];
    assert!(program.plays_dead);
    assert_eq!(program.events, [Event::DeviceFatal]);
}

#[test]
fn a_closed_region_refuses_requests_and_can_still_be_deregistered() {
    let world = World::new(0);
    let users = users(&world);
    let cqs = users.each_ref().map(User::cq);
    let [qp, _] = connect(&users, cqs.each_ref());
    let before = world.state().programs[1].memory.clone();

    users[1].device.close_region(users[1].key);
    let write = Action::Write(users[1].remote(0), Extra::None);
    users[0].post(qp, 0, write, users[0].sge(0, 3000)).unwrap();
    assert_eq!(outcomes(&users[0].wait_for(&world, &cqs[0], 1)), [(0, Status::RemoteAccess)]);
    assert!(world.state().programs[1].memory == before);
    users[1].device.deregister(users[1].key).unwrap();
}
