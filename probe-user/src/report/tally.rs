//! Counts what happened, for the summary and the exit status.

use std::collections::BTreeMap;

use probe_model::{
    exchange::Effect,
    finding::{Client, Finding, Outcome},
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
    /// Who asked IMDS without a token, and how often. Past the limit, the rest are only counted.
    pub imds_v1: Vec<(Client, u64)>,
    pub imds_v1_unlisted: u64,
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
                self.add(&connection.target, connection.outcome, connection.count)
            }
            Effect::Counted { target, counts, .. } if counts.unfollowed > 0 => {
                self.add(target, Outcome::Ok, counts.unfollowed)
            }
            Effect::Tokenless(client) => match self.imds_v1.iter().position(|(known, _)| known == client) {
                Some(index) => self.imds_v1[index].1 += 1,
                None if self.imds_v1.len() < MAX_LISTED => self.imds_v1.push((client.clone(), 1)),
                None => self.imds_v1_unlisted += 1,
            },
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

    /// Adds another node's.
    pub fn absorb(&mut self, other: &Self) {
        for (target, counts) in &other.outcomes {
            self.outcomes.entry(target.clone()).or_default();
            counts.iter().for_each(|(outcome, count)| self.add(target, *outcome, *count));
        }
        self.listed.extend(other.listed.iter().take(MAX_LISTED - self.listed.len()).cloned());
        let room = MAX_LISTED - self.imds_v1.len();
        self.imds_v1.extend(other.imds_v1.iter().take(room).cloned());
        self.imds_v1_unlisted +=
            other.imds_v1_unlisted + other.imds_v1.iter().skip(room).map(|(_, count)| count).sum::<u64>();
        (self.findings, self.expected) = (self.findings + other.findings, self.expected + other.expected);
        self.lost = self.lost.saturating_add(other.lost);
    }

    fn add(&mut self, target: &TargetName, outcome: Outcome, count: u64) {
        let total = self.outcomes.entry(target.clone()).or_default().entry(outcome).or_default();
        // A recording may hold any number.
        *total = total.saturating_add(count).min(u64::MAX >> 16);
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
