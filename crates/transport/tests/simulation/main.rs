//! Seeded property tests of the transport under loss, duplication, reordering and PSN wrap.

mod world;

use softhca_transport::*;
use std::time::Duration;
use wire::packet::{Extra, RemoteAddress};
use wire::{Mtu, Psn};
use world::{BASE, End, KEY, Weather, World};

const REQUESTS: usize = 24;
/// Each request has a place of this size to itself in each area.
const PLACE: usize = 6000;
/// Areas: bytes that never change, what sends and writes bring, and what reads and atomics fetch.
const SOURCE: usize = 0;
const LANDING: usize = 1;
const FETCHED: usize = 2;
const COUNTER: usize = 3 * REQUESTS * PLACE;

const STORM: Weather = Weather { loss: 5, duplication: 5, reordering: 5, refusal: 5, whole: 30 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    Write,
    WriteWithImmediate,
    Read,
    Increment,
}

impl Kind {
    const ALL: [Self; 5] =
        [Self::Send, Self::Write, Self::WriteWithImmediate, Self::Read, Self::Increment];

    fn takes_receive(self) -> bool {
        matches!(self, Self::Send | Self::WriteWithImmediate)
    }
}

fn offset(area: usize, request: usize) -> usize {
    (area * REQUESTS + request) * PLACE
}

/// A place as two elements, so that packets straddle them.
fn sges(offset: usize, length: usize) -> [Sge; 2] {
    let sge = |offset: usize, length: usize| Sge {
        address: BASE + offset as u64,
        length: length as u32,
        key: KEY.0,
    };
    [sge(offset, length / 3), sge(offset + length / 3, length - length / 3)]
}

fn post(end: &mut End, request: usize, (kind, length): (Kind, usize)) {
    let remote = |offset: usize| RemoteAddress { address: BASE + offset as u64, key: KEY };
    let immediate = Extra::Immediate((request as u32).to_be_bytes());
    let (action, area) = match kind {
        Kind::Send => (Action::Send(immediate), SOURCE),
        Kind::Write => (Action::Write(remote(offset(LANDING, request)), Extra::None), SOURCE),
        Kind::WriteWithImmediate => {
            (Action::Write(remote(offset(LANDING, request)), immediate), SOURCE)
        }
        Kind::Read => (Action::Read(remote(offset(SOURCE, request))), FETCHED),
        Kind::Increment => (Action::FetchAdd { remote: remote(COUNTER), add: 1 }, FETCHED),
    };
    let send =
        SendRequest { id: request as u64, flags: SendFlags::empty(), action, target: Target::Peer };
    end.qp.post_send(send, &sges(offset(area, request), length), &mut end.machine).unwrap();
}

fn post_receive(end: &mut End, request: usize) {
    end.qp
        .post_receive(request as u64, &sges(offset(LANDING, request), PLACE), &mut end.machine)
        .unwrap();
}

fn bytes(end: &End, area: usize, request: usize, length: usize) -> &[u8] {
    &end.machine.memory[offset(area, request)..][..length]
}

/// The PSNs start just short of wrapping.
fn world(
    kind: QpKind,
    weather: Weather,
    seed: u64,
    adjust: impl Fn(usize, &mut Attributes),
) -> World {
    let mut random = fastrand::Rng::with_seed(seed);
    let psns = [(); 2].map(|()| Psn::new(0xff_ffff - random.u32(..100)));
    let ends = [0, 1].map(|side| {
        let mut memory = vec![0; COUNTER + 8];
        random.fill(&mut memory[..offset(LANDING, 0)]);
        End::new(kind, memory, (psns[side], psns[1 - side]), |attributes| adjust(side, attributes))
    });
    World::new(ends, weather, seed)
}

