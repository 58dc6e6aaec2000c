//! Paces the requests, and pairs each with the tracer's verdict.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    thread,
    time::Duration,
};

use probe_ebpf::CHECK_THREAD;
use probe_linux::kernel;
use probe_model::{
    event::{Namespace, Tuple},
    exchange::{Effect, Input},
    finding::{CheckResult, Outcome},
    host::Reply,
    node::Cloud,
    target::{Dialect, TargetName},
    text::{counted, listed},
    words::Cause,
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep_until},
};

use super::task::{Ending, MAX_ENDPOINTS, Request, Stage, Task};

/// A token request is about five packets each way, so this is a quarter of what AWS allows link-local
/// services.
const LINK_LOCAL_GAP: Duration = Duration::from_millis(20);
/// Azure's metadata service allows a machine five requests a second.
const AZURE_GAP: Duration = Duration::from_millis(400);
/// MySQL blocks a host after 100 connections in a row that say nothing, and masqueraded pods are one host.
const MOST_SILENT_CONNECTIONS: usize = 8;
/// A proxy connects onward only for a whole connection, so more of those are made.
const MOST_PROXIED_CONNECTIONS: usize = 32;
const GAP: Duration = Duration::from_millis(2);
const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// The most requests under way at once. Each has a thread.
const MAX_IN_FLIGHT: usize = 512;

type Ended = (usize, io::Result<Ending>);

pub struct Round {
    pub(super) tasks: Vec<Task>,
    timeout: Duration,
    traced: bool,
    cloud: Option<Cloud>,
    /// The metadata service is not AWS's.
    is_foreign: bool,
    /// How many connections each plain TCP target has had, through proxies or not.
    connections: BTreeMap<(TargetName, bool), usize>,
    host_token_ttl: Option<u8>,
    /// When the next ordinary request may go, and when the next link-local one.
    next_turn: [Instant; 2],
    endings: (UnboundedSender<Ended>, UnboundedReceiver<Ended>),
    /// Findings about other connections, such as a sidecar's onward leg.
    onward: Vec<(Namespace, TargetName, Cause, bool)>,
    /// The endpoints that are at fault themselves. Every client then meets them, so that none is named by chance.
    failing: BTreeSet<SocketAddr>,
}

impl Round {
    pub fn start(mut tasks: Vec<Task>, timeout: Duration, traced: bool, cloud: Option<Cloud>) -> Self {
        // Only the tracer sees which endpoint a request met, and a proxy picks its own.
        tasks
            .iter_mut()
            .filter(|task| {
                !traced || task.is_look_up() || task.target.proxied_in.contains(&task.asker.place.namespace)
            })
            .for_each(|task| task.target.endpoints.clear());
        let (host_token_ttl, onward, failing) = Default::default();
        Self {
            tasks,
            timeout,
            traced,
            cloud,
            is_foreign: false,
            connections: BTreeMap::new(),
            host_token_ttl,
            next_turn: [Instant::now(); 2],
            endings: unbounded_channel(),
            onward,
            failing,
        }
    }

    pub fn is_over(&self) -> bool {
        self.tasks.iter().rev().all(|task| task.is_over(&self.failing))
    }

    pub fn has_look_ups(&self) -> bool {
        self.tasks.first().is_some_and(Task::is_look_up)
    }

    pub fn progress(&self) -> String {
        let done = self.tasks.iter().filter(|task| task.is_over(&self.failing)).count();
        format!("checking: {done} of {} requests done", self.tasks.len())
    }

    fn as_input(&self, index: usize, reply: &Reply) -> Option<Input> {
        let Task { asker, target, .. } = &self.tasks[index];
        let tuple =
            Tuple { source: (asker.address_for(target.address)?, 0).into(), destination: target.address };
        let reply = Reply { host_token_ttl: self.host_token_ttl, ..reply.clone() };
        Some(Input::Attempt { at: kernel::now(), namespace: asker.place.namespace, tuple, reply })
    }

    /// Waits until a request may go or one has ended, and gives what the engine should know.
    pub async fn wait(&mut self) -> Option<Input> {
        if let Some(index) = self.tasks.iter().position(Task::was_refused_unseen) {
            let task = &mut self.tasks[index];
            (task.verdict, task.judged, task.explained_to_engine) = (None, task.sent - 1, true);
            return self.as_input(index, &self.tasks[index].ending.as_ref()?.reply);
        }
        let turn = self
            .next_up()
            .map_or(Instant::now() + LOOK_AGAIN, |(turn, _)| turn.max(Instant::now() + GAP / 2));
        tokio::select! {
            Some((index, result)) = self.endings.1.recv() => self.take_ending(index, result),
            () = sleep_until(turn) => None,
        }
    }

    fn next_up(&self) -> Option<(Instant, usize)> {
        let in_flight: usize = self.tasks.iter().map(|task| task.sent - task.ended).sum();
        let first_in = |rate_class| {
            self.tasks.iter().position(|task| task.rate_class() == rate_class && task.may_send(&self.failing))
        };
        let rate_classes = [0, 1].into_iter().filter(|_| in_flight < MAX_IN_FLIGHT);
        rate_classes.filter_map(|rate_class| Some((self.next_turn[rate_class], first_in(rate_class)?))).min()
    }

