//! A recording is those of the engine's inputs that failures need, so `replay` runs the very code that `trace` does.
//!
//! It is JSON lines: a [`Header`], then one input each. docs/recordings.md describes it.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod read;
mod replay;
#[cfg(test)]
mod tests;
mod write;

pub use self::{
    read::{Recording, Source},
    replay::{Detail, ReplayItem},
    write::{MAX_WRITTEN, Recorder},
};

const MAX_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 32 << 20;
