use super::*;
use crate::subnet::tests::{A, B, active};
use std::time::Duration;
use wire::QKey;
use wire::mad::{Class, Method, Status};

const ASKER: FileKey = FileKey(1);
const SERVER: FileKey = FileKey(2);
const GET_TABLE: Method = Method(0x12);
const SA_HEADERS: usize = 56;

/// A file on each of two hosts, whose LIDs are 1 and 2.
struct Bench {
    subnet: Subnet,
    umad: Umad,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        let mut umad = Umad::new(|lid, _| lid.to_short());
        umad.open(ASKER, A);
        umad.open(SERVER, B);
        Self { subnet: active(LinkKind::InfiniBand, 1), umad, now: Instant::now() }
    }

    fn with_agents(asker_flags: u32) -> Self {
        let mut bench = Self::new();
        bench.register(ASKER, Registration2 { flags: asker_flags.into(), ..sa(0) }).unwrap();
        bench.register(SERVER, sa(1 << GET_TABLE.0)).unwrap();
        bench
    }

    fn register(&mut self, file: FileKey, request: Registration2) -> Result<Vec<u8>, UmadError> {
        self.umad.ioctl(file, ioctl::REGISTER_AGENT_2, request.as_bytes())
    }

    fn send(&mut self, file: FileKey, timeout_ms: u32, mad: &[u8]) -> Result<(), UmadError> {
        let header = Header {
            lid: (if file == ASKER { 2 } else { 1 }).into(),
            qpn: 1.into(),
            qkey: QKey::GENERAL_SERVICES.0.into(),
            timeout_ms: timeout_ms.into(),
            retries: 2.into(),
            ..Header::new_zeroed()
        };
        self.umad.write(&mut self.subnet, self.now, file, &[header.as_bytes(), mad].concat())
    }

    fn receive(&mut self, file: FileKey) -> Option<(Header, Vec<u8>)> {
        self.umad.deliver(&mut self.subnet, self.now);
        let message = self.umad.read(file, usize::MAX).ok()?;
        let (header, mad) = Header::read_from_prefix(&message).unwrap();
        assert_eq!(header.length.get() as usize, message.len());
        Some((header, mad.into()))
    }

    /// Has the asker ask for a table, and gives the server's reply with `records` in it.
    fn table(&mut self, records: &[u8]) -> Vec<u8> {
        self.send(ASKER, 10_000, &request(GET_TABLE)).unwrap();
        let (_, mut reply) = self.receive(SERVER).unwrap();
        reply[3] = GET_TABLE.reversed().0;
        reply[26] = RmppHeader::ACTIVE;
        reply.splice(SA_HEADERS.., records.iter().copied());
        reply
    }
}

fn sa(methods: u64) -> Registration2 {
    Registration2 {
        qpn: 1.into(),
        class: Class::SUBNET_ADMINISTRATION.0,
        class_version: 2,
        methods: [methods.into(), 0.into()],
        rmpp_version: 1,
        ..Registration2::new_zeroed()
    }
}

fn request(method: Method) -> Vec<u8> {
    let header = MadHeader::new(Class::SUBNET_ADMINISTRATION, 2, method, 0xaaaa_0000_0007, 0x11);
    [header.as_bytes(), &[0; 232]].concat()
}

#[test]
fn registrations_are_checked_as_linux_does() {
    let mut bench = Bench::with_agents(0);
    for wrong in [
        sa(1 << GET_TABLE.0 | 2),
        Registration2 { qpn: 0.into(), ..sa(0) },
        Registration2 { rmpp_version: 2, ..sa(0) },
        Registration2 { class: Class::PERFORMANCE.0, ..sa(0) },
        Registration2 { class: 0x32, ..sa(0) },
        Registration2 { class: 0x50, rmpp_version: 0, ..sa(0) },
    ] {
        assert_eq!(bench.register(SERVER, wrong), Err(UmadError::Invalid), "{wrong:?}");
    }
    for slot in 1..32u32 {
        assert_eq!(bench.register(SERVER, sa(0)), Ok(slot.to_ne_bytes().into()));
    }
    assert_eq!(bench.register(SERVER, sa(0)), Err(UmadError::TooManyAgents));
    bench.umad.close(SERVER);
    bench.umad.open(SERVER, B);
    assert_eq!(bench.register(SERVER, sa(1 << GET_TABLE.0)), Ok(vec![0; 4]));
}

