//! Paces the requests, and pairs each with the tracer's verdict.

use std::{io, sync::Arc, thread, time::Duration};

use probe_ebpf::CHECK_THREAD;
use probe_linux::{
    kernel,
    node::namespaces,
    requests::{self, sniffer::Sniffer},
};
use probe_model::{
    event::{Namespace, Tuple},
    exchange::{Effect, Input},
    finding::{CheckResult, Connection, Outcome},
    host::Reply,
    target::{Target, TargetName, is_link_local},
    words::Cause,
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep_until},
};

use super::plan::{Asker, Plan};

/// A token request is about five packets each way, so this is a quarter of what AWS allows link-local
/// services.
const LINK_LOCAL_GAP: Duration = Duration::from_millis(20);
const GAP: Duration = Duration::from_millis(2);
/// The tracer holds a failure for 2.5 s, and then has its look-ups to do.
const WAIT_FOR_VERDICT: Duration = Duration::from_secs(4);

enum Stage {
    /// Its address is a default, and the host has yet to show that it exists here.
    Held,
    Queued,
    Sent,
    Ended(Instant, Reply),
    /// Its pod has gone, or it could not be started.
    Skipped(String),
}

struct Attempt {
    asker: Arc<Asker>,
    target: Target,
    /// What a resolver is asked for.
    name: String,
    stage: Stage,
    verdict: Option<Connection>,
    explained_to_engine: bool,
}

type Ending = (usize, io::Result<Reply>);

pub struct Round {
    attempts: Vec<Attempt>,
    timeout: Duration,
    traced: bool,
    host_token_ttl: Option<u8>,
    /// When the next ordinary request may go, and when the next link-local one.
    next_turn: [Instant; 2],
    endings: (UnboundedSender<Ending>, UnboundedReceiver<Ending>),
    /// Findings about other connections, such as a sidecar's onward leg.
    onward: Vec<(Namespace, TargetName, Cause, bool)>,
}

impl Attempt {
    fn lane(&self) -> usize {
        (self.target.is_metadata() || is_link_local(self.target.address.ip())).into()
    }

    fn as_input(&self, host_token_ttl: Option<u8>) -> Option<Input> {
        let Stage::Ended(_, reply) = &self.stage else { return None };
        let tuple = Tuple {
            source: (self.asker.address_for(self.target.address)?, 0).into(),
            destination: self.target.address,
        };
        let reply = Reply { host_token_ttl, ..reply.clone() };
        Some(Input::Attempt { at: kernel::now(), namespace: self.asker.place.namespace, tuple, reply })
    }

    /// The request was refused, and the tracer, which saw no status at an uplink, thinks that it worked.
    fn was_refused_unseen(&self) -> bool {
        matches!(&self.stage, Stage::Ended(_, reply) if reply.refusal.is_some())
            && self
                .verdict
                .as_ref()
                .is_some_and(|verdict| verdict.outcome == Outcome::Ok && verdict.exchange().is_none())
            && !self.explained_to_engine
    }

    fn is_over(&self) -> bool {
        match (&self.stage, self.verdict.as_ref().map(|verdict| verdict.outcome)) {
            _ if self.was_refused_unseen() => false,
            (Stage::Skipped(_), _) | (Stage::Ended(..), Some(Outcome::Ok)) => true,
            // The tracer knows why it fails, so there is no need to wait out its time-out.
            (_, Some(Outcome::Failed | Outcome::Expected | Outcome::NotOffered)) => true,
            (Stage::Ended(at, reply), verdict) => {
                at.elapsed() >= WAIT_FOR_VERDICT
                    || (verdict.is_some() && (reply.error.is_none() || verdict != Some(Outcome::Proxied)))
            }
            _ => false,
        }
    }
}

