//! The variables through which `softhca run` tells a program's library about its fabric.

/// The abstract name of the daemon's socket.
pub const SOCKET: &str = "SOFTHCA_SOCKET";
/// The program's node, as a number.
pub const NODE: &str = "SOFTHCA_NODE_ID";
/// The directory that holds the node's `sys` and `dev` trees.
pub const ROOT: &str = "SOFTHCA_ROOT";
/// Forces accelerations on or off.
pub const ACCELERATIONS: &str = "SOFTHCA_ACCELERATIONS";
/// If set, the causes of errors are not printed.
pub const QUIET: &str = "SOFTHCA_QUIET";
