//! Counts what matters, or sends it to userspace. It uses `read` and `filter`.

mod arrivals;
pub mod authors;
mod budgets;
pub mod connect;
pub mod exits;
mod handshakes;
mod lookups;
mod pending;
mod queries;
mod queues;
mod ring;
pub mod servers;
mod slots;
pub mod tcp;
pub mod tracepoints;
pub mod turns;
