//! The requests that `probe check` makes. The tracer judges them like any others.

mod clients;
mod names;
mod proxy;
mod round;
mod run;
mod task;

pub use self::run::run;
use self::{clients::Clients, names::Lookups, round::Round};
