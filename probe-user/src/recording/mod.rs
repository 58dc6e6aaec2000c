//! A recording is the engine's inputs, so `replay` runs the very code that `trace` does.
//!
//! It is JSON lines: a [`Header`], then one input each. docs/recordings.md describes it.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod read;
mod write;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::{read::Recording, write::Recorder};
use crate::{engine::Settings, report::Ready};

/// Raise this only for a change that an older probe would misread, and keep reading the older formats.
const FORMAT: u32 = 2;
const MAX_BYTES: u64 = 256 << 20;
const MAX_LINE_BYTES: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    probe_recording: u32,
    pub settings: Settings,
    pub ready: Ready,
    pub snapshot: BTreeMap<String, String>,
}

impl Header {
    pub fn new(settings: Settings, ready: Ready, snapshot: BTreeMap<String, String>) -> Self {
        Self { probe_recording: FORMAT, settings, ready, snapshot }
    }
}
