//! Counts what happened, for the summary and the exit status.

use std::collections::BTreeMap;

use crate::{
    engine::Effect,
    model::{
        finding::{Finding, Outcome},
        target::{Target, TargetKind},
    },
};

/// Findings beyond this are counted, and printed when they occur, but not listed in the summary.
const MAX_LISTED: usize = 1024;

#[derive(Default)]
pub struct Tally {
    pub outcomes: BTreeMap<TargetKind, BTreeMap<Outcome, u64>>,
    /// Each distinct finding, and how often it occurred.
    pub listed: Vec<(Finding, u64)>,
    pub findings: u64,
    pub expected: u64,
    pub lost: u64,
}

impl Tally {
    pub fn expect_targets(&mut self, targets: &[Target]) {
        for target in targets {
            self.outcomes.entry(target.kind).or_default();
        }
    }

    pub fn count(&mut self, effect: &Effect) {
        match effect {
            Effect::Connection(connection) => {
                *self.outcomes.entry(connection.target).or_default().entry(connection.outcome).or_default() +=
                    1
            }
            Effect::Finding { finding, repeat: false } => {
                *(if finding.expected { &mut self.expected } else { &mut self.findings }) += 1;
                if self.listed.len() < MAX_LISTED {
                    self.listed.push(((**finding).clone(), 1));
                }
            }
            Effect::Finding { finding, repeat: true } => {
                if let Some((_, count)) =
                    self.listed.iter_mut().rfind(|(first, _)| first.is_repeated_by(finding))
                {
                    *count += 1;
                }
            }
            Effect::Lost(count) => self.lost += count,
            _ => {}
        }
    }

    pub fn connections(&self) -> u64 {
        self.outcomes.values().flat_map(BTreeMap::values).sum()
    }

    pub fn with_outcome(&self, outcome: Outcome) -> u64 {
        self.outcomes.values().filter_map(|counts| counts.get(&outcome)).sum()
    }

    /// One finding for each way of failing, with the other clients that fail in that way.
    pub fn groups(&self) -> Vec<(Finding, Vec<String>)> {
        let mut groups: Vec<(Finding, Vec<String>)> = Vec::new();
        for (finding, _) in &self.listed {
            match groups.iter_mut().find(|(first, _)| first.is_like(finding)) {
                Some((_, others)) => others.extend(finding.who()),
                None => groups.push((finding.clone(), Vec::new())),
            }
        }
        groups
    }
}
