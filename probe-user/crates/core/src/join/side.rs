//! What the join needs of one recording.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use probe_model::{
    event::Namespace,
    exchange::{Effect, Input, Mode},
    expectation::Expectation,
    finding::{Connection, Finding, Outcome},
    node::Instance,
    passage::{Crossing, Passage, RequestId},
    path::Hop,
    recording::{Clock, Header},
    time::Time,
    timing::Served,
};

use super::coverage::Coverage;

/// A few suffice to compare two clocks.
const MAX_DEPARTURES: usize = 256;
/// For one recording. Later failures are not joined.
const MAX_KEPT: usize = 20_000;
/// For one recording. Past that it proves no request absent.
const MAX_ARRIVALS: usize = 500_000;

/// A recording has a tick at least this often.
const LOSS_NOTICED_WITHIN: Duration = Duration::from_secs(6);

#[derive(Clone)]
pub struct Failure {
    /// `None` if it is undiagnosed.
    pub finding: Option<Finding>,
    pub connection: Connection,
}

impl Failure {
    pub(super) fn crossing(&self) -> Option<(&Passage, &Crossing)> {
        let passage = self.connection.passage.as_deref()?;
        Some((passage, passage.crossing.as_ref()?))
    }
}

/// A request that came in.
pub(super) struct Arrival {
    pub at: Time,
    pub crossing: Crossing,
    /// Its index among the failures.
    pub failure: Option<usize>,
}

#[derive(Default)]
pub struct Side {
    pub name: String,
    pub(super) instance: Instance,
    pub(super) is_aws: bool,
    pub(super) expectations: Vec<Expectation>,
    pub(super) clock: Clock,
    pub(super) booted: Option<Duration>,
    namespace: Namespace,
    /// Otherwise `name` is its file's.
    is_named: bool,
    is_excerpt: bool,
    pub(super) coverage: Coverage,
    /// By client and server: of a request that came in, and then of its reply.
    paths: HashMap<(IpAddr, SocketAddr), Vec<Hop>>,
    pub(super) arrivals: Vec<Arrival>,
    pub(super) departures: Vec<(RequestId, Time)>,
    pub(super) failures: Vec<Failure>,
    /// The slow requests that it has served, by their connection and their answer.
    pub(super) served: HashMap<(u32, u32), Served>,
    /// A daemon sees of those only their drops.
    sees_arrivals: bool,
    /// Findings that were kept back. Each comes again with its connection.
    awaited: usize,
}

impl Side {
    /// `name` is for a recording that has none.
    pub fn new(Header { settings, ready, is_excerpt, .. }: &Header, name: &str) -> Self {
        let has = |hook: &str| ready.hooks.iter().any(|known| known.name == hook && known.available);
        Self {
            name: ready.node.name.clone().unwrap_or_else(|| name.to_owned()),
            instance: settings.instance.clone(),
            is_aws: settings.instance.id.is_some() || ready.node.cloud == Some(probe_model::node::Cloud::Aws),
            expectations: settings.expectations.clone(),
            clock: ready.clock.clone(),
            namespace: settings.namespace,
            is_named: ready.node.name.is_some(),
            is_excerpt: *is_excerpt,
            coverage: Coverage::new(settings.timeout),
            sees_arrivals: settings.mode != Mode::Daemon
                && settings.pod.is_none()
                && has("uplink_filter")
                && has("net_dev_queue"),
            ..Self::default()
        }
    }

    pub fn hear(&mut self, input: &Input) {
        self.coverage.hear(input);
        match input {
            Input::Booted(booted) => self.booted = Some(*booted),
            Input::Crossed { at, is_inbound, crossing } => {
                self.note_crossing(*at, *is_inbound, crossing.clone(), None)
            }
            _ => {}
        }
    }

    fn note_crossing(&mut self, at: Time, is_inbound: bool, crossing: Crossing, failure: Option<usize>) {
        if !is_inbound {
            self.departures.extend((self.departures.len() < MAX_DEPARTURES).then_some((crossing.id, at)));
        } else if self.arrivals.len() < MAX_ARRIVALS {
            self.arrivals.push(Arrival { at, crossing, failure });
        } else {
            self.coverage.note_gap(at, at);
        }
    }

