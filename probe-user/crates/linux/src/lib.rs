//! All that touches Linux: eBPF, netlink, /proc, the host's files and the requests of `check`.
//!
//! It answers questions, and judges nothing.

#![expect(missing_docs, reason = "only this workspace uses it, and most names explain themselves")]

pub mod heap;
pub mod kernel;
pub mod node;
pub mod requests;
