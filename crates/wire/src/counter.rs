//! What can happen to packets, by name.

macro_rules! counters {
    ($($variant:ident = $name:literal,)*) => {
        /// Something that happens to packets, beyond being sent.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($variant,)* }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The file name under `hw_counters`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

counters! {
    Duplicate = "duplicate_request",
    OutOfSequence = "out_of_sequence",
    OutOfBuffer = "out_of_buffer",
    Retransmission = "retransmissions",
    UnknownQp = "drop_unknown_qp",
    QpNotReady = "drop_qp_not_ready",
    WrongService = "drop_wrong_service",
    WrongSource = "drop_wrong_source",
    WrongPKey = "drop_wrong_pkey",
    WrongQKey = "drop_wrong_qkey",
    InvalidRequest = "drop_invalid_request",
    StrayResponse = "drop_stray_response",
    Malformed = "drop_malformed",
    BadIcrc = "drop_bad_icrc",
    SocketOverflow = "drop_socket_overflow",
    SendFailure = "drop_send_failure",
    Injected = "drop_injected",
    NoRoute = "drop_no_route",
    ReceiverStopped = "drop_receiver_stopped",
    Shortcut = "shortcuts",
    ShortcutSwitchedOff = "shortcut_declined_switched_off",
    ShortcutNotInStep = "shortcut_declined_not_in_step",
    ShortcutNotAdmitted = "shortcut_declined_not_admitted",
    ShortcutOutOfReach = "shortcut_declined_out_of_reach",
    ShortcutInStream = "shortcut_declined_in_stream",
    MappedCopy = "mapped_copies",
    Loan = "loans",
    JointCopy = "joint_copies",
    HugePageRequest = "huge_page_requests",
    FenceRead = "quirk_fence_reads",
    ListenerWait = "quirk_listener_waits",
}
