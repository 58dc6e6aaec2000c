//! One node of several.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use probe_core::join;
use probe_model::{
    exchange::{Effect, Input},
    finding::Outcome,
    recording::{Conclusion, Ready},
};

use super::{MAX_RECORDINGS, Member, Options};
use crate::{
    recording::{Detail, ReplayItem},
    report::{Report, Tally, diff::Side, ending::Found, json},
};

pub struct Node {
    pub name: String,
    pub ready: Option<Ready>,
    /// Its settings, and what went wrong on it.
    pub side: Side,
    pub watched: Duration,
    /// Why there is no recording of it.
    problem: Option<String>,
    pub conclusion: Conclusion,
}

/// The outcomes that matter most sort first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// It failed, with the ids of the causes.
    Fails(BTreeSet<String>),
    /// It could not be seen, for this reason.
    Unseen(String),
    Works,
    /// Its clients asked nothing, or only what failed on another node.
    Idle,
}

impl Node {
    /// One for each of the member's recordings. A node of a live run that cannot be read is a row, and a file that the
    /// user named is an error.
    pub fn read(member: &Member, options: &Options) -> Result<Vec<(Self, join::Side)>> {
        Self::replay_all(member, options).or_else(|error| {
            let name =
                member.label.clone().filter(|_| options.are_live).ok_or_else(|| anyhow!("{error:#}"))?;
            let node = Self {
                name,
                ready: None,
                side: Side { facts: Default::default(), tally: Tally::default() },
                watched: Duration::ZERO,
                problem: Some(format!("{error:#}")),
                conclusion: Conclusion::default(),
            };
            Ok(vec![(node, join::Side::default())])
        })
    }

    fn replay_all(
        Member { label, recording }: &Member,
        options: &Options,
    ) -> Result<Vec<(Self, join::Side)>> {
        let source = recording.as_ref().map_err(|why| anyhow!("{why}"))?;
        let (mut next, mut all) = (Some(source.open()?), Vec::new());
        while let Some(recording) = next {
            ensure!(
                all.len() < MAX_RECORDINGS,
                "{} holds more than {MAX_RECORDINGS} recordings",
                source.path().display()
            );
            let (mut side, mut joining) = (
                Side::new(&recording.header),
                join::Side::new(&recording.header, &source.path().display().to_string()),
            );
            let (ready, mut conclusion) = (Some(recording.header.ready.clone()), Conclusion::default());
            let replayed = recording.replay(
                Detail { paths: false, passages: true, policies: options.policies.as_ref() },
                |heard| match heard {
                    ReplayItem::Input(Input::Concluded(last)) => conclusion = (**last).clone(),
                    ReplayItem::Input(input) => joining.hear(input),
                    ReplayItem::Effect(effect) if joining.take(effect) => {}
                    ReplayItem::Effect(_) => side.take(heard),
                },
            )?;
            conclusion.blind_spots.iter().for_each(|why| side.tally.count(&Effect::Blind(why.clone())));
            let name = label.clone().unwrap_or_else(|| joining.name.clone());
            all.push((
                Self { name, ready, side, watched: replayed.watched, problem: None, conclusion },
                joining,
            ));
            next = replayed.next;
        }
        Ok(all)
    }

    /// Makes one of those that are of one machine, and gives for each side the index of its own. Call it before
    /// failures are counted. Of recordings that overlap, only the longest counts its other connections.
    pub fn merge(each: Vec<Self>, sides: &[join::Side]) -> (Vec<Self>, Vec<usize>) {
        let (mut groups, firsts) = (BTreeMap::<usize, Vec<_>>::new(), join::nodes(sides));
        each.into_iter()
            .zip(sides)
            .zip(&firsts)
            .for_each(|(one, first)| groups.entry(*first).or_default().push(one));
        let keys = Vec::from_iter(groups.keys().copied());
        let merged = groups.into_values().filter_map(|mut group| {
            group.sort_by_key(|(node, _)| Reverse(node.watched));
            let mut group = group.into_iter();
            let (mut whole, first) = group.next()?;
            let mut counted = vec![first];
            for (mut part, side) in group {
                if counted.iter().any(|known| known.overlaps(side)) {
                    part.side.tally.forget_counts();
                } else {
                    counted.push(side);
                    whole.watched += part.watched;
                    whole.conclusion.results.extend(part.conclusion.results);
                    whole.conclusion.verdict = None;
                }
                whole.side.tally.absorb(&part.side.tally);
                part.side
                    .tally
                    .blind_spots
                    .into_iter()
                    .for_each(|why| whole.side.tally.count(&Effect::Blind(why)));
                whole.conclusion.cluster_causes.extend(part.conclusion.cluster_causes);
            }
            Some(whole)
        });
        (merged.collect(), firsts.iter().map(|first| keys.partition_point(|key| key < first)).collect())
    }

    /// Reports as for a single recording.
    pub fn show_alone(&self, report: &mut Report) -> Found {
        self.ready.iter().for_each(|ready| report.ready(ready));
        report.tally.absorb(&self.side.tally);
        report.print(
            || self.side.tally.listed.iter().map(|listed| json::finding(&listed.finding)).collect(),
            |_| String::new(),
        );
        report.show(&Conclusion {
            blind_spots: self.side.tally.blind_spots.clone(),
            ..self.conclusion.clone()
        });
        matches!(self.state(), State::Fails(_))
    }

    pub fn state(&self) -> State {
        let tally = &self.side.tally;
        let causes = tally
            .listed
            .iter()
            .filter(|listed| !listed.finding.expected)
            .map(|listed| listed.finding.diagnosis.cause().id());
        // A request of `check` may fail although its connection worked.
        let is_unexplained =
            self.conclusion.results.iter().any(|result| result.outcome == Outcome::Undiagnosed);
        let undiagnosed = (is_unexplained || tally.with_outcome(Outcome::Undiagnosed) > 0)
            .then_some(Outcome::Undiagnosed.id());
        let faults: BTreeSet<String> = causes
            .chain(undiagnosed)
            .map(str::to_owned)
            .chain(self.conclusion.cluster_causes.clone())
            .collect();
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
