//! Tells [`Retention`] what each input did, and takes in what it wrote in place of the connections that worked.

use probe_model::{
    digest::{FlowNote, Precedent, Totals},
    event::{Event, What},
    exchange::{Effect, Input, Mode, Settings},
    finding::Client,
    lookup::Answer,
    time::Time,
};

use super::{
    Engine,
    flow::{Flow, Stage},
    table::FlowId,
};
use crate::retention::{Fact, RecordState, Retention};

/// Of all flows together. That is about 10 MiB.
const MAX_HELD: usize = 32_768;

impl Engine {
    /// One that also says what to record; see [`Engine::take_records`].
    pub fn recording(settings: Settings) -> Self {
        let mut engine = Self { retention: Some(Retention::default()), ..Self::new(settings) };
        engine.scope.keep_facts();
        engine
    }

    /// The inputs that give a replay the same findings and counts as those that this engine was given.
    pub fn take_records(&mut self) -> Vec<Input> {
        self.retention.as_mut().map(|retention| std::mem::take(&mut retention.lines)).unwrap_or_default()
    }

    pub(super) fn record_state_for(&mut self, flow: &Flow) -> RecordState {
        let Some(retention) = &mut self.retention else { return RecordState::Discarded };
        let may_be_joined = self.settings.mode != Mode::Daemon && self.settings.pod.is_none();
        match &flow.record_state {
            RecordState::Discarded
                if self.settings.paths
                    || flow.history.process.is_check
                    || (may_be_joined && retention.takes_as_sample(&flow.history)) =>
            {
                RecordState::Written
            }
            RecordState::Discarded => RecordState::Held(Default::default()),
            inherited => inherited.clone(),
        }
    }

    /// `input` has been taken.
    pub(super) fn record(&mut self, input: &Input) {
        let (Some(retention), now) = (&mut self.retention, self.now) else { return };
        let mut facts = self.scope.take_facts();
        match input {
            Input::Event(event) => {
                let Some(flow) = self.last_flow.and_then(|id| self.flows.get(id)) else { return };
                // Who opened a UDP socket was told before it had a flow.
                if let Some(connect) = flow.opening.take() {
                    let place = flow.history.place();
                    let opening =
                        Event { at: event.at, namespace: place.namespace, what: What::Connect(*connect) };
                    facts.push(Fact::Place(place.namespace, Some(place.clone())));
                    retention.take_event(&mut flow.record_state, &opening, facts.clone(), now);
                }
                retention.take_event(&mut flow.record_state, event, facts, now);
                if retention.newly_held > MAX_HELD / 2 {
                    retention.newly_held = 0;
                    self.shrink_what_is_held();
                }
            }
            Input::Tick(_) if !std::mem::take(&mut retention.needs_tick) => {}
            Input::Tick(_) => {
                retention.write_omissions(now);
                retention.write(Input::Tick(now), now);
            }
            Input::Finish(_) => {
                retention.write_omissions(now);
                retention.write_totals();
                retention.write(Input::Finish(now), now);
            }
            Input::LostOf { at, count, clients } => {
                // The others may be anybody on this kernel. A flow that is written later says that it lost events.
                let written = self.flows.unfinished().filter(|(_, flow)| flow.record_state.is_written());
                let own = written
                    .filter(|(_, flow)| !flow.history.is_lossless())
                    .map(|(_, flow)| flow.history.tuple.source.ip());
                let clients = clients
                    .as_ref()
                    .map(|_| std::collections::BTreeSet::from_iter(own).into_iter().collect());
                retention.write(Input::LostOf { at: *at, count: *count, clients }, now);
            }
            Input::Replaced(namespace) if !retention.forget(*namespace) => {}
            Input::Timed(_) | Input::Served(_) => {
                if let Some(kept) = self.kept.take() {
                    retention.write_facts(facts, now);
                    retention.write(kept, now);
                }
            }
            // The first two have become totals. The last only makes a replay ask what it has been told.
            Input::Counted(_) | Input::Timings(_) | Input::Rewired => {}
            other => {
                retention.write_facts(facts, now);
                retention.write(other.clone(), now);
            }
        }
    }

    /// An answer that places an event is written with the event, unless it tells of a blind spot.
    pub(super) fn is_recorded(&self, is_urgent: bool, answer: &Answer) -> bool {
        self.retention.is_some() && (!is_urgent || matches!(answer, Answer::Unknown(_)))
    }

    /// The connections that have been open longest give way.
    fn shrink_what_is_held(&mut self) {
        let length =
            |flow: &Flow| if let RecordState::Held(held) = &flow.record_state { held.len() } else { 0 };
        let mut total: usize = self.flows.unfinished().map(|(_, flow)| length(flow)).sum();
        for (_, flow) in self.flows.unfinished().filter(|(_, flow)| flow.history.established.is_some()) {
            if let (RecordState::Held(held), true) = (&mut flow.record_state, total > MAX_HELD) {
                total -= held.len();
                held.shrink(self.now);
                total += held.len();
            }
        }
    }

    pub(super) fn note_trouble(&mut self, id: FlowId) {
        if let (Some(retention), Some(flow)) = (&mut self.retention, self.flows.get(id)) {
            retention.release(&mut flow.record_state, &flow.history, self.now);
        }
    }

    /// For a flow that has just started, and has nothing held yet.
    pub(super) fn keep_from_its_start(&mut self, id: FlowId) {
        self.flows
            .get(id)
            .into_iter()
            .filter(|flow| flow.record_state.is_held())
            .for_each(|flow| flow.record_state = RecordState::Written);
    }

    pub(super) fn learn(&mut self, precedent: Precedent, at: Time) {
        self.memory.learn(&precedent, at);
        self.retention.iter_mut().for_each(|retention| retention.note_precedent(precedent.clone(), at));
    }

    pub(super) fn take_precedent(&mut self, precedent: &Precedent, at: Time) {
        if let (Precedent::Worked(success), Some(started)) = (precedent, self.time_of_day(at)) {
            self.effects.push(Effect::Worked(*success, started));
        }
        self.memory.learn(precedent, at);
    }

    pub(super) fn take_note(&mut self, note: FlowNote) {
        let Some(flow) = self.last_flow.and_then(|id| self.flows.get(id)).filter(|flow| !flow.is_done())
        else {
            return;
        };
        match note {
            FlowNote::Skipped(until) => flow.stream.go_blind(until),
            FlowNote::Counted(outcome) => (flow.stage, flow.counted_as) = (Stage::Counted, Some(outcome)),
            FlowNote::Audited(end) => flow.audited = Some(end),
            FlowNote::Sight(sight) => flow.history.sight = sight,
        }
    }

    pub(super) fn take_totals(&mut self, totals: &Totals) {
        self.effects
            .extend(totals.connections.iter().map(|(kind, count)| Effect::Total(kind.clone(), *count)));
        for (asker, count) in totals.imds_v1.iter().cloned() {
            let client = Client {
                ip: asker.ip,
                pod: asker.pod,
                process: asker.process,
                namespace: asker.namespace,
                host_network: asker.namespace == self.settings.namespace,
                is_remote: false,
            };
            self.effects.push(Effect::Tokenless(client, count));
        }
        let timed = totals.timed.iter().cloned();
        self.effects.extend(timed.map(|(target, requests)| Effect::Timed {
            target,
            requests,
            histogram: None,
        }));
        self.effects.extend(totals.token_ttl.map(Effect::TokenTtl));
    }
}
