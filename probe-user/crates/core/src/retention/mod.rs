//! Decides what a recording keeps: all that a failure needs, and only the number of the other connections.
//!
//! A flow's events are held until it is first in trouble, and are then written just before the tick that noticed.
//! Flows are reviewed only at ticks, so a replay finds it in the same state and asks the same questions. An event
//! that belongs to no watched flow is never written, and neither is the name of anybody who has no such flow.

mod crossings;
mod held;
mod precedents;

use std::{net::IpAddr, sync::Arc, time::Duration};

use probe_model::{
    digest::{FlowNote, ImdsV1Client, Kind, Precedent, Totals},
    event::{Event, Namespace},
    exchange::Input,
    finding::Client,
    lookup::{Answer, Lookup, OwnerOf, PlaceOf, PodNamed},
    node::Place,
    passage::Crossing,
    target::TargetName,
    time::Time,
};

use self::{crossings::Crossings, held::Held, precedents::Precedents};
use crate::{history::History, recent::Recent};

/// The daemon's excerpts keep an answer for longer than this.
const FACTS_REPEATED_AFTER: Duration = Duration::from_secs(30);
const MAX_IMDS_V1_CLIENTS: usize = 256;

/// What becomes of a flow's events.
#[derive(Clone, Debug, Default)]
pub enum RecordState {
    #[default]
    Discarded,
    Held(Held),
    Written,
}

impl RecordState {
    pub fn note(&mut self, note: FlowNote) {
        if let Self::Held(held) = self {
            held.note(note);
        }
    }

    pub fn is_held(&self) -> bool {
        matches!(self, Self::Held(_))
    }

    pub fn is_written(&self) -> bool {
        matches!(self, Self::Written)
    }
}

/// An answer that was needed to give an event to its flow.
#[derive(Clone, Debug)]
pub enum Fact {
    Place(Namespace, Option<Arc<Place>>),
    Owner(IpAddr, Option<Arc<Place>>),
    Pod(String, Option<String>),
}

impl Fact {
    fn has_subject_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Place(one, _), Self::Place(other, _)) => one == other,
            (Self::Owner(one, _), Self::Owner(other, _)) => one == other,
            (Self::Pod(one, _), Self::Pod(other, _)) => one == other,
            _ => false,
        }
    }

    fn has_answer_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Place(_, one), Self::Place(_, other)) | (Self::Owner(_, one), Self::Owner(_, other)) => {
                one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
            }
            (Self::Pod(_, one), Self::Pod(_, other)) => one == other,
            _ => false,
        }
    }

    fn lookup(&self) -> Lookup {
        match *self {
            Self::Place(namespace, _) => PlaceOf { namespace }.into(),
            Self::Owner(address, _) => OwnerOf { address }.into(),
            Self::Pod(ref uid, _) => PodNamed { uid: uid.clone() }.into(),
        }
    }

    fn answer(&self) -> Answer {
        let found = match self {
            Self::Place(_, place) => place.as_deref().cloned().map(Answer::PlaceOf),
            Self::Owner(_, place) => place.as_deref().cloned().map(Answer::OwnerOf),
            Self::Pod(_, name) => name.clone().map(Answer::PodNamed),
        };
        found.unwrap_or(Answer::Absent)
    }
}

#[derive(Default)]
pub struct Retention {
    /// Ready to be recorded.
    pub lines: Vec<Input>,
    /// Whether the tick at hand has done anything that a replay must do too.
    pub needs_tick: bool,
    /// How many events were put on hold since the held ones were last counted.
    pub newly_held: usize,
    /// Events that the engine had no room for.
    pub lost: u64,
    /// The time that a replay has reached.
    now: Time,
    facts: Recent<Lookup, Fact>,
    /// Those that the recording names.
    namespaces: Recent<Namespace>,
    precedents: Precedents,
    crossings: Crossings,
    totals: Totals,
    token_ttl: Option<u8>,
}

impl Retention {
    pub fn write(&mut self, input: Input, now: Time) {
        let own_time = match &input {
            Input::Event(Event { at, .. }) | Input::Tick(at) | Input::Finish(at) => *at,
            // The engine notes when an answer came, and when it asked what follows from it.
            Input::Answer(..) | Input::Replaced(_) | Input::Tracing(_) if self.now < now => {
                self.lines.push(Input::Now(now));
                now
            }
            _ => Time(0),
        };
        self.now = self.now.max(own_time);
        self.lines.push(input);
    }

