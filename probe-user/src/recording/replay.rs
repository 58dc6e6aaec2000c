//! Runs the engine on a recording's inputs.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result};
use probe_core::Engine;
use probe_model::{
    exchange::{Effect, Input, Settings},
    lookup::{Answer, Lookup},
    time::Time,
};

use super::Recording;

/// The probe that made a recording of format 1 asked less. What it left open for this long, it never asked.
const NEVER_ASKED_AFTER: Duration = Duration::from_secs(5);

/// What is wanted beyond the findings; see [`Settings`].
#[derive(Clone, Copy, Default)]
pub struct Detail {
    pub paths: bool,
    pub passages: bool,
}

#[derive(Clone, Copy)]
pub enum Heard<'a> {
    Input(&'a Input),
    Effect(&'a Effect),
}

struct Replay<F> {
    engine: Engine,
    take: F,
    is_format_1: bool,
    now: Time,
    unanswered: Vec<(Time, Lookup)>,
    /// Of an excerpt: every answer, with its place among the inputs.
    answers: Option<HashMap<Lookup, Vec<(usize, Answer)>>>,
    place: usize,
}

impl<F: FnMut(Heard)> Replay<F> {
    fn step(&mut self, input: Input) {
        let mut next = Some(input);
        while let Some(input) = next {
            if let Input::Answer(lookup, _) = &input {
                self.unanswered.retain(|(_, other)| other != &**lookup);
            }
            (self.take)(Heard::Input(&input));
            for effect in self.engine.step(input) {
                (self.take)(Heard::Effect(&effect));
                self.unanswered.extend(if let Effect::Lookup(lookup) = effect {
                    Some((self.now, lookup))
                } else {
                    None
                });
            }
            next = self.unanswered.iter().find_map(|(asked, lookup)| {
                Some(Input::Answer(Box::new(lookup.clone()), self.answer_at_once(*asked, lookup)?))
            });
        }
    }

    /// `None` where the recording's own answer is still to come.
    fn answer_at_once(&self, asked: Time, lookup: &Lookup) -> Option<Answer> {
        if let Some(answers) = &self.answers {
            let all = answers.get(lookup).map_or(&[][..], Vec::as_slice);
            let nearest = all.iter().find(|(place, _)| *place >= self.place).or(all.last());
            return Some(nearest.map_or(Answer::Unrecorded, |(_, answer)| answer.clone()));
        }
        let was_never_asked = lookup.is_newer_than_format_1() || self.now.since(asked) > NEVER_ASKED_AFTER;
        (self.is_format_1 && was_never_asked).then_some(Answer::Unrecorded)
    }
}

impl Recording {
    /// Gives each input and effect to `take`, and says how long the recorded run was.
    pub fn replay(mut self, Detail { paths, passages }: Detail, take: impl FnMut(Heard)) -> Result<Duration> {
        let engine = Engine::new(Settings { paths, passages, ..self.header.settings.clone() });
        let (is_format_1, is_excerpt, path) =
            (self.header.probe_recording == 1, self.header.is_excerpt, self.path.clone());
        let mut replay = Replay {
            engine,
            take,
            is_format_1,
            now: Time(0),
            unanswered: Vec::new(),
            answers: None,
            place: 0,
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
        let (mut first, mut finished) = (None, false);
        for (place, input) in inputs {
            let input = input?;
            if let Input::Tick(at) | Input::Finish(at) = input {
                (first, replay.now) = (first.or(Some(at)), replay.now.max(at));
            }
            (finished, replay.place) = (finished || matches!(input, Input::Finish(_)), place);
            replay.step(input);
        }
        if !finished {
            tracing::warn!("{} ends early; it is replayed up to its last whole record", path.display());
            replay.step(Input::Finish(replay.now));
        }
        // The run was killed before these were answered, or an older probe did not ask them.
        while let Some((_, lookup)) = replay.unanswered.pop() {
            replay.step(Input::Answer(Box::new(lookup), Answer::Unrecorded));
        }
        Ok(replay.now.since(first.unwrap_or_default()))
    }
}
