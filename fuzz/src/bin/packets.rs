//! RoCEv2 packets, from their ICRC to a queue pair that has work under way. The simulated memory
//! panics on any access outside its region.
#![no_main]

#[allow(dead_code)]
#[path = "../../../crates/transport/tests/simulation/world.rs"]
mod world;

use softhca_fuzz::Input;
use softhca_transport::{Action, QpKind, SendFlags, SendRequest, Sge, Target};
use std::net::IpAddr;
use wire::packet::{Extra, Header, RemoteAddress};
use wire::roce::{Envelope, ICRC_LENGTH};
use wire::{Gid, Psn};
use world::{BASE, End, KEY, Weather, World};

const MEMORY: u32 = 4096;

fn post(end: &mut End, input: &mut Input) {
    let remote = RemoteAddress { address: BASE, key: KEY };
    let length = input.choose(&[8, 0, 256, 700, MEMORY]);
    let sges = [Sge { address: BASE, length, key: KEY.0 }];
    let action = match input.byte() % 5 {
        0 => return drop(end.qp.post_receive(0, &sges, &mut end.machine)),
        1 => Action::Send(Extra::None),
        2 => Action::Write(remote, Extra::None),
        3 => Action::Read(remote),
        _ => Action::FetchAdd { remote, add: 1 },
    };
    let request = SendRequest { id: 0, flags: SendFlags::empty(), action, target: Target::Peer };
    let _ = end.qp.post_send(request, &sges, &mut end.machine);
}

fn packet(input: &mut Input) -> Vec<u8> {
    let bth = [input.byte(), 0, 0xff, 0xff, 0, 0, 0, 17, 0x80, 0, 0, input.byte() % 8];
    let length: u32 = input.choose(&[8, 0, 256, 700]);
    let reth = [&BASE.to_be_bytes()[..], &KEY.0.to_be_bytes(), &length.to_be_bytes()].concat();
    let mut packet = [&bth[..], input.choose(&[&reth[..], &[]])].concat();
    let payload = input.choose(&[0, 4, 8, 12, 188, 192, 256, 260]);
    packet.resize(packet.len() + payload + ICRC_LENGTH, 0);
    input.mangle(packet)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let gid = Gid::from(input.choose(&[IpAddr::from([192, 0, 2, 1]), IpAddr::from([1u16; 8])]));
    let envelope = Envelope { source: gid, destination: gid, ..Envelope::default() };
    let _ = envelope.parse(0, bytes);
    let _ = bytes.first_chunk().map(wire::grh::Grh::parse);

    let kind = input.choose(&[QpKind::Rc, QpKind::Uc, QpKind::Ud]);
    let end = || End::new(kind, vec![0; MEMORY as usize], (Psn::new(0), Psn::new(0)), |_| {});
    let weather = Weather { loss: input.choose(&[100, 0]), ..Weather::default() };
    let mut world = World::new([end(), end()], weather, 0);
    while input.has_more() {
        match input.byte() % 4 {
            0 => post(&mut world.ends[input.choose(&[0, 1])], input),
            1 => (0..=input.byte() % 100).for_each(|_| world.step()),
            _ => {
                let mut packet = packet(input);
                if packet.len() >= wire::roce::BTH_LENGTH + ICRC_LENGTH {
                    envelope.seal(input.byte().into(), &mut packet);
                }
                if let Ok((_, header, payload)) = envelope.parse(0, &packet) {
                    let mut head = [0; Header::MAX_LENGTH];
                    let length = header.emit(&mut head);
                    assert_eq!(Header::parse(&head[..length]), Ok((header, &[][..])));
                    world.deliver(0, &packet[..payload.end], None);
                }
            }
        }
    }
});
