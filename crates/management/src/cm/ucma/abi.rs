//! The structs of Linux's `rdma_user_cm.h`, ABI version 4, in host byte order unless noted.
//!
//! Commands leave out the trailing fields that older programs do not send and we do not use.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const PRIVATE_DATA_SIZE: usize = 256;
/// A `sockaddr_in6`, which is all that the older commands have room for.
pub type ShortAddress = [u8; 28];
/// A `sockaddr_storage`.
pub type LongAddress = [u8; 128];

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C, packed)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structs! {
    Header { command: u32, body_size: u16, response_size: u16 }

    CreateId { user: u64, response: u64, port_space: u16, qp_type: u8 }
    /// Also leaves a multicast group.
    DestroyId { response: u64, id: u32 }
    BindIp { response: u64, address: ShortAddress, id: u32 }
    Bind { id: u32, size: u16, reserved: u16, address: LongAddress }
    ResolveIp { source: ShortAddress, destination: ShortAddress, id: u32, timeout: u32 }
    ResolveAddress {
        id: u32,
        timeout: u32,
        source_size: u16,
        destination_size: u16,
        reserved: u32,
        source: LongAddress,
        destination: LongAddress,
    }
    /// Resolves a route, or disconnects.
    Plain { id: u32 }
    /// Listens with a backlog, or notifies of an event.
    WithValue { id: u32, value: u32 }
    /// Asks for an address, a path or the attributes of a QP state, or migrates from a file.
    Query { response: u64, id: u32, subject: u32 }
    Connect { parameters: Parameters, id: u32 }
    Accept { user: u64, parameters: Parameters, id: u32 }
    Reject { id: u32, length: u8, reason: u8, reserved: u16, data: [u8; PRIVATE_DATA_SIZE] }
    GetEvent { response: u64 }
    SetOption { pointer: u64, id: u32, level: u32, name: u32, length: u32 }
    JoinIp { response: u64, user: u64, address: ShortAddress, id: u32 }
    Join { response: u64, user: u64, id: u32, size: u16, flags: u16, address: LongAddress }
    WriteEvent { id: u32, reserved: u32, event: u32, status: i32, argument: u64 }

    Parameters {
        qpn: u32,
        qkey: u32,
        private_data: [u8; PRIVATE_DATA_SIZE],
        private_data_length: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }
    DatagramParameters {
        qpn: u32,
        qkey: u32,
        address: AddressVector,
        private_data: [u8; PRIVATE_DATA_SIZE],
        private_data_length: u8,
        reserved: [u8; 7],
    }
    Event {
        user: u64,
        id: u32,
        kind: u32,
        status: i32,
        parameters: [u8; size_of::<DatagramParameters>()],
        extension: [u8; 12],
    }
    AddressVector {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
        dlid: u16,
        service_level: u8,
        source_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port: u8,
        padding: u8,
    }
    QpAttributes {
        mask: u32,
        state: u32,
        current_state: u32,
        path_mtu: u32,
        migration_state: u32,
        qkey: u32,
        receive_psn: u32,
        send_psn: u32,
        destination_qpn: u32,
        access: u32,
        address: AddressVector,
        alternate_address: AddressVector,
        capacities: [u32; 5],
        pkey_index: u16,
        unused: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port: u8,
        timeout: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        padding: [u8; 7],
    }
    Addresses {
        node_guid: U64,
        port: u8,
        reserved: u8,
        pkey: U16,
        source_size: u16,
        destination_size: u16,
        source: LongAddress,
        destination: LongAddress,
        device_index: u32,
        padding: u32,
    }
    PathData { flags: u32, reserved: u32, record: [u8; 64] }
    Paths { count: u32, reserved: u32, path: PathData }
    Route {
        node_guid: U64,
        paths: [RoutePath; 2],
        source: ShortAddress,
        destination: ShortAddress,
        path_count: u32,
        port: u8,
        reserved: [u8; 3],
        device_index: u32,
        padding: u32,
    }
    RoutePath {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: U16,
        slid: U16,
        raw_traffic: u32,
        flow_label: U32,
        reversible: u32,
        mtu: u32,
        pkey: U16,
        hop_limit: u8,
        traffic_class: u8,
        path_count: u8,
        service_level: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        lifetime_selector: u8,
        lifetime: u8,
        preference: u8,
    }

    SockaddrIn { family: u16, port: U16, address: [u8; 4], padding: u64 }
    SockaddrIn6 { family: u16, port: U16, flow_information: U32, address: [u8; 16], scope: u32 }
    SockaddrIb {
        family: u16,
        pkey: U16,
        flow_information: U32,
        gid: [u8; 16],
        service: U64,
        service_mask: U64,
        scope: u64,
    }
}

const _: () = {
    assert!(size_of::<Event>() == 336);
    assert!(size_of::<Addresses>() == 280);
    assert!(size_of::<Route>() == 208);
    assert!(size_of::<QpAttributes>() == 144);
    assert!(size_of::<SockaddrIb>() == 48);
};
