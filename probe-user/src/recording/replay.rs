//! Runs the engine on a recording's inputs.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use anyhow::{Context, Result};
use probe_core::Engine;
use probe_model::{
    event::{Event, What},
    exchange::{Effect, Input, Settings},
    lookup::{Answer, Lookup},
    time::Time,
};

use super::Recording;
use crate::cluster::Policies;

/// The first format that holds whole trails.
const WHOLE_TRAILS: u32 = 4;
/// The first in which an event follows the answers that place it, and these are not given again while they hold.
const PLACES_FIRST: u32 = 5;
/// The probe that made a recording without whole trails asked less. What has no answer for this long, it never asked.
const NEVER_ASKED_AFTER: Duration = Duration::from_secs(5);
const MAX_READ_AHEAD: usize = 65_536;
/// A request that begins this long after the last answer has its own look-ups, of a node that may have changed.
const END_OF_BURST: Duration = Duration::from_millis(150);

/// What is wanted beyond the findings; see [`Settings`].
#[derive(Clone, Copy, Default)]
pub struct Detail<'a> {
    pub paths: bool,
    pub passages: bool,
    /// A workstation's credentials stand in where the node could not read the NetworkPolicies.
    pub policies: Option<&'a Policies>,
}

#[derive(Clone, Copy)]
pub enum ReplayItem<'a> {
    Input(&'a Input),
    Effect(&'a Effect),
}

pub struct Replayed {
    /// How long the recorded run was.
    pub watched: Duration,
    /// The next recording of the same file.
    pub next: Option<Recording>,
}

struct Replay<'a, F> {
    engine: Engine,
    format: u32,
    policies: Option<&'a Policies>,
    take: F,
    is_older: bool,
    /// The inputs that were read ahead, with their places.
    ahead: VecDeque<(usize, Input)>,
    now: Time,
    unanswered: Vec<Lookup>,
    /// Of an excerpt: every answer, with its place among the inputs.
    answers: Option<HashMap<Lookup, Vec<(usize, Answer)>>>,
    place: usize,
    /// The latest answers that place events, from format 5.
    places: Option<HashMap<Lookup, Answer>>,
}

impl<F: FnMut(ReplayItem)> Replay<'_, F> {
    fn step_recorded(&mut self, mut input: Input) {
        if let (Input::Answer(lookup, answer @ Answer::Unknown(_)), Some(policies)) =
            (&mut input, self.policies)
            && let Lookup::PoliciesFor(question) = &**lookup
        {
            *answer = policies.judge(question);
        }
        if let (Input::Answer(lookup, answer), Some(places)) = (&input, &mut self.places)
            && lookup.is_urgent()
        {
            places.insert((**lookup).clone(), answer.clone());
        }
        (self.take)(ReplayItem::Input(&input));
        self.step(input);
    }

    fn step(&mut self, input: Input) {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            if let Input::Answer(lookup, _) = &input {
                self.unanswered.retain(|other| other != &**lookup);
            }
            for effect in self.engine.step(input) {
                (self.take)(ReplayItem::Effect(&effect));
                let Effect::Lookup(lookup) = effect else { continue };
                match self.answer_at_once(&lookup) {
                    Some(answer) => inputs.push_back(Input::Answer(Box::new(lookup), answer)),
                    None => self.unanswered.push(lookup),
                }
            }
        }
    }

    /// `None` where the recording's own answer is still to come.
    fn answer_at_once(&self, lookup: &Lookup) -> Option<Answer> {
        if lookup.first_format() > self.format {
            return Some(Answer::Unrecorded);
        }
        if let Some(answers) = &self.answers {
            let all = answers.get(lookup).map_or(&[][..], Vec::as_slice);
            let nearest = all.iter().find(|(place, _)| *place >= self.place).or(all.last());
            return Some(nearest.map_or(Answer::Unrecorded, |(_, answer)| answer.clone()));
        }
        if let Some(places) = self.places.as_ref().filter(|_| lookup.is_urgent()) {
            return Some(places.get(lookup).cloned().unwrap_or(Answer::Unrecorded));
        }
        (self.is_older && !self.is_upcoming(lookup)).then_some(Answer::Unrecorded)
    }

    fn is_upcoming(&self, lookup: &Lookup) -> bool {
        let (mut now, mut last_answer) = (self.now, self.now);
        for (_, input) in &self.ahead {
            match input {
                Input::Answer(answered, _) if **answered == *lookup => return true,
                Input::Answer(..) => last_answer = now,
                Input::Tick(at) => now = now.max(*at),
                Input::Event(Event { at, what: What::Connect(_), .. })
                    if at.since(last_answer) > END_OF_BURST && !lookup.is_urgent() =>
                {
                    break;
                }
                _ => {}
            }
        }
        false
    }
}

