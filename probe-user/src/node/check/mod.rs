//! The requests that `probe check` makes. The tracer judges them like any others.

mod errand;
mod names;
mod plan;
mod proxy;
mod round;
mod run;

pub use self::run::run;
use self::{names::Lookups, plan::Plan, round::Round};
