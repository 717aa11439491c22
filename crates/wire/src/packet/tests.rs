use super::*;

fn emitted(header: &Header) -> Vec<u8> {
    let mut buffer = [0; Header::MAX_LENGTH];
    let length = header.emit(&mut buffer);
    buffer[..length].to_vec()
}

fn only(operation: Operation) -> Header {
    Header {
        operation,
        first: true,
        last: true,
        ack_request: true,
        pkey: PKey::DEFAULT,
        destination: Qpn::new(18),
        psn: Psn::new(1),
        ..Header::default()
    }
}

#[test]
fn a_send_matches_its_bytes() {
    let bytes = b"\x04\x00\xff\xff\x00\x00\x00\x12\x80\x00\x00\x01ping";
    assert_eq!(Header::parse(bytes), Ok((only(Operation::Send), &b"ping"[..])));
    assert_eq!(emitted(&only(Operation::Send)), bytes[..12]);
}

#[test]
fn atomic_operands_are_whole_big_endian_numbers() {
    let header = Header {
        remote: RemoteAddress { address: 0x7f00_0000_1000, key: Key(0x1234) },
        operand: 0xaa,
        compare: 0x0102_0304_0506_0708,
        ..only(Operation::CompareSwap)
    };
    let bytes = emitted(&header);
    assert_eq!(bytes[0], 0x13);
    assert_eq!(bytes[12..24], *b"\0\0\x7f\0\0\0\x10\0\0\0\x12\x34");
    assert_eq!(bytes[24..], *b"\0\0\0\0\0\0\0\xaa\x01\x02\x03\x04\x05\x06\x07\x08");
}

#[test]
fn every_opcode_survives_a_round_trip_and_refuses_truncation() {
    let mut known = 0;
    for opcode in 0..=u8::MAX {
        let mut bytes: Vec<u8> = (0..Header::MAX_LENGTH as u8).collect();
        bytes[..2].copy_from_slice(&[opcode, 0x90]);
        let Ok((header, rest)) = Header::parse(&bytes) else { continue };
        let again = emitted(&header);
        assert_eq!((again[0], again.len()), (opcode, bytes.len() - rest.len()));
        assert_eq!(Header::parse(&again), Ok((header, &[][..])));
        assert_eq!(Header::parse(&again[..again.len() - 1]), Err(Malformed::Truncated));
        known += 1;
    }
    assert_eq!(known, 25 + 14 + 2 + 25);
}

#[test]
fn pieces_are_first_middle_and_last() {
    let write = Header { extra: Extra::Immediate([1; 4]), ..only(Operation::Write) };
    assert_eq!([0, 1, 2].map(|index| write.piece(index, 3).opcode()), [0x06, 0x07, 0x09]);
    assert_eq!(write.piece(0, 1), write);
}

#[test]
fn rnr_delays_follow_the_table() {
    let micros = [0, 1, 2, 3, 4, 5, 12, 25, 31].map(|code| RnrDelay(code).duration().as_micros());
    assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 61_440, 491_520]);
}
