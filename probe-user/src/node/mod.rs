//! The commands that examine the machine that they run on. Only this module needs Linux.

mod check;
mod daemon;
mod driver;
mod excerpts;
mod machine;
mod session;
mod survey;
mod trace;

pub use self::{check::run as check, daemon::run as daemon, trace::run as trace};

pub const IS_POSSIBLE: bool = true;
