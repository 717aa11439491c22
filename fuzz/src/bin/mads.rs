//! SMPs and PMA queries, as the agents in hosts and switches get them.
#![no_main]

use management::subnet::{Mad, Peer, Traffic};
use softhca_fuzz::Input;
use wire::mad::{Class, MAD_SIZE, MadHeader, Method, opa};
use wire::{Address, Gid, GlobalRoute, Lid, NodeId, QKey, Qpn};
use zerocopy::IntoBytes;

fn query(input: &mut Input) -> Vec<u8> {
    let class = input.choose(&[Class::SUBNET_DIRECTED, Class::SUBNET, Class::PERFORMANCE]);
    let (version, paths) = input.choose(&[(1, 128), (MadHeader::OPA_VERSION, 40)]);
    let hops: &[u8] = input.choose(&[&[][..], &[1], &[1, 2], &[1, 3, 1]]);
    let method = input.choose(&[Method::GET, Method::SET]);
    let header = MadHeader {
        base_version: version,
        class_specific: [0, hops.len() as u8],
        attribute_modifier: u32::from_be_bytes([input.byte() % 4, 0, 0, input.byte()]).into(),
        ..MadHeader::new(class, version, method, 1, input.byte().into())
    };
    let mut mad = header.as_bytes().to_vec();
    mad.resize(if header.is_opa() { 512 } else { MAD_SIZE }, 0);
    if class == Class::SUBNET_DIRECTED {
        mad[32..40].fill(0xff);
        mad[paths + 1..][..hops.len()].copy_from_slice(hops);
    }
    input.mangle(mad)
}

fn address(input: &mut Input) -> Address {
    let dlid = Lid(input.choose(&[1, 2, 3, 4, 0, 0x1_0001, 0x1_0003, 0xf000_0000, u32::MAX]));
    let dgid = Gid::opa(Gid::DEFAULT_PREFIX, dlid);
    let [sgid_index, source_path_bits] = [input.byte(), input.byte()];
    let global = GlobalRoute { dgid, sgid_index, ..GlobalRoute::default() };
    let global = (sgid_index >= 4).then_some(global);
    Address { port: 1, dlid, source_path_bits, global, ..Address::default() }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let mut subnet = input.subnet();
    while input.has_more() {
        let port = subnet.host_port(NodeId(input.choose(&[0, 1])), 1).unwrap();
        let (address, pkey_index) = (address(input), input.choose(&[2, 0, 1, 3, 99]));
        let (qp, qkey) = (Qpn::GENERAL_SERVICES, QKey::GENERAL_SERVICES);
        let peer = Peer { address, qp, qkey, pkey_index };
        let mad = Mad { port, peer, bytes: query(input) };
        let longest = mad.bytes.len().next_multiple_of(opa::FLIT).max(opa::MAD_SIZE);
        let _ = subnet.send(mad);
        while let Some(arrival) = subnet.next_arrival() {
            assert!((MadHeader::SIZE..=longest).contains(&arrival.bytes.len()));
        }
        let _ = subnet.path(port, &address);
        let traffic = Traffic { packets: u64::MAX / 3, bytes: u64::MAX / 3 };
        subnet.credit(port, &address, traffic, traffic);
    }
});