/// Both ends post random work and post their receives late. Returns whether all of it succeeded.
fn exchange(weather: Weather, seed: u64, retry_cnt: u8) -> bool {
    let mut random = fastrand::Rng::with_seed(!seed);
    let (mtu, depth) = (Mtu::ALL[random.usize(..3)], 1 << random.u8(..4));
    let mut world = world(QpKind::Rc, weather, seed, |_, attributes| {
        (attributes.path_mtu, attributes.retry_cnt) = (mtu, retry_cnt);
        (attributes.max_rd_atomic, attributes.max_dest_rd_atomic) = (depth, depth);
    });
    let plans = [(); 2].map(|()| {
        [(); REQUESTS].map(|()| match Kind::ALL[random.usize(..5)] {
            Kind::Increment => (Kind::Increment, 8),
            kind => (
                kind,
                [0, 1, 256, 1024, random.usize(..PLACE), random.usize(..PLACE)][random.usize(..6)],
            ),
        })
    });
    for (end, plan) in world.ends.iter_mut().zip(plans) {
        plan.into_iter().enumerate().for_each(|(request, work)| post(end, request, work));
    }
    for (request, (first, second)) in plans[0].iter().zip(&plans[1]).enumerate() {
        (0..random.u32(..8)).for_each(|_| world.step());
        for (end, (kind, _)) in world.ends.iter_mut().zip([second, first]) {
            if kind.takes_receive() {
                post_receive(end, request);
            }
        }
    }
    world.run();
    [0, 1].map(|side| check(&world.ends[side], &world.ends[1 - side], &plans[side], seed))
        == [true; 2]
}

fn check(own: &End, peer: &End, plan: &[(Kind, usize)], seed: u64) -> bool {
    assert!(own.completions(true).map(|done| done.id).eq(0..REQUESTS as u64), "seed {seed}");
    let statuses = own.statuses(true);
    let succeeded = statuses.iter().take_while(|&&status| status == Status::Success).count();
    if let [first, rest @ ..] = &statuses[succeeded..] {
        assert_eq!(
            (*first, own.qp.state()),
            (Status::RetryExceeded, QpState::Error),
            "seed {seed}"
        );
        assert!(rest.iter().all(|&status| status == Status::Flushed), "seed {seed}");
    }

    let mut increments = 0u64;
    for (request, &(kind, length)) in plan.iter().enumerate().take(succeeded) {
        let (found, expected) = match kind {
            Kind::Read => {
                (bytes(own, FETCHED, request, length), bytes(peer, SOURCE, request, length))
            }
            Kind::Increment => (bytes(own, FETCHED, request, 8), &increments.to_ne_bytes()[..]),
            _ => (bytes(peer, LANDING, request, length), bytes(own, SOURCE, request, length)),
        };
        assert!(found == expected, "seed {seed}: {kind:?} {request} is damaged");
        increments += u64::from(kind == Kind::Increment);
    }

    // What the peer received is a prefix of what was sent, and covers all that was acknowledged.
    let mut messages = plan.iter().enumerate().filter(|(_, (kind, _))| kind.takes_receive());
    for received in peer.completions(false).filter(|received| received.status == Status::Success) {
        let (request, &(_, length)) = messages.next().expect("a message arrived twice");
        let expected =
            (request as u64, length as u32, Extra::Immediate((request as u32).to_be_bytes()));
        assert_eq!((received.id, received.length, received.extra), expected, "seed {seed}");
    }
    assert!(messages.all(|(request, _)| request >= succeeded), "seed {seed}");
    assert!(
        succeeded < REQUESTS || peer.machine.memory[COUNTER..] == increments.to_ne_bytes(),
        "seed {seed}"
    );
    succeeded == REQUESTS
}

#[test]
fn every_message_arrives_once_in_order_and_intact() {
    for seed in 0..300 {
        assert!(exchange(STORM, seed, 7), "seed {seed}");
    }
}

#[test]
fn a_calm_network_needs_no_retry() {
    for seed in 0..50 {
        assert!(
            exchange(Weather { refusal: 20, whole: 50, ..Weather::default() }, seed, 0),
            "seed {seed}"
        );
    }
}

#[test]
fn heavy_loss_gives_right_data_or_the_retry_status() {
    let weather = Weather { loss: 20, duplication: 20, reordering: 20, ..STORM };
    let survivors = (0..200).filter(|&seed| exchange(weather, seed, 3)).count();
    assert!(
        (1..200).contains(&survivors),
        "{survivors} exchanges survived, so one outcome went untested"
    );
}

#[test]
fn an_unreliable_connection_delivers_whole_messages_or_nothing() {
    let mut delivered = 0;
    for seed in 0..50 {
        let mut world =
            world(QpKind::Uc, Weather { loss: 5, ..Weather::default() }, seed, |_, _| {});
        for request in 0..REQUESTS {
            post_receive(&mut world.ends[1], request);
            post(&mut world.ends[0], request, (Kind::Send, 1000 + request));
        }
        world.run();
        let [sender, receiver] = &world.ends;
        assert_eq!(sender.statuses(true), [Status::Success; REQUESTS]);
        for received in receiver.completions(false) {
            let (length, request) = (received.length as usize, received.length as usize - 1000);
            assert!(
                bytes(receiver, LANDING, received.id as usize, length)
                    == bytes(sender, SOURCE, request, length)
            );
            delivered += 1;
        }
    }
    assert!((25 * REQUESTS..50 * REQUESTS).contains(&delivered));
}

