//! The eBPF programs from userspace: fitting them to this kernel, attaching them, and reading them.

mod btf;
mod decode;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod hooks;
mod load;
mod symbols;
mod uplinks;

use nix::time::{ClockId, clock_gettime};

pub use self::{
    decode::Events,
    hooks::{Depth, Hooks},
    load::{LoadError, load, require_root},
};
use crate::model::time::Time;

/// The clock of the kernel's records.
pub fn now() -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Into::into).unwrap_or_default();
    Time(0) + since_boot
}
