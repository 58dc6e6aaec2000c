//! The first line of a recording. Each further line is an [`Input`](crate::exchange::Input).

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    exchange::Settings,
    finding::{CheckResult, Outcome},
    node::{HookStatus, NodeInfo},
    target::Target,
};

/// Raise this only for a change that an older probe would misread, and keep reading the older formats.
pub const FORMAT: u32 = 7;

/// What probe watches, and with what.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    #[serde(default)]
    pub time: Option<SystemTime>,
    pub node: NodeInfo,
    pub targets: Vec<Target>,
    pub hooks: Vec<HookStatus>,
    #[serde(default)]
    pub clock: Clock,
}

/// What tells how one node's times relate to another's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Clock {
    /// Nodes that share a kernel share its clock.
    pub boot_id: Option<String>,
    /// How far off the time of day may be, if it is synchronised.
    pub error: Option<Duration>,
}

/// What a run had to say beyond its findings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Conclusion {
    pub results: Vec<CheckResult>,
    pub notes: Vec<String>,
    pub blind_spots: Vec<String>,
    /// The causes that the cluster's records showed for this Node. Those are not recorded.
    pub cluster_causes: Vec<String>,
    pub verdict: Option<String>,
    /// The workstation wrote this, since the node's own never came. A blind spot says why.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub broke_off: bool,
}

impl Conclusion {
    pub fn pods_asked(&self) -> usize {
        let asked = self.results.iter().filter(|result| {
            !result.client.host_network && !matches!(result.outcome, Outcome::NotOffered | Outcome::Abandoned)
        });
        // A container inside a pod has a namespace of its own, and that pod's name.
        let pods = asked.map(|CheckResult { client, .. }| client.pod.as_ref().ok_or(client.ip));
        BTreeSet::from_iter(pods).len()
    }
}

/// How far a run on several nodes had come. Every node of it records from before any `Go` until after every `Done`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Milestone {
    /// All nodes of the run with this id are recording.
    Go(u64),
    /// This node's own part is over.
    Done,
    /// So is every other's.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub probe_recording: u32,
    pub settings: Settings,
    pub ready: Ready,
    pub snapshot: BTreeMap<String, String>,
    /// It is a part of a daemon's run, so answers do not stand where a replay asks for them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_excerpt: bool,
}

impl Header {
    pub fn new(settings: Settings, ready: Ready, snapshot: BTreeMap<String, String>) -> Self {
        Self { probe_recording: FORMAT, settings, ready, snapshot, is_excerpt: false }
    }
}