    /// Starts the next request if it is due, and the tracer has room for it.
    pub fn launch(&mut self, has_room: impl FnOnce() -> bool) {
        let now = Instant::now();
        let Some((_, index)) = self.next_up().filter(|(turn, _)| *turn <= now && has_room()) else { return };
        let task = &mut self.tasks[index];
        // Timers round up, which must not add up. Only a late start moves the schedule.
        let (rate_class, gap) = (task.rate_class(), [GAP, LINK_LOCAL_GAP][task.rate_class()]);
        let may_be_azure = self.cloud.map_or(self.is_foreign, |cloud| cloud == Cloud::Azure);
        let gap = if may_be_azure && task.target.is_metadata() { AZURE_GAP } else { gap };
        self.next_turn[rate_class] = (self.next_turn[rate_class] + gap).max(now + gap / 2);
        let (asker, target, mut request) = (task.asker.clone(), task.target.clone(), task.next_request());
        if target.dialect == Dialect::Tcp && target.name.built_in().is_none() {
            let may_meet_proxy = task.may_meet_proxy();
            let connections = self.connections.entry((target.name.clone(), may_meet_proxy)).or_default();
            *connections += 1;
            match may_meet_proxy {
                true if *connections <= MOST_PROXIED_CONNECTIONS => request = Request::Hold,
                false if *connections <= MOST_SILENT_CONNECTIONS => {}
                _ => request = Request::Knock,
            }
        }
        let (timeout, endings) = (self.timeout, self.endings.0.clone());
        let sniff = !self.traced && asker.place.is_node() && target.is_metadata();
        // The tracer tells these requests by our process and the thread's name.
        let thread = thread::Builder::new()
            .name(CHECK_THREAD.to_owned())
            .spawn(move || _ = endings.send((index, request.make(&asker, &target, timeout, sniff))));
        match thread {
            Ok(_) => (task.sent, task.last_activity) = (task.sent + 1, now),
            Err(error) => task.stage = Stage::Skipped(error.to_string()),
        }
    }

    fn take_ending(&mut self, index: usize, result: io::Result<Ending>) -> Option<Input> {
        let task = &mut self.tasks[index];
        (task.ended, task.last_activity) = (task.ended + 1, Instant::now());
        let ending = result.map_err(|error| task.stage = Stage::Skipped(error.to_string())).ok()?;
        let reply = ending.reply.clone();
        self.is_foreign |= reply.foreign;
        match &mut task.ending {
            Some(known) if known.reply.error.is_some() || reply.error.is_none() => {
                known.tcp_error = known.tcp_error.take().or(ending.tcp_error);
            }
            first => *first = Some(ending),
        }
        if task.asker.place.is_node() && reply.connected {
            self.release(index, true);
        }
        if self.traced {
            return reply.foreign.then_some(Input::ForeignMetadata);
        }
        self.host_token_ttl = self.host_token_ttl.or(reply.host_token_ttl);
        self.as_input(index, &reply)
    }

    /// Lets the pods ask the default address that the host has tried, or drops their requests.
    fn release(&mut self, index: usize, offered: bool) {
        let address = self.tasks[index].target.address;
        for task in
            self.tasks.iter_mut().filter(|task| task.target.address == address && task.stage == Stage::Held)
        {
            task.stage = if offered { Stage::Active } else { Stage::Skipped(String::new()) };
        }
    }

    pub fn observe(&mut self, effect: &Effect) {
        use Cause::*;
        let Effect::Connection(connection) = effect else { return };
        let key = (connection.client.namespace, connection.address);
        if !connection.by_check {
            let finding = connection.cause.map(|cause| {
                (key.0, connection.target.clone(), cause, connection.outcome == Outcome::Expected)
            });
            let mut is_asked = false;
            for task in
                self.tasks.iter_mut().filter(|task| (task.asker.place.namespace, task.target.address) == key)
            {
                is_asked = true;
                if !matches!(connection.outcome, Outcome::Proxied | Outcome::Abandoned) {
                    let worked = matches!(connection.outcome, Outcome::Ok | Outcome::Slow);
                    task.onward_worked = Some(worked && task.onward_worked != Some(false));
                }
            }
            return self.onward.extend(finding.filter(|finding| is_asked && !self.onward.contains(finding)));
        }
        if let Some(EndpointDead | ConnectionRefused | DnsServerError | ServerSilent | ServiceRulesStale) =
            connection.cause
        {
            self.failing.insert(connection.endpoint);
        }
        for index in 0..self.tasks.len() {
            let task = &mut self.tasks[index];
            if (task.asker.place.namespace, task.target.address) == key && task.sent > 0 {
                task.take_verdict(connection);
                if connection.client.host_network {
                    self.release(index, connection.outcome != Outcome::NotOffered);
                }
            }
        }
    }

    pub fn results(&self) -> Vec<CheckResult> {
        self.tasks.iter().filter_map(|task| self.result(task)).collect()
    }