/// Sends one request that must fail, and returns its status and when it came.
fn fail(
    kind: Kind,
    weather: Weather,
    adjust: impl Fn(usize, &mut Attributes),
) -> (Status, Duration) {
    let mut world = world(QpKind::Rc, weather, 1, adjust);
    post(&mut world.ends[0], 0, (kind, 3000));
    world.run();
    (world.ends[0].statuses(true)[0], world.now)
}

#[test]
fn a_silent_peer_costs_eight_timeouts() {
    let (status, took) = fail(Kind::Write, Weather { loss: 100, ..Weather::default() }, |_, _| {});
    assert_eq!((status, took.as_nanos() / (4096 << 10)), (Status::RetryExceeded, 8));
}

#[test]
fn each_rnr_retry_waits_the_responders_delay() {
    let (status, took) = fail(Kind::Send, Weather::default(), |side, attributes| {
        (attributes.rnr_retry, attributes.min_rnr_timer) = (3, [1, 20][side]);
    });
    assert_eq!((status, took.as_micros() / 10_240), (Status::RnrRetryExceeded, 3));
}

#[test]
fn a_mismatch_fails_alike_whether_packets_travel_whole_or_cut() {
    for whole in [0, 100] {
        let weather = Weather { whole, ..Weather::default() };
        for shift in [1, 1000, 0xff_0000] {
            let psn = |side: usize, attributes: &mut Attributes| {
                attributes.rq_psn = attributes.rq_psn.plus(shift * side as u32)
            };
            let expected =
                if shift == 1 { Status::RemoteInvalidRequest } else { Status::RetryExceeded };
            assert_eq!(fail(Kind::Write, weather, psn).0, expected);
        }
        for mtus in [[Mtu::B512, Mtu::B1024], [Mtu::B1024, Mtu::B512]] {
            let mtu = |side: usize, attributes: &mut Attributes| attributes.path_mtu = mtus[side];
            assert_eq!(fail(Kind::Write, weather, mtu).0, Status::RemoteInvalidRequest);
            assert_eq!(fail(Kind::Read, weather, mtu).0, Status::BadResponse);
        }
    }
}

#[test]
fn more_reads_than_the_responder_has_slots_are_refused() {
    let mut world =
        world(QpKind::Rc, Weather::default(), 1, |_, attributes| attributes.max_dest_rd_atomic = 2);
    (0..4).for_each(|request| post(&mut world.ends[0], request, (Kind::Read, 100)));
    world.run();
    let expected =
        [Status::Success, Status::Success, Status::RemoteInvalidRequest, Status::Flushed];
    assert_eq!(world.ends[0].statuses(true), expected);
    assert_eq!(world.ends[1].machine.events, [QpEvent::AccessError]);
}

#[test]
fn no_packet_panics_or_writes_without_the_key() {
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let ends = [(); 2].map(|()| {
            End::new(QpKind::Rc, vec![0; COUNTER + 8], (Psn::new(0), Psn::new(0)), |_| {})
        });
        let mut world = World::new(ends, Weather { loss: 100, ..Weather::default() }, seed);
        (0..3).for_each(|request| {
            post(&mut world.ends[0], request, (Kind::ALL[random.usize(..5)], 600))
        });
        post_receive(&mut world.ends[0], 0);
        for _ in 0..20 {
            world.step();
            let mut packet = vec![0; [16, 28, 40, 256 + 12, 256 + 16, 256 + 28][random.usize(..6)]];
            random.fill(&mut packet);
            packet[..12].copy_from_slice(&[
                random.u8(..32),
                0,
                255,
                255,
                0,
                0,
                0,
                17,
                0x80,
                0,
                0,
                random.u8(..6),
            ]);
            packet[12] &= 0x63;
            world.deliver(0, &packet, None);
        }
        let memory = &world.ends[0].machine.memory;
        let untouched = [
            0..offset(LANDING, 0),
            offset(LANDING, 1)..offset(FETCHED, 0),
            offset(FETCHED, 3)..COUNTER + 8,
        ];
        assert!(
            untouched.into_iter().all(|range| memory[range.clone()] == vec![0; range.len()]),
            "seed {seed}"
        );
    }
}
