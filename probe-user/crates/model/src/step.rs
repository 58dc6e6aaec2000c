//! One command of a remedy. docs/reference.md gives the rules that every step keeps.

use std::net::IpAddr;

use probe_netfilter::chains::{BaseChain, Ending};
use serde::{Deserialize, Serialize};

use crate::{
    event::Namespace,
    network::{Link, Neighbour, PolicyRule, Route},
};

/// Where a step is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Site {
    /// As root.
    Node,
    /// Anywhere that has credentials for `kubectl` or `aws`.
    Workstation,
}

/// What a step does to the state that a trail reads, so that it can be rehearsed.
#[derive(Clone, Debug)]
pub enum Change {
    Sysctl(String, i64),
    Route(Route),
    PolicyRule(PolicyRule),
    Neighbour(Neighbour),
    /// These three take one away.
    NoRoute(Route),
    NoPolicyRule(PolicyRule),
    NoNeighbour(Neighbour),
    /// The device as it is afterwards.
    Link(Link),
    /// The request no longer ends there, nor does its reply `with_replies`.
    Accept {
        ending: Box<(BaseChain, Ending)>,
        with_replies: bool,
    },
    /// What goes to this address is masqueraded, ahead of every other NAT rule.
    Masquerade(IpAddr),
    /// NOTRACK no longer applies.
    Track,
    /// The flow's conntrack entry is deleted.
    ForgetEntry,
    /// It lifts a limit that the trail does not model, so the rehearsal shows only that nothing else is in the way.
    Limit,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub run: String,
    pub on: Site,
    /// It survives a reboot.
    pub lasts: bool,
    pub undo: Option<String>,
    #[serde(skip)]
    pub changes: Vec<(Namespace, Change)>,
}

impl Step {
    pub fn on_node(run: impl Into<String>) -> Self {
        Self { run: run.into(), on: Site::Node, lasts: false, undo: None, changes: Vec::new() }
    }

    pub fn on_workstation(run: impl Into<String>) -> Self {
        Self { on: Site::Workstation, ..Self::on_node(run) }
    }

    pub fn undone_by(self, undo: impl Into<String>) -> Self {
        Self { undo: Some(undo.into()), ..self }
    }

    pub fn making(mut self, namespace: Namespace, change: Change) -> Self {
        self.changes.push((namespace, change));
        self
    }

    pub fn lasting(self) -> Self {
        Self { lasts: true, ..self }
    }
}

/// Stands for a value that is not known. No tool takes it, and no shell reads it as a redirection.
pub fn placeholder(name: &str) -> String {
    format!("'<{name}>'")
}

/// Steps that run the same do the same.
impl PartialEq for Step {
    fn eq(&self, other: &Self) -> bool {
        (&self.run, self.on, &self.undo) == (&other.run, other.on, &other.undo)
    }
}
