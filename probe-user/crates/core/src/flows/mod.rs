//! Joins events into flows, and decides when one has failed.

mod arrivals;
mod cases;
mod flow;
mod follow_up;
mod fragments;
mod inbound;
mod intake;
mod judge;
mod lease;
mod losses;
mod metadata;
mod outcomes;
mod passage;
mod record;
mod review;
mod scope;
mod shown;
mod slow;
mod stored;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use probe_model::{
    dataplane::Dataplane,
    digest::FlowNote,
    event::{Connect, Namespace},
    exchange::{Effect, Input, Mode, Settings},
    lookup::{Answer, CountersOf, Lookup},
    node::Exit,
    target::Target,
    time::Time,
};

use self::{
    cases::Cases,
    lease::Lease,
    scope::Scope,
    shown::Shown,
    table::{FlowId, Flows},
};
use crate::{
    facts::{Facts, Pending},
    history::Sight,
    memory::Memory,
    recent::Recent,
    retention::Retention,
};

/// Events that wait for a namespace to be placed.
const MAX_BACKLOG: usize = 16_384;
const HOUSEKEEPING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Engine {
    settings: Settings,
    now: Time,
    booted: Option<Duration>,
    targets: Vec<Arc<Target>>,
    exits: Vec<Exit>,
    dataplane: Option<Dataplane>,
    tracing: bool,
    finishing: bool,
    /// A reply with another TTL than this is a token reply.
    imds_handshake_ttl: Option<u8>,
    backlog: VecDeque<Input>,
    scope: Scope,
    /// Connected UDP sockets. Each query on one is a flow.
    datagram_sockets: Recent<(Namespace, SocketAddr), Connect>,
    flows: Flows,
    cases: Cases,
    facts: Facts,
    memory: Memory,
    lease: Lease,
    losses: losses::Losses,
    shown: Shown,
    slow: slow::Slow,
    scanners: Recent<IpAddr>,
    /// What a recording is to have in place of the input at hand.
    kept: Option<Input>,
    /// The flows whose failure may yet be answered, by their deadline.
    open_failures: BTreeSet<(Time, FlowId)>,
    last_housekeeping: Option<Time>,
    /// The flow that the last event belonged to.
    last_flow: Option<FlowId>,
    /// Decides what the recording keeps. It exists only while recording.
    retention: Option<Retention>,
    effects: Vec<Effect>,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn step(&mut self, input: Input) -> Vec<Effect> {
        match input {
            Input::Answer(lookup, answer) => {
                let is_recorded = self.is_recorded(lookup.is_urgent(), &answer);
                let copy = is_recorded.then(|| Input::Answer(lookup.clone(), answer.clone()));
                self.take_answer(*lookup, answer);
                copy.iter().for_each(|input| self.record(input));
            }
            Input::Event(_) | Input::Tick(_) if self.backlog.len() >= MAX_BACKLOG => {
                if !matches!(self.backlog.back(), Some(Input::Lost(0))) {
                    self.backlog.push_back(Input::Lost(0));
                }
                self.count_lost(matches!(input, Input::Event(_)).into());
            }
            input => self.backlog.push_back(input),
        }
        // Order matters, so an event that awaits an answer holds up those behind it.
        while let Some(input) = self.backlog.pop_front() {
            if let Err(pending) = self.take(&input) {
                self.backlog.push_front(input);
                self.scope.take_facts();
                self.ask(pending);
                break;
            }
            self.record(&input);
        }
        if self.settings.mode == Mode::Daemon {
            self.effects.extend(self.lease.update(self.now).map(Effect::Lease));
        }
        std::mem::take(&mut self.effects)
    }

    /// Whether time alone could bring news.
    pub fn wants_ticks(&self) -> bool {
        !self.flows.awake.is_empty()
            || !self.open_failures.is_empty()
            || self.lease.is_held()
            || self.slow.is_busy()
    }

    /// Whether events wait for a namespace to be placed.
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// After `Finish`: whether everything has been judged.
    pub fn is_settled(&self) -> bool {
        self.backlog.is_empty()
            && self.flows.awake.is_empty()
            && !self.facts.is_waiting()
            && !self.slow.is_busy()
    }

    fn take(&mut self, input: &Input) -> Result<(), Pending> {
        match input {
            Input::Event(event) => {
                (self.now, self.last_flow) = (self.now.max(event.at), None);
                self.take_event(event)?;
            }
            Input::Tick(now) | Input::Finish(now) => {
                self.now = self.now.max(*now);
                if matches!(input, Input::Finish(_)) {
                    self.finishing = true;
                    let open: Vec<_> = self.flows.unfinished().map(|(id, _)| id).collect();
                    self.flows.awake.extend(open);
                }
                self.housekeeping();
                self.wake_overdue();
                self.review_flows();
                self.review_slow();
            }
            Input::Booted(booted) => self.booted = Some(*booted),
            Input::Lost(count) => {
                self.effects.push(Effect::Lost(*count));
                self.go_blind(Sight::Lossy);
            }
            Input::LostOf { at, count, clients } => self.take_loss(*at, *count, clients.as_deref()),
            Input::Counted(counted) => self.take_counts(counted),
            Input::Timed(timed) => {
                self.kept = self.take_timed(timed)?.map(|timed| Input::Timed(Box::new(timed)))
            }
            Input::Served(served) => {
                self.kept = self.take_served(served)?.map(|served| Input::Served(Box::new(served)))
            }
            Input::Carried(ended) => self.slow.carry(*ended),
            Input::Timings(timings) => self.take_timings(timings)?,
            Input::Untimed(count) => self.effects.push(Effect::Untimed(*count)),
            Input::Rewired => self.scope.forget_owners(),
            Input::NameUnknown { at, namespace, tuple, target, name } => {
                self.now = self.now.max(*at);
                if let Some(place) = self.scope.place(*namespace, self.now)? {
                    self.report_unknown_name(&place, *tuple, target, name);
                }
            }
            &Input::Tracing(tracing) => {
                self.tracing = tracing;
                if !tracing {
                    self.go_blind(Sight::Partial);
                }
            }
            Input::Targets(targets) => self.targets = targets.iter().cloned().map(Arc::new).collect(),
            Input::Exits(exits) => self.exits.clone_from(exits),
            Input::Dataplane(dataplane) => self.dataplane = *dataplane,
            Input::Unwatched { exit, reason } => self.effects.push(Effect::unwatched(exit, reason)),
            Input::Replaced(namespace) => self.forget(*namespace),
            Input::ForeignMetadata => self.memory.foreign_metadata = true,
            Input::Attempt { at, namespace, tuple, reply } => {
                self.now = self.now.max(*at);
                self.take_attempt(*namespace, *tuple, reply)?;
            }
            Input::Now(now) => self.now = self.now.max(*now),
            Input::Note(note) => self.take_note(*note),
            Input::Precedent(at, precedent) => self.take_precedent(precedent, *at),
            Input::Totals(totals) => self.take_totals(totals),
            Input::Answer(..)
            | Input::Crossed { .. }
            | Input::Unlisted { .. }
            | Input::Reached(..)
            | Input::Concluded(_) => {}
        }
        Ok(())
    }

    fn ask(&mut self, Pending(lookups): Pending) {
        let new = lookups.into_iter().filter(|lookup| self.facts.ask(lookup, self.now));
        self.effects.extend(new.map(Effect::Lookup));
    }

    fn take_answer(&mut self, lookup: Lookup, answer: Answer) {
        if lookup.is_urgent() {
            if let Answer::Unknown(reason) = &answer {
                self.effects.push(Effect::unread(&lookup, reason));
            }
            self.scope.learn(&lookup, answer, self.now);
            return self.facts.answered(lookup, Answer::Absent, self.now);
        }
        if let (Lookup::CountersOf(CountersOf { namespace }), Answer::CountersOf(counters)) =
            (&lookup, &answer)
            && *namespace == self.settings.namespace
        {
            self.memory.sample(self.now, counters.clone());
            self.effects.push(Effect::Counters(counters.clone()));
        }
        self.cases.wake(&lookup);
        self.facts.answered(lookup, answer, self.now);
        self.run_cases();
        if self.finishing {
            self.review_flows();
            self.review_slow();
        }
    }

    /// For events that a table here had no room for.
    fn count_lost(&mut self, count: u64) {
        self.effects.push(Effect::Lost(count));
        self.retention.iter_mut().for_each(|retention| retention.lost += count);
    }

    fn take_loss(&mut self, until: Time, count: u64, clients: Option<&[IpAddr]>) {
        self.effects.push(Effect::Lost(count));
        self.losses.note(until, clients);
        for (_, flow) in self.flows.unfinished() {
            if flow.history.is_lossless() && self.losses.touch(&flow.history, self.settings.namespace) {
                flow.history.sight = Sight::Lossy;
            }
            if !flow.history.is_lossless() {
                flow.stream.go_blind(until);
                flow.record_state.note(FlowNote::Skipped(until));
            }
        }
    }

    /// From now on, nothing follows from what these flows did not show.
    fn go_blind(&mut self, sight: Sight) {
        for (_, flow) in self.flows.unfinished() {
            flow.history.sight = if flow.history.is_lossless() { sight } else { Sight::Lossy };
            flow.stream.go_blind(self.now);
            flow.record_state.note(FlowNote::Skipped(self.now));
        }
    }

    fn forget(&mut self, namespace: Namespace) {
        // Look-ups would describe its successor, so only what is already decided may still be said.
        self.close_flows_of(namespace);
        self.scope.forget(namespace);
        self.memory.forget(namespace);
        self.datagram_sockets.forget(|(place, _)| *place == namespace);
        self.shown.forget(namespace);
    }

    fn housekeeping(&mut self) {
        const DAEMON_REPEATS_AFTER: Duration = Duration::from_secs(600);
        if self.finishing || self.last_housekeeping.is_some_and(|last| self.now.since(last) < HOUSEKEEPING) {
            return;
        }
        self.last_housekeeping = Some(self.now);
        self.count_long_lived();
        self.flows.expire(self.now);
        self.cases.expire(self.now);
        self.facts.expire(self.now, self.cases.oldest_undecided());
        self.scope.expire(self.now);
        self.memory.expire(self.now);
        self.losses.expire(self.now);
        self.slow.expire(self.now, (self.settings.mode == Mode::Daemon).then_some(DAEMON_REPEATS_AFTER));
        self.scanners.expire(self.now, arrivals::SCANNER_IGNORED_FOR);
        self.datagram_sockets.expire(self.now, Duration::from_secs(60));
        if self.settings.mode == Mode::Daemon {
            self.shown.expire(self.now, DAEMON_REPEATS_AFTER);
        }
        if let Some(retention) = &mut self.retention {
            retention.needs_tick = true;
            retention.write_totals();
            retention.expire(self.now);
        }
        // A baseline, so that a later reading shows which counter rose.
        self.ask(Pending::on(CountersOf { namespace: self.settings.namespace }));
    }
}