    /// Says whether it has kept the effect, which the join then gives back.
    pub fn take(&mut self, effect: &Effect) -> bool {
        match effect {
            Effect::Lost(_) => {
                self.coverage.note_gap(self.coverage.now, self.coverage.now + LOSS_NOTICED_WITHIN)
            }
            // One that came in and worked is its own node's to count.
            Effect::Total(kind, _) => return kind.is_inbound,
            Effect::Served(served) if self.served.len() < MAX_KEPT => {
                _ = self.served.insert((served.first_seq, served.answer_seq), (**served).clone())
            }
            // It has no connection of its own.
            Effect::Finding { finding, .. } if finding.diagnosis.timed.is_some() => {}
            Effect::Finding { finding, .. }
                if finding.address.is_some() && self.failures.len() + self.awaited < MAX_KEPT =>
            {
                self.awaited += 1;
                return true;
            }
            Effect::Connection(connection) => return self.take_connection(connection),
            _ => {}
        }
        false
    }

    fn take_connection(&mut self, connection: &Connection) -> bool {
        let mut connection = connection.clone();
        let finding = connection
            .passage
            .as_mut()
            .and_then(|passage| passage.finding.take())
            .filter(|_| self.awaited > 0);
        self.awaited -= usize::from(finding.is_some());
        let is_kept = finding.is_some()
            || (connection.outcome == Outcome::Undiagnosed && self.failures.len() < MAX_KEPT);
        if let Some((passage, crossing)) =
            connection.passage.as_ref().and_then(|passage| Some((passage, passage.crossing.clone()?)))
        {
            if connection.client.is_remote && crossing.sent_by.is_some() && self.paths.len() < MAX_KEPT {
                let path = || [&passage.request_path[..], &passage.reply_path].concat();
                self.paths
                    .entry((crossing.tuple.source.ip(), crossing.tuple.destination))
                    .or_insert_with(path);
            }
            self.note_crossing(
                passage.started,
                connection.client.is_remote,
                crossing,
                is_kept.then_some(self.failures.len()),
            );
        }
        let is_taken = is_kept || connection.client.is_remote;
        self.failures.extend(is_kept.then_some(Failure { finding, connection }));
        is_taken
    }

    pub fn time_of_day(&self, at: Time) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(self.booted?.saturating_add(at.since(Time(0))))
    }

    /// Whether a request for `address` would have been seen at any time of `span`.
    pub(super) fn watched(&self, address: SocketAddr, span: (Time, Time)) -> bool {
        self.sees_arrivals && self.coverage.has(address, span)
    }

    /// That of a request like this one, and of its reply.
    pub(super) fn path_of(&self, Arrival { crossing, .. }: &Arrival) -> Vec<Hop> {
        self.paths.get(&(crossing.tuple.source.ip(), crossing.tuple.destination)).cloned().unwrap_or_default()
    }

    /// Many machines are called `localhost`, so a name is enough only for a daemon's folder, which outlasts reboots.
    pub(super) fn is_of_the_node_of(&self, other: &Self) -> bool {
        let is_same_boot = match (&self.clock.boot_id, &other.clock.boot_id) {
            (None, None) => self.coverage.first.is_some() && self.coverage.first == other.coverage.first,
            (one, other) => one == other,
        };
        (self.namespace, self.own_name(), &self.instance.id)
            == (other.namespace, other.own_name(), &other.instance.id)
            && (is_same_boot || (self.is_excerpt && other.is_excerpt && self.is_named))
    }

    pub(super) fn own_name(&self) -> Option<&str> {
        self.is_named.then_some(&self.name)
    }

    /// For two recordings of one node.
    pub fn overlaps(&self, other: &Self) -> bool {
        let begins_before_the_end = |one: &Self, other: &Self| one.coverage.first <= Some(other.coverage.now);
        self.clock.boot_id == other.clock.boot_id
            && begins_before_the_end(self, other)
            && begins_before_the_end(other, self)
    }
}
