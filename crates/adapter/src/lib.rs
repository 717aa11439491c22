//! The RDMA device inside a program.
