//! The writes, reads and ioctls of `umad` files, with RMPP and timeouts behind them.
#![no_main]

use management::umad::{FileKey, Umad};
use softhca_fuzz::Input;
use std::time::{Duration, Instant};
use wire::mad::umad::{Header, ORDINARY_MESSAGE, Registration2, ioctl};
use wire::mad::{Class, MadHeader, Method};
use wire::{NodeId, QKey};
use zerocopy::{FromZeros, IntoBytes};

const CLASSES: [u8; 5] = [0x03, 0x01, 0x81, 0x04, 0x30];

fn registration(input: &mut Input) -> Vec<u8> {
    let class = input.choose(&CLASSES);
    let request = Registration2 {
        qpn: u32::from(!Class(class).is_subnet()).into(),
        class,
        class_version: 1,
        flags: input.choose(&[0, Registration2::USER_RMPP]).into(),
        methods: [input.choose(&[u64::MAX, 0]).into(); 2],
        rmpp_version: (class == 0x03).into(),
        ..Registration2::new_zeroed()
    };
    input.mangle(request.as_bytes().into())
}

fn message(input: &mut Input) -> Vec<u8> {
    let header = Header {
        timeout_ms: input.choose(&[0, 10]).into(),
        retries: 1.into(),
        qpn: 1.into(),
        qkey: QKey::GENERAL_SERVICES.0.into(),
        lid: input.choose(&[1, 2, 3, 0xffff]).into(),
        ..Header::new_zeroed()
    };
    let (class, transaction) = (Class(input.choose(&CLASSES)), input.byte().into());
    let common = MadHeader::new(class, 1, Method::GET, transaction, 0x11);
    let rmpp = input.choose(&[[0; 12], [1, 1, 3, 0, 0, 0, 0, 1, 0, 0, 0, 0]]);
    let mut message = [header.as_bytes(), common.as_bytes(), &rmpp].concat();
    message.resize(ORDINARY_MESSAGE, 0);
    input.mangle(message)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let subnet = &mut input.subnet();
    let mut umad = Umad::new(|lid, _| lid.to_short());
    let mut now = Instant::now();
    let mut last_read = [Vec::new(), Vec::new(), Vec::new()];
    let ports = [0, 1, 0].map(|node| subnet.host_port(NodeId(node), 1).unwrap());
    (0..3).for_each(|index| umad.open(FileKey(index), ports[index as usize]));
    while input.has_more() {
        let index = input.choose(&[0, 1, 2]);
        let file = FileKey(index as u32);
        match input.byte() % 8 {
            0 => drop(umad.ioctl(file, ioctl::REGISTER_AGENT_2, &registration(input))),
            1 => {
                let others = [ioctl::UNREGISTER_AGENT, ioctl::REGISTER_AGENT, ioctl::ENABLE_PKEY];
                drop(umad.ioctl(file, input.choose(&others), &input.mangle(vec![0; 28])));
            }
            2 | 3 => {
                let message = message(input);
                if umad.write(subnet, now, file, &message).is_err() {
                    umad.return_unsent(file, &message);
                }
            }
            4 => {
                let capacity = input.number();
                last_read[index] = umad.read(file, capacity).unwrap_or_default();
                assert!(last_read[index].len() <= capacity);
            }
            5 => {
                let mut reply = last_read[index].clone();
                reply.get_mut(Header::SIZE + 3).into_iter().for_each(|method| *method ^= 0x80);
                drop(umad.write(subnet, now, file, &input.mangle(reply)));
            }
            6 => now += Duration::from_millis(input.number() as u64),
            _ => {
                umad.close(file);
                umad.open(file, ports[index]);
            }
        }
        umad.deliver(subnet, now);
    }
    (0..3).for_each(|index| umad.close(FileKey(index)));
    assert_eq!(umad.deadline(), None, "a closed file has left a transfer behind");
});
