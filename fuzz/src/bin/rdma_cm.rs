//! The commands written to `rdma_cm`, and the connection MADs that come from the network.
#![no_main]

#[path = "../../../crates/management/src/cm/tests/one_address.rs"]
mod one_address;

use management::cm::{ChannelId, Directory, LocalPort, Manager, Path, Resolution};
use one_address::OneAddress;
use softhca_fuzz::Input;
use std::time::{Duration, Instant};
use wire::NodeId;
use wire::cm::Message;

const IP: [u8; 4] = [192, 0, 2, 1];

/// A sound command about identifier `id`, laid out as in `rdma_user_cm.h`.
fn command(number: u8, id: u32, port_space: u16) -> Vec<u8> {
    let (id, size) = (&id.to_ne_bytes()[..], &16u16.to_ne_bytes()[..]);
    let address = |ip: [u8; 4]| [&2u16.to_ne_bytes()[..], &[0x1d, 0x2f], &ip].concat();
    let (own, group) = (&address(IP)[..], &address([239, 0, 0, 1])[..]);
    let (space, valid) = (&port_space.to_ne_bytes()[..], &[1][..]);
    let fields: &[(usize, &[u8])] = match number {
        0 => &[(0, valid), (16, space), (18, &[2])],
        2 => &[(8, own), (36, id)],
        3 => &[(28, own), (56, id)],
        6 => &[(271, valid), (272, id)],
        8 => &[(0, valid), (279, valid), (280, id)],
        16 => &[(16, group), (44, id)],
        20 => &[(0, id), (4, size), (8, own)],
        21 => &[(0, id), (10, size), (144, own)],
        22 => &[(16, id), (20, size), (24, group)],
        1 | 5 | 11 | 14 | 17 | 18 | 19 => &[(8, id)],
        _ => &[(0, id)],
    };
    let mut body = [0; 320];
    for (offset, field) in fields {
        body[*offset..][..field.len()].copy_from_slice(field);
    }
    let sizes = [body.len() as u16, 512].map(u16::to_ne_bytes).concat();
    [&u32::from(number).to_ne_bytes()[..], &sizes, &body].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let mut now = Instant::now();
    let (mut manager, host) = (Manager::new(now, 0), OneAddress(IP.into()));
    let channels = [ChannelId(0), ChannelId(1)];
    channels.into_iter().for_each(|channel| manager.open(channel, NodeId(0)));
    let port_space = input.choose(&[0x106, 0x111, 0x13f, 0x2]);
    let (mut ids, mut datagrams) = (vec![0], Vec::new());
    let mut run = |manager: &mut Manager, input: &mut Input, number: u8, channel: ChannelId| {
        let id = ids[ids.len() - 1 - usize::from(input.byte()) % ids.len()];
        let written = input.mangle(command(number, id, port_space));
        // A new identifier shows in the answer to CREATE_ID, or in an event.
        if let Ok(response) = manager.execute(channel, &written, &host) {
            let id = response.bytes.get(if number == 0 { 0..4 } else { 8..12 });
            let id = id.map(|id| u32::from_ne_bytes(id.try_into().unwrap()));
            ids.extend(id.filter(|id| matches!(number, 0 | 12) && !ids.contains(id)));
        }
    };
    // Some inputs start with a listener, and a request on its way there.
    let opening = [(0, 0), (20, 0), (7, 0), (0, 1), (21, 1), (4, 1), (6, 1)];
    for &(number, channel) in &opening[..input.choose(&[7, 0, 3])] {
        run(&mut manager, &mut Input(&[]), number, channels[channel]);
    }
    while input.has_more() {
        datagrams.extend(std::iter::from_fn(|| manager.next_datagram()));
        let channel = input.choose(&channels);
        match input.byte() % 32 {
            number @ ..26 => run(&mut manager, input, number, channel),
            26 => {
                manager.close(channel);
                manager.open(channel, NodeId(0));
            }
            27 => {
                now += Duration::from_millis(input.number() as u64);
                manager.advance(now);
            }
            _ => {
                let back = usize::from(input.byte()) % datagrams.len().max(1);
                let Some(mut datagram) = datagrams.iter().nth_back(back).cloned() else { continue };
                input.edit(&mut datagram.mad);
                if let Ok((transaction, message)) = Message::parse(&datagram.mad) {
                    assert_eq!(
                        Message::parse(&message.emit(transaction)),
                        Ok((transaction, message))
                    );
                }
                let _ = manager.receive(&datagram, &host);
            }
        }
        while manager.next_stirred_channel().is_some() {}
    }
    channels.into_iter().for_each(|channel| manager.close(channel));
    assert_eq!(manager.summaries().count(), 0, "a closed file has left an identifier behind");
});
