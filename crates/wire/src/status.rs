//! How a work request ends. The discriminants are those of `verbs.h`.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! statuses {
    ($($variant:ident = $code:literal $name:literal,)*) => {
        /// `enum ibv_wc_status`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum Status { $($variant = $code,)* }

        impl Status {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name in C, without `IBV_WC_`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

statuses! {
    Success = 0 "SUCCESS",
    LocalLength = 1 "LOC_LEN_ERR",
    LocalQpOperation = 2 "LOC_QP_OP_ERR",
    LocalProtection = 4 "LOC_PROT_ERR",
    Flushed = 5 "WR_FLUSH_ERR",
    WindowBind = 6 "MW_BIND_ERR",
    BadResponse = 7 "BAD_RESP_ERR",
    LocalAccess = 8 "LOC_ACCESS_ERR",
    RemoteInvalidRequest = 9 "REM_INV_REQ_ERR",
    RemoteAccess = 10 "REM_ACCESS_ERR",
    RemoteOperation = 11 "REM_OP_ERR",
    RetryExceeded = 12 "RETRY_EXC_ERR",
    RnrRetryExceeded = 13 "RNR_RETRY_EXC_ERR",
    Fatal = 19 "FATAL_ERR",
    General = 21 "GENERAL_ERR",
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IBV_WC_{}", self.name())
    }
}