    pub(super) fn result(&self, task: &Task) -> Option<CheckResult> {
        let Task { asker, target, verdict, ending, .. } = task;
        if task.sent == 0 || task.stage != Stage::Active {
            return None;
        }
        let error = ending.as_ref().map_or(Some("no answer".to_owned()), |ending| ending.reply.error.clone());
        let onward = self
            .onward
            .iter()
            .find(|(namespace, name, ..)| *namespace == asker.place.namespace && *name == target.name);
        let is_proxied =
            verdict.as_ref().map_or(task.may_meet_proxy(), |verdict| verdict.outcome == Outcome::Proxied);
        let is_up_to_proxy = is_proxied && target.dialect == Dialect::Tcp && task.onward_worked != Some(true);
        let (outcome, cause) =
            match (verdict.as_ref().map(|verdict| (verdict.outcome, verdict.cause)), &error, onward) {
                (Some(judged @ ((_, Some(_)) | (Outcome::NotOffered, _))), ..) => judged,
                (_, None, _) if !is_up_to_proxy => (Outcome::Ok, None),
                (_, None, None) if task.onward_worked.is_none() => (Outcome::Proxied, None),
                (_, _, Some((.., cause, expected))) => {
                    (if *expected { Outcome::Expected } else { Outcome::Failed }, Some(*cause))
                }
                _ if asker.has_vanished() || ending.is_none() => (Outcome::Abandoned, None),
                _ => (Outcome::Undiagnosed, None),
            };
        let ip = verdict.as_ref().map(|verdict| verdict.client.ip).or(asker.address_for(target.address))?;
        Some(CheckResult {
            client: asker.client(ip),
            target: target.name.clone(),
            address: Some(target.address),
            outcome,
            cause,
            error,
        })
    }

    /// The requests that could not be made, although their pods are there.
    pub fn unasked(&self) -> impl Iterator<Item = String> {
        self.tasks.iter().filter_map(|Task { asker, target, stage, .. }| match stage {
            Stage::Skipped(why) if !why.is_empty() && !asker.has_vanished() => {
                Some(format!("{} could not ask: {why}.", asker.client(asker.address_for(target.address)?)))
            }
            _ => None,
        })
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = Vec::new();
        for note in self.tasks.iter().filter_map(|task| self.note_on(task)) {
            notes.extend((!notes.contains(&note)).then_some(note));
        }
        let without_tcp: Vec<_> = self
            .tasks
            .iter()
            .filter_map(|task| Some((task, task.ending.as_ref()?.tcp_error.as_ref()?)))
            .collect();
        for address in BTreeSet::from_iter(without_tcp.iter().map(|(task, _)| task.target.address)) {
            let own: Vec<_> = without_tcp.iter().filter(|(task, _)| task.target.address == address).collect();
            let clients: Vec<_> = own
                .iter()
                .filter_map(|(task, _)| Some(task.asker.client(task.asker.address_for(address)?)))
                .collect();
            notes.push(format!(
                "{} answers over UDP but not over TCP ({}) for {}. Answers that are too large for UDP will fail. \
                 `probe check --dns none --target {address}` says why.",
                own[0].0.target, own[0].1, listed(&clients)
            ));
        }
        notes
    }

    fn note_on(&self, task: &Task) -> Option<String> {
        let (client, target) =
            (task.asker.client(task.asker.address_for(task.target.address)?), &task.target);
        let is_met = |endpoint: &&SocketAddr| self.tasks.iter().any(|other| other.met.contains(endpoint));
        Some(match (&task.stage, self.result(task)) {
            (Stage::Skipped(why), _) if why.is_empty() || !task.asker.has_vanished() => return None,
            (Stage::Skipped(why), _) => format!("{client} was skipped: {why}."),
            (_, None) => "The check was interrupted, so some requests were not made.".to_owned(),
            (_, Some(CheckResult { outcome: Outcome::Abandoned, .. })) if task.asker.has_vanished() => {
                format!("{client} went away during the check, and was skipped.")
            }
            (_, Some(CheckResult { outcome: Outcome::Undiagnosed, error: Some(error), .. })) => {
                format!("{client} -> {target}: {error}. Too little was seen to say why.")
            }
            (_, Some(CheckResult { outcome: Outcome::Proxied, .. })) => format!(
                "{client} -> {target}: a proxy in the pod took the connection, and was not seen to connect onward. It may \
                 wait for a request first, or use a connection that it has. `probe trace` judges the pod's own requests."
            ),
            (_, Some(CheckResult { outcome: Outcome::Ok, .. }))
                if task.is_scout && target.endpoints.len() > 1 =>
            {
                let unmet: Vec<_> = task.unmet().filter(|endpoint| !is_met(endpoint)).collect();
                (!unmet.is_empty()).then(|| format!(
                    "The node sent no request for {target} to {} of its {}: {}. Session affinity does that, and so may \
                     having over {MAX_ENDPOINTS}.",
                    unmet.len(), counted(target.endpoints.len(), "endpoint"), listed(&unmet)
                ))?
            }
            _ => return None,
        })
    }
}
