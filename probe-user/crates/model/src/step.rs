//! One command of a remedy. docs/reference.md gives the rules that every step keeps.

use serde::Serialize;

/// Where a step is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Site {
    /// As root.
    Node,
    /// Anywhere that has credentials for `kubectl` or `aws`.
    Workstation,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    pub run: String,
    pub on: Site,
    /// It survives a reboot.
    pub lasts: bool,
    pub undo: Option<String>,
}

impl Step {
    pub fn on_node(run: impl Into<String>) -> Self {
        Self { run: run.into(), on: Site::Node, lasts: false, undo: None }
    }

    pub fn on_workstation(run: impl Into<String>) -> Self {
        Self { on: Site::Workstation, ..Self::on_node(run) }
    }

    pub fn undone_by(self, undo: impl Into<String>) -> Self {
        Self { undo: Some(undo.into()), ..self }
    }

    pub fn lasting(self) -> Self {
        Self { lasts: true, ..self }
    }
}

/// Stands for a value that is not known. No tool takes it, and no shell reads it as a redirection.
pub fn placeholder(name: &str) -> String {
    format!("'<{name}>'")
}
