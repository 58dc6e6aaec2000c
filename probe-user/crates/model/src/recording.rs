//! The first line of a recording. Each further line is an [`Input`](crate::exchange::Input).

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    exchange::Settings,
    node::{HookStatus, NodeInfo},
    target::Target,
};

/// Raise this only for a change that an older probe would misread, and keep reading the older formats.
pub const FORMAT: u32 = 2;

/// What probe watches, and with what.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    #[serde(default)]
    pub time: Option<SystemTime>,
    pub node: NodeInfo,
    pub targets: Vec<Target>,
    pub hooks: Vec<HookStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub probe_recording: u32,
    pub settings: Settings,
    pub ready: Ready,
    pub snapshot: BTreeMap<String, String>,
}

impl Header {
    pub fn new(settings: Settings, ready: Ready, snapshot: BTreeMap<String, String>) -> Self {
        Self { probe_recording: FORMAT, settings, ready, snapshot }
    }
}