#[test]
fn a_request_is_repeated_and_then_comes_back() {
    let mut bench = Bench::with_agents(0);
    bench.send(ASKER, 100, &request(GET_TABLE)).unwrap();
    assert_eq!(bench.send(ASKER, 100, &request(GET_TABLE)), Err(UmadError::Invalid));
    let mut late = Vec::new();
    for _ in 0..3 {
        let (header, mad) = bench.receive(SERVER).unwrap();
        assert_eq!((header.lid.get(), &mad[12..16]), (1, &[0, 0, 0, 7][..]));
        assert_ne!(mad[8..12], [0, 0, 0xaa, 0xaa]);
        assert_eq!(bench.receive(ASKER), None);
        assert_eq!(bench.umad.deadline(), Some(bench.now + Duration::from_millis(100)));
        bench.now += Duration::from_millis(100);
        late = mad;
    }
    let (header, mad) = bench.receive(ASKER).unwrap();
    assert_eq!((header.status.get(), header.lid.get(), &mad[..]), (ETIMEDOUT, 2, &late[..24]));

    late[3] = GET_TABLE.reversed().0;
    bench.send(SERVER, 0, &late).unwrap();
    assert_eq!((bench.receive(ASKER), bench.umad.deadline()), (None, None));
}

#[test]
fn a_get_that_nobody_serves_is_refused() {
    let mut bench = Bench::with_agents(0);
    bench.send(ASKER, 100, &request(Method::GET)).unwrap();
    let (_, mad) = bench.receive(ASKER).unwrap();
    assert_eq!(MadHeader::of(&mad).unwrap().status.get(), Status::BadAttribute as u16);
}

#[test]
fn rmpp_carries_any_length_exactly() {
    let mut bench = Bench::with_agents(0);
    let mut random = fastrand::Rng::with_seed(6);
    for length in [0, 1, 199, 200, 201, 400, 12_800, 13_000, 13_001, 100_000] {
        let records: Vec<_> = (0..length).map(|_| random.u8(..)).collect();
        let reply = bench.table(&records);
        bench.send(SERVER, 0, &reply).unwrap();
        let (_, mad) = bench.receive(ASKER).unwrap();
        assert!(mad[SA_HEADERS..] == records, "{length} bytes became {}", mad.len() - SA_HEADERS);
        assert_eq!(bench.umad.deadline(), None);
    }
}

#[test]
fn rmpp_resumes_after_a_loss() {
    let mut bench = Bench::with_agents(0);
    let reply = bench.table(&[7; 1000]);
    bench.send(SERVER, 0, &reply).unwrap();
    bench.subnet.set_plugged(Some("b"), 1, false).unwrap();
    assert_eq!(bench.receive(ASKER), None);
    bench.subnet.set_plugged(Some("b"), 1, true).unwrap();
    bench.now = bench.umad.deadline().unwrap();
    assert_eq!(bench.receive(ASKER).unwrap().1[SA_HEADERS..], [7; 1000]);
}

#[test]
fn an_agent_can_do_rmpp_itself() {
    let mut bench = Bench::with_agents(Registration2::USER_RMPP);
    let reply = bench.table(&[7; 450]);
    bench.send(SERVER, 0, &reply).unwrap();
    let (_, first) = bench.receive(ASKER).unwrap();
    assert_eq!(first[24..36], [1, 1, 3, 0, 0, 0, 0, 1, 0, 0, 1, 254]);
    assert_eq!(bench.receive(ASKER), None);

    let mut ack = first;
    ack[3] = GET_TABLE.0;
    ack[24..36].copy_from_slice(&[1, 2, 1, 0, 0, 0, 0, 1, 0, 0, 0, 9]);
    bench.send(ASKER, 0, &ack).unwrap();
    assert_eq!(bench.receive(ASKER).unwrap().1[24..36], [1, 1, 1, 0, 0, 0, 0, 2, 0, 0, 0, 0]);
    assert_eq!(bench.receive(ASKER).unwrap().1[24..36], [1, 1, 5, 0, 0, 0, 0, 3, 0, 0, 0, 70]);
}