impl Recording {
    /// Gives each input and effect to `take`.
    pub fn replay(
        mut self,
        Detail { paths, passages, policies }: Detail,
        take: impl FnMut(ReplayItem),
    ) -> Result<Replayed> {
        let engine = Engine::new(Settings { paths, passages, ..self.header.settings.clone() });
        let (watched, _) = self.run(engine, policies, take)?;
        Ok(Replayed { watched, next: self.into_next()? })
    }

    pub(super) fn run(
        &mut self,
        engine: Engine,
        policies: Option<&Policies>,
        take: impl FnMut(ReplayItem),
    ) -> Result<(Duration, Engine)> {
        let (is_older, is_excerpt, path) =
            (self.header.probe_recording < WHOLE_TRAILS, self.header.is_excerpt, self.path.clone());
        let mut replay = Replay {
            engine,
            format: self.header.probe_recording,
            policies,
            take,
            is_older,
            ahead: VecDeque::new(),
            now: Time(0),
            unanswered: Vec::new(),
            answers: None,
            place: 0,
            places: (self.header.probe_recording >= PLACES_FIRST).then(HashMap::new),
        };
        let read = std::iter::from_fn(|| {
            self.next_input().with_context(|| format!("cannot read {}", path.display())).transpose()
        });
        let mut inputs: Box<dyn Iterator<Item = (usize, Result<Input>)>> = Box::new(read.enumerate());
        if is_excerpt {
            let (answers, mut others) = (replay.answers.insert(HashMap::new()), Vec::new());
            for (place, input) in inputs {
                match input? {
                    Input::Answer(lookup, answer) => {
                        answers.entry(*lookup).or_default().push((place, answer))
                    }
                    other => others.push((place, Ok(other))),
                }
            }
            inputs = Box::new(others.into_iter());
        }
        let (mut first, mut finished, mut is_concluded) = (None, false, false);
        let (mut horizon, mut inputs) = (Time(0), inputs.fuse());
        loop {
            let is_short = |ahead: &VecDeque<_>, horizon: Time, now| {
                ahead.is_empty()
                    || (is_older && ahead.len() < MAX_READ_AHEAD && horizon.since(now) < NEVER_ASKED_AFTER)
            };
            while is_short(&replay.ahead, horizon, replay.now)
                && let Some((place, input)) = inputs.next()
            {
                let input = input?;
                if let Input::Tick(at) = input {
                    horizon = horizon.max(at);
                }
                replay.ahead.push_back((place, input));
            }
            let Some((place, input)) = replay.ahead.pop_front() else { break };
            if let Input::Tick(at) | Input::Finish(at) = input {
                (first, replay.now) = (first.or(Some(at)), replay.now.max(at));
            }
            (finished, replay.place) = (finished || matches!(input, Input::Finish(_)), place);
            is_concluded |= matches!(input, Input::Concluded(_));
            replay.step_recorded(input);
        }
        if !finished {
            // A workstation concludes a recording that broke off, and says why.
            if !is_concluded {
                tracing::warn!("{} ends early; it is replayed up to its last whole record", path.display());
            }
            replay.step(Input::Finish(replay.now));
        }
        // The run was killed before these were answered, or an older probe did not ask them.
        while let Some(lookup) = replay.unanswered.pop() {
            replay.step(Input::Answer(Box::new(lookup), Answer::Unrecorded));
        }
        Ok((replay.now.since(first.unwrap_or_default()), replay.engine))
    }
}
