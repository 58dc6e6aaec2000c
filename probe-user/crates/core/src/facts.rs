//! The answers to look-ups, and which look-ups are under way.

use std::{collections::HashMap, time::Duration};

use probe_model::{
    lookup::{Answer, Lookup, Question},
    time::Time,
};

const KEPT_FOR: Duration = Duration::from_secs(5);

/// A rule cannot go on until these are answered. It is then run again from its start.
pub struct Pending(pub Vec<Lookup>);

impl Pending {
    pub fn on(question: impl Into<Lookup>) -> Self {
        Self(vec![question.into()])
    }
}

#[derive(Default)]
pub struct Facts {
    answers: HashMap<Lookup, (Time, Answer)>,
    asked: HashMap<Lookup, Time>,
}

impl Facts {
    /// The answer, if the question was put at `since` or later: a fault may be younger than an answer.
    pub fn get<Q: Question>(&self, question: Q, since: Time) -> Result<Option<&Q::Answer>, Pending> {
        let lookup = question.into();
        match self.answers.get(&lookup) {
            Some((asked, answer))
                if *asked >= since && !matches!(answer, Answer::Unrecorded | Answer::Unknown(_)) =>
            {
                Ok(Q::extract(answer))
            }
            _ => Err(Pending::on(lookup)),
        }
    }

    /// Notes the question, and says whether it is new.
    pub fn ask(&mut self, lookup: &Lookup, now: Time) -> bool {
        !self.asked.contains_key(lookup) && self.asked.insert(lookup.clone(), now).is_none()
    }

    pub fn answered(&mut self, lookup: Lookup, answer: Answer, now: Time) {
        let asked = self.asked.remove(&lookup).unwrap_or(now);
        self.answers.insert(lookup, (asked, answer));
    }

    /// `Unknown` or `Unrecorded`, if asking again would not help a rule that began at `since`.
    pub fn failure(&self, lookup: &Lookup, since: Time) -> Option<&Answer> {
        match self.answers.get(lookup)? {
            (asked, answer @ (Answer::Unknown(_) | Answer::Unrecorded)) if *asked >= since => Some(answer),
            _ => None,
        }
    }

    /// The look-up that stops a rule for good, with its answer.
    pub fn first_failure<'a>(
        &'a self,
        pending: &'a Pending,
        since: Time,
    ) -> Option<(&'a Lookup, &'a Answer)> {
        pending.0.iter().find_map(|lookup| Some((lookup, self.failure(lookup, since)?)))
    }

    pub fn is_waiting(&self) -> bool {
        !self.asked.is_empty()
    }

    /// Forgets old answers, except those that a diagnosis under way still needs.
    pub fn expire(&mut self, now: Time, oldest_needed: Option<Time>) {
        self.answers.retain(|_, (asked, _)| {
            now.since(*asked) < KEPT_FOR || oldest_needed.is_some_and(|since| *asked >= since)
        });
    }
}
