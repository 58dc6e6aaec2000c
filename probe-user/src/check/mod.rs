//! The requests that `probe check` makes. The tracer judges them like any others.

mod plan;
mod proxy;
mod request;
mod round;
mod sniffer;

pub use self::{plan::Plan, round::Round};
