//! What the join needs of one recording.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use probe_model::{
    exchange::{Effect, Input, Mode},
    expectation::Expectation,
    finding::{Connection, Finding, Outcome},
    node::Instance,
    passage::{Crossing, Passage, RequestId},
    path::Hop,
    recording::{Clock, Header},
    time::Time,
};

/// A few suffice to compare two clocks.
const MAX_DEPARTURES: usize = 256;
/// Of each kind, for one recording. Past that it counts as having lost events.
const MAX_KEPT: usize = 20_000;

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
    /// Of the request and then of its reply.
    pub path: Vec<Hop>,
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
    /// From when to when each was watched for requests that come in.
    pub(super) served: BTreeMap<SocketAddr, (Time, Option<Time>)>,
    pub(super) arrivals: Vec<Arrival>,
    pub(super) departures: Vec<(RequestId, Time)>,
    pub(super) failures: Vec<Failure>,
    /// A daemon sees of those only their drops.
    sees_arrivals: bool,
    now: Time,
    last_loss: Option<Time>,
    /// Findings that were kept back. Each comes again with its connection.
    awaited: usize,
}

impl Side {
    /// `name` is for a recording that has none.
    pub fn new(Header { settings, ready, .. }: &Header, name: &str) -> Self {
        let has = |hook: &str| ready.hooks.iter().any(|known| known.name == hook && known.available);
        Self {
            name: ready.node.name.clone().unwrap_or_else(|| name.to_owned()),
            instance: settings.instance.clone(),
            is_aws: settings.instance.id.is_some() || ready.node.cloud == Some(probe_model::node::Cloud::Aws),
            expectations: settings.expectations.clone(),
            clock: ready.clock.clone(),
            sees_arrivals: settings.mode != Mode::Daemon
                && settings.pod.is_none()
                && has("uplink_filter")
                && has("net_dev_queue"),
            ..Self::default()
        }
    }

    pub fn hear(&mut self, input: &Input) {
        match input {
            Input::Tick(at) | Input::Finish(at) => self.now = self.now.max(*at),
            Input::Booted(booted) => self.booted = Some(*booted),
            Input::LostOf { at, .. } => self.last_loss = Some(self.now.max(*at)),
            Input::Targets(targets) => {
                let served = || targets.iter().flat_map(|target| &target.served);
                for (_, (_, until)) in
                    self.served.iter_mut().filter(|(known, _)| !served().any(|address| address == *known))
                {
                    until.get_or_insert(self.now);
                }
                served().for_each(|address| _ = self.served.entry(*address).or_insert((self.now, None)));
            }
            _ => {}
        }
    }

    /// Says whether it has kept the effect, which the join then gives back.
    pub fn take(&mut self, effect: &Effect) -> bool {
        match effect {
            Effect::Lost(_) => self.last_loss = self.last_loss.max(Some(self.now)),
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
            if !connection.client.is_remote {
                self.departures.extend(
                    (self.departures.len() < MAX_DEPARTURES).then_some((crossing.id, passage.started)),
                );
            } else if self.arrivals.len() < MAX_KEPT {
                let path = [&passage.request_path[..], &passage.reply_path].concat();
                self.arrivals.push(Arrival {
                    at: passage.started,
                    crossing,
                    path,
                    failure: is_kept.then_some(self.failures.len()),
                });
            } else {
                self.last_loss = Some(self.now);
            }
        }
        // One that came in and worked is its own node's to count.
        let is_taken = is_kept || connection.client.is_remote;
        self.failures.extend(is_kept.then_some(Failure { finding, connection }));
        is_taken
    }

    pub fn time_of_day(&self, at: Time) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(self.booted?.saturating_add(at.since(Time(0))))
    }

    /// Whether a request for `address` would have been seen at any time of `span`; without one, of the whole run.
    pub(super) fn watched(&self, address: SocketAddr, span: Option<(Time, Time)>) -> bool {
        let Some((since, until)) = self.served.get(&address).filter(|_| self.sees_arrivals) else {
            return false;
        };
        match span {
            Some((first, last)) => {
                *since <= first && last <= until.unwrap_or(self.now) && self.last_loss < Some(first)
            }
            None => until.is_none() && self.last_loss.is_none(),
        }
    }
}
