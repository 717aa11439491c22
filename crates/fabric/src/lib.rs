//! The daemon that joins programs into a fabric.