impl Round {
    pub fn start(plan: &Plan, targets: &[Target], timeout: Duration, traced: bool) -> Self {
        let host_left_out = !plan.askers.iter().any(|asker| asker.place.is_node());
        let scouting = targets
            .iter()
            .filter(|target| target.is_default() && host_left_out)
            .map(|target| (&plan.host, target));
        let pairs = scouting
            .chain(plan.askers.iter().flat_map(|asker| targets.iter().map(move |target| (asker, target))));
        let attempts = pairs.filter(|(asker, target)| asker.asks(target)).map(|(asker, target)| {
            let held = target.is_default() && !asker.place.is_node();
            Attempt {
                asker: asker.clone(),
                target: target.clone(),
                name: plan.name_for(asker, target),
                stage: if held { Stage::Held } else { Stage::Queued },
                verdict: None,
                explained_to_engine: false,
            }
        });
        let mut attempts: Vec<Attempt> = attempts.collect();
        attempts.retain(|attempt| !matches!(attempt.stage, Stage::Held) || plan.host.asks(&attempt.target));
        Self {
            attempts,
            timeout,
            traced,
            host_token_ttl: None,
            next_turn: [Instant::now(); 2],
            endings: unbounded_channel(),
            onward: Vec::new(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.attempts.iter().all(|attempt| attempt.is_over() && (!matches!(attempt.stage, Stage::Held)))
    }

    pub fn progress(&self) -> String {
        format!(
            "checking: {} of {} requests done",
            self.attempts.iter().filter(|attempt| attempt.is_over()).count(),
            self.attempts.len()
        )
    }

    /// Starts the next request or takes in one that has ended, and gives what the engine should know.
    pub async fn advance(&mut self) -> Option<Input> {
        if let Some(attempt) = self.attempts.iter_mut().find(|attempt| attempt.was_refused_unseen()) {
            (attempt.verdict, attempt.explained_to_engine) = (None, true);
            return attempt.as_input(None);
        }
        let queued =
            self.attempts.iter().enumerate().filter(|(_, attempt)| matches!(attempt.stage, Stage::Queued));
        let next = queued.map(|(index, attempt)| (self.next_turn[attempt.lane()], index)).min();
        tokio::select! {
            Some((index, result)) = self.endings.1.recv() => return self.take_ending(index, result),
            () = sleep_until(next.map_or(Instant::now() + WAIT_FOR_VERDICT / 40, |(turn, _)| turn)) => {}
        }
        self.launch(next?.1);
        None
    }

    fn launch(&mut self, index: usize) {
        let attempt = &mut self.attempts[index];
        let (lane, now) = (attempt.lane(), Instant::now());
        // Timers round up, which must not add up. Only a late start moves the schedule.
        let gap = [GAP, LINK_LOCAL_GAP][lane];
        self.next_turn[lane] = (self.next_turn[lane] + gap).max(now + gap / 2);
        let (asker, target, timeout, endings) =
            (attempt.asker.clone(), attempt.target.clone(), self.timeout, self.endings.0.clone());
        let sniff = !self.traced && asker.place.is_node() && target.is_metadata();
        let name = attempt.name.clone();
        // The tracer tells these requests by our process and the thread's name.
        let thread = thread::Builder::new()
            .name(CHECK_THREAD.to_owned())
            .spawn(move || _ = endings.send((index, ask(&asker, &target, &name, timeout, sniff))));
        attempt.stage = thread.map_or_else(|error| Stage::Skipped(error.to_string()), |_| Stage::Sent);
    }

    fn take_ending(&mut self, index: usize, result: io::Result<Reply>) -> Option<Input> {
        let reply = result.as_ref().ok().cloned().unwrap_or_default();
        let attempt = &mut self.attempts[index];
        attempt.stage = result.map_or_else(
            |error| Stage::Skipped(error.to_string()),
            |reply| Stage::Ended(Instant::now(), reply),
        );
        if attempt.asker.place.is_node() && reply.connected {
            self.release(index, true);
        }
        if self.traced {
            return reply.foreign.then_some(Input::ForeignMetadata);
        }
        self.host_token_ttl = self.host_token_ttl.or(reply.host_token_ttl);
        self.attempts[index].as_input(self.host_token_ttl)
    }

    /// Lets the pods ask the default address that the host has tried, or drops their requests.
    fn release(&mut self, index: usize, offered: bool) {
        let address = self.attempts[index].target.address;
        for attempt in self
            .attempts
            .iter_mut()
            .filter(|attempt| attempt.target.address == address && matches!(attempt.stage, Stage::Held))
        {
            attempt.stage = if offered { Stage::Queued } else { Stage::Skipped(String::new()) };
        }
    }

    pub fn observe(&mut self, effect: &Effect) {
        let Effect::Connection(connection) = effect else { return };
        let key = (connection.client.namespace, connection.address);
        let Some(index) = self
            .attempts
            .iter()
            .position(|attempt| (attempt.asker.place.namespace, attempt.target.address) == key)
        else {
            return;
        };
        if !connection.by_check {
            let finding = connection.cause.map(|cause| {
                (key.0, connection.target.clone(), cause, connection.outcome == Outcome::Expected)
            });
            self.onward.extend(finding.filter(|finding| !self.onward.contains(finding)));
        } else if !matches!(self.attempts[index].stage, Stage::Held | Stage::Queued) {
            self.attempts[index].verdict = Some((**connection).clone());
            if connection.client.host_network {
                self.release(index, connection.outcome != Outcome::NotOffered);
            }
        }
    }

    pub fn results(&self) -> Vec<CheckResult> {
        let tried =
            self.attempts.iter().filter(|attempt| matches!(attempt.stage, Stage::Sent | Stage::Ended(..)));
        tried.filter_map(|attempt| self.result(attempt)).collect()
    }

    fn result(&self, Attempt { asker, target, stage, verdict, .. }: &Attempt) -> Option<CheckResult> {
        let error = if let Stage::Ended(_, reply) = stage {
            reply.error.clone()
        } else {
            Some("no answer".to_owned())
        };
        let onward = self
            .onward
            .iter()
            .find(|(namespace, name, ..)| *namespace == asker.place.namespace && *name == target.name);
        let (outcome, cause) =
            match (verdict.as_ref().map(|verdict| (verdict.outcome, verdict.cause)), &error, onward) {
                (Some(judged @ ((_, Some(_)) | (Outcome::NotOffered, _))), ..) => judged,
                (_, None, _) => (Outcome::Ok, None),
                (_, _, Some((.., cause, expected))) => {
                    (if *expected { Outcome::Expected } else { Outcome::Failed }, Some(*cause))
                }
                _ if has_vanished(asker) || matches!(stage, Stage::Sent) => (Outcome::Abandoned, None),
                _ => (Outcome::Undiagnosed, None),
            };
        let ip = verdict.as_ref().map(|verdict| verdict.client.ip).or(asker.address_for(target.address))?;
        Some(CheckResult {
            client: asker.client(ip),
            target: target.name.clone(),
            address: target.address,
            outcome,
            cause,
            error,
        })
    }

    /// The requests that could not be made, although their pods are there.
    pub fn unasked(&self) -> impl Iterator<Item = String> {
        self.attempts.iter().filter_map(|Attempt { asker, target, stage, .. }| match stage {
            Stage::Skipped(why) if !why.is_empty() && !has_vanished(asker) => {
                Some(format!("{} could not ask: {why}.", asker.client(asker.address_for(target.address)?)))
            }
            _ => None,
        })
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = Vec::new();
        for attempt in &self.attempts {
            let Some(client) =
                attempt.asker.address_for(attempt.target.address).map(|ip| attempt.asker.client(ip))
            else {
                continue;
            };
            let note = match (&attempt.stage, self.result(attempt)) {
                (Stage::Held | Stage::Queued, _) => {
                    "The check was interrupted, so some requests were not made.".to_owned()
                }
                (Stage::Skipped(why), _) if why.is_empty() || !has_vanished(&attempt.asker) => continue,
                (_, Some(CheckResult { outcome: Outcome::Abandoned, .. }))
                    if has_vanished(&attempt.asker) =>
                {
                    format!("{client} went away during the check, and was skipped.")
                }
                (Stage::Skipped(why), _) => format!("{client} was skipped: {why}."),
                (_, Some(CheckResult { outcome: Outcome::Undiagnosed, error: Some(error), .. })) => {
                    format!("{client} -> {}: {error}. Too little was seen to say why.", attempt.target)
                }
                _ => continue,
            };
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        notes
    }
}

fn open(asker: &Asker) -> Option<io::Result<std::fs::File>> {
    (!asker.place.is_node()).then(|| asker.open().ok_or(io::Error::other("it has gone")))
}

fn has_vanished(asker: &Asker) -> bool {
    open(asker).is_some_and(|file| file.is_err())
}

fn ask(asker: &Asker, target: &Target, name: &str, timeout: Duration, sniff: bool) -> io::Result<Reply> {
    let send = || {
        let sniffer = sniff.then(|| Sniffer::start(target.address.ip()).ok()).flatten();
        let reply = requests::send(target.dialect, target.address, name, timeout);
        Ok(Reply { host_token_ttl: sniffer.and_then(|sniffer| sniffer.lowest_ttl()), ..reply })
    };
    open(asker).map_or_else(send, |file| namespaces::within(&file?, send))
}
