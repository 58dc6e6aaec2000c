//! Counts what matters, or sends it to userspace. It uses `read` and `filter`.

pub mod connect;
pub mod exits;
mod handshakes;
mod pending;
mod queries;
mod ring;
mod slots;
pub mod tcp;
pub mod tracepoints;
