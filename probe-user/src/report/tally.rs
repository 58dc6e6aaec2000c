//! Counts what happened, for the summary and the exit status.

use std::collections::BTreeMap;

use probe_model::{
    exchange::Effect,
    finding::{Finding, Outcome},
    target::{Target, TargetName},
};

/// Findings beyond this are counted, and printed when they occur, but not listed in the summary.
const MAX_LISTED: usize = 1024;
const MAX_BLIND_SPOTS: usize = 16;

#[derive(Default)]
pub struct Tally {
    pub outcomes: BTreeMap<TargetName, BTreeMap<Outcome, u64>>,
    /// Each distinct finding, and how often it occurred.
    pub listed: Vec<(Finding, u64)>,
    pub findings: u64,
    pub expected: u64,
    pub lost: u64,
    /// What could not be seen, and why.
    pub blind_spots: Vec<String>,
}

impl Tally {
    pub fn expect_targets(&mut self, targets: &[Target]) {
        for target in targets {
            self.outcomes.entry(target.name.clone()).or_default();
        }
    }

    pub fn count(&mut self, effect: &Effect) {
        match effect {
            Effect::Connection(connection) => {
                *self
                    .outcomes
                    .entry(connection.target.clone())
                    .or_default()
                    .entry(connection.outcome)
                    .or_default() += 1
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
            Effect::Blind(why) if self.is_new_blind_spot(why) => self.blind_spots.push(why.clone()),
            _ => {}
        }
    }

    pub fn is_new_blind_spot(&self, why: &String) -> bool {
        self.blind_spots.len() < MAX_BLIND_SPOTS && !self.blind_spots.contains(why)
    }

    pub fn is_full(&self) -> bool {
        self.listed.len() >= MAX_LISTED
    }

    pub fn connections(&self) -> u64 {
        self.outcomes.values().flat_map(BTreeMap::values).sum()
    }

    pub fn with_outcome(&self, outcome: Outcome) -> u64 {
        self.outcomes.values().filter_map(|counts| counts.get(&outcome)).sum()
    }

    /// The findings by fault.
    pub fn groups(&self) -> Vec<Vec<&Finding>> {
        let mut groups: Vec<Vec<&Finding>> = Vec::new();
        for (finding, _) in &self.listed {
            match groups.iter_mut().find(|group| group[0].is_like(finding)) {
                Some(group) => group.push(finding),
                None => groups.push(vec![finding]),
            }
        }
        groups
    }
}
