//! The requests that `probe check` makes. The tracer judges them like any others.

mod plan;
mod proxy;
mod round;

pub use self::{plan::Plan, round::Round};
