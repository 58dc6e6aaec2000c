//! A recording is the engine's inputs, so `replay` runs the very code that `trace` does.
//!
//! It is JSON lines: a [`Header`], then one input each. docs/recordings.md describes it.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod read;
mod replay;
mod write;

pub use self::{
    read::Recording,
    replay::{Detail, Heard},
    write::Recorder,
};

const MAX_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 32 << 20;