    pub fn write_facts(&mut self, facts: Vec<Fact>, now: Time) {
        for fact in facts {
            let lookup = fact.lookup();
            if !self
                .facts
                .within(&lookup, now, FACTS_REPEATED_AFTER)
                .is_some_and(|known| known.has_answer_of(&fact))
            {
                if let Fact::Place(_, Some(place)) | Fact::Owner(_, Some(place)) = &fact {
                    self.namespaces.insert(place.namespace, now, ());
                }
                self.write(Input::Answer(Box::new(lookup.clone()), fact.answer()), now);
                self.facts.insert(lookup, now, fact);
            }
        }
    }

    pub fn take_event(&mut self, record_state: &mut RecordState, event: &Event, facts: Vec<Fact>, now: Time) {
        match record_state {
            RecordState::Discarded => {}
            RecordState::Held(held) => {
                held.push(event, facts);
                self.newly_held += 1;
            }
            RecordState::Written => {
                self.write_facts(facts, now);
                self.write(Input::Event(event.clone()), now);
            }
        }
    }

    /// The flow is in trouble. Writes what was held of it, and from now on all its events.
    pub fn release(&mut self, record_state: &mut RecordState, history: &History, now: Time) {
        let RecordState::Held(Held { facts, inputs }) = record_state else { return };
        let (facts, inputs) = (std::mem::take(facts), std::mem::take(inputs));
        (*record_state, self.needs_tick) = (RecordState::Written, true);
        // Its failure may take the place of an earlier count.
        if history.established.is_some() {
            self.write_totals();
        }
        self.write_facts(facts, now);
        inputs.into_iter().for_each(|input| self.write(input, now));
        self.write(Input::Note(FlowNote::Sight(history.sight)), now);
    }

    pub fn takes_as_sample(&mut self, history: &History) -> bool {
        history.has_far_client()
            && !history.target.is_inbound()
            && self.crossings.takes_as_sample(history.tuple.source.ip(), history.tuple.destination)
    }

    pub fn list_crossing(&mut self, history: &History, crossing: impl FnOnce() -> Option<Crossing>) {
        self.lines.extend(self.crossings.list(history.started, history.has_far_client(), crossing));
    }

    pub fn note_precedent(&mut self, precedent: Precedent, at: Time) {
        self.lines.extend(self.precedents.note(precedent, at));
    }

    pub fn note_failure(&mut self, history: &History, at: Time) {
        self.precedents.note_failure(history, at);
    }

    pub fn write_precedents(&mut self, history: &History, nodes_addresses: &[IpAddr]) {
        self.lines.extend(self.precedents.take_for(history, nodes_addresses));
    }

    pub fn count(&mut self, kind: Kind, count: u64) {
        add(&mut self.totals.connections, kind, count);
    }

    pub fn count_timed(&mut self, target: TargetName, requests: u64) {
        add(&mut self.totals.timed, target, requests);
    }

    pub fn count_imds_v1(&mut self, Client { namespace, ip, pod, process, .. }: Client) {
        if self.totals.imds_v1.len() >= MAX_IMDS_V1_CLIENTS {
            self.write_totals();
        }
        add(&mut self.totals.imds_v1, ImdsV1Client { namespace, ip, pod, process }, 1);
    }

    pub fn note_token_ttl(&mut self, ttl: u8) {
        if self.token_ttl.replace(ttl) != Some(ttl) {
            self.totals.token_ttl = Some(ttl);
        }
    }

    pub fn write_totals(&mut self) {
        if self.totals != Totals::default() {
            self.lines.push(Input::Totals(std::mem::take(&mut self.totals)));
        }
    }

    /// What is missing must be recorded before any later time is, or a join would take it for absent.
    pub fn write_omissions(&mut self, now: Time) {
        self.lines.extend(self.crossings.take_unlisted());
        if self.lost > 0 {
            self.lines.push(Input::LostOf {
                at: now,
                count: std::mem::take(&mut self.lost),
                clients: Some(Vec::new()),
            });
        }
    }

    /// Says whether the recording knows of this namespace.
    pub fn forget(&mut self, namespace: Namespace) -> bool {
        self.precedents.forget(namespace);
        self.namespaces.remove(&namespace).is_some()
    }

    pub fn expire(&mut self, now: Time) {
        self.facts.expire(now, FACTS_REPEATED_AFTER);
        self.precedents.expire(now);
    }
}

fn add<K: PartialEq>(counts: &mut Vec<(K, u64)>, key: K, count: u64) {
    match counts.iter_mut().find(|(known, _)| *known == key) {
        Some((_, total)) => *total = total.saturating_add(count),
        None => counts.push((key, count)),
    }
}
