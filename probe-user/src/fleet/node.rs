//! One node of several.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, anyhow};
use probe_core::join;
use probe_model::{
    exchange::Input,
    finding::Outcome,
    recording::{Conclusion, Ready},
};

use super::{Member, Options};
use crate::{
    recording::{Detail, Heard, Recording},
    report::{Tally, diff::Side},
};

pub struct Node {
    pub name: String,
    pub ready: Option<Ready>,
    /// Its settings, and what went wrong on it.
    pub side: Side,
    pub watched: Duration,
    /// Why there is no recording of it.
    problem: Option<String>,
    /// What it showed that is not among its findings.
    other_faults: BTreeSet<String>,
}

/// Those that matter most sort first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// With the ids of the causes.
    Fails(BTreeSet<String>),
    /// With the reason.
    Unseen(String),
    Works,
    /// Its clients asked nothing, or only what failed on another node.
    Idle,
}

impl Node {
    /// A node of a live run that cannot be read is a row. A file that the user named is an error.
    pub fn read(member: &Member, options: &Options) -> Result<(Self, join::Side)> {
        Self::replay(member).or_else(|error| {
            let name =
                member.label.clone().filter(|_| options.are_live).ok_or_else(|| anyhow!("{error:#}"))?;
            let side = Side { facts: Default::default(), tally: Tally::default() };
            let node = Self {
                name,
                ready: None,
                side,
                watched: Duration::ZERO,
                problem: Some(format!("{error:#}")),
                other_faults: BTreeSet::new(),
            };
            Ok((node, join::Side::default()))
        })
    }

    fn replay(Member { label, recording }: &Member) -> Result<(Self, join::Side)> {
        let path = recording.as_ref().map_err(|why| anyhow!("{why}"))?;
        let recording = Recording::open(path)?;
        let (mut side, mut joining) =
            (Side::new(&recording.header), join::Side::new(&recording.header, &path.display().to_string()));
        let (ready, mut conclusion) = (recording.header.ready.clone(), Conclusion::default());
        let watched = recording.replay(Detail { paths: false, passages: true }, |heard| match heard {
            Heard::Input(Input::Concluded(last)) => conclusion = (**last).clone(),
            Heard::Input(input) => joining.hear(input),
            Heard::Effect(effect) if joining.take(effect) => {}
            Heard::Effect(_) => side.take(heard),
        })?;
        side.tally.blind_spots.extend(conclusion.blind_spots);
        // A request of `check` may fail although its connection worked.
        let is_unexplained = conclusion.results.iter().any(|result| result.outcome == Outcome::Undiagnosed);
        let other_faults = conclusion
            .cluster_causes
            .into_iter()
            .chain(is_unexplained.then(|| Outcome::Undiagnosed.id().to_owned()))
            .collect();
        let name = label.clone().unwrap_or_else(|| joining.name.clone());
        Ok((Self { name, ready: Some(ready), side, watched, problem: None, other_faults }, joining))
    }

    pub fn state(&self) -> State {
        let tally = &self.side.tally;
        let causes = tally
            .listed
            .iter()
            .filter(|listed| !listed.finding.expected)
            .map(|listed| listed.finding.diagnosis.cause().id());
        let undiagnosed = (tally.with_outcome(Outcome::Undiagnosed) > 0).then_some(Outcome::Undiagnosed.id());
        let faults: BTreeSet<String> =
            causes.chain(undiagnosed).map(str::to_owned).chain(self.other_faults.clone()).collect();
        let unseen = self
            .problem
            .as_ref()
            .or(tally.blind_spots.first())
            .cloned()
            .or((tally.lost > 0).then(|| "events were lost".to_owned()));
        match unseen {
            _ if !faults.is_empty() => State::Fails(faults),
            Some(why) => State::Unseen(why),
            None if tally.connections() == 0 => State::Idle,
            None => State::Works,
        }
    }
}
