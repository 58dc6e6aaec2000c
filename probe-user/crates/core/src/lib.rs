//! From events to findings: `step(input) -> effects`.
//!
//! `flows` joins events into stories and says when one shows a symptom; `trail` rebuilds what the kernel did;
//! `explain` blames one decision of that and names it. There is no I/O
//! and no clock here, so the same inputs always give the same findings.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "only this workspace uses it, and most names explain themselves")]

pub mod ec2;
mod explain;
mod facts;
#[cfg(test)]
mod fixtures;
mod flows;
mod history;
pub mod join;
mod memory;
mod recent;
mod retention;
mod trail;

pub use self::{explain::cluster::diagnose as diagnose_cluster, flows::Engine};
