//! A failure is shown while its client may still be waiting. This keeps it open until the last outcome is known.
//!
//! A loss that was seen counts at once, and a late answer only makes its request `slow`. Mere silence is announced,
//! and counts only when the client gives up: a late answer withdraws it.

use std::time::Duration;

use probe_model::{
    diagnosis::{Confidence, Diagnosis},
    event::{Fate, Protocol, Stored},
    exchange::{Effect, LONGEST_DNS_WAIT, Mode},
    finding::{Finding, Outcome},
    lookup::SocketsOn,
    time::Time,
    words::Cause,
};

use super::{
    Engine,
    flow::{Flow, Loss, REFUSED, SERVFAIL},
    review::SETTLE,
    shown::Status,
    stream::Acknowledged,
    table::FlowId,
};
use crate::history::Symptom;

/// A stalled socket tries for a quarter of an hour, which is too long to keep an alert back.
const LONGEST_TCP_WAIT: Duration = Duration::from_secs(30);
/// The kernel's sweep may tell of a late answer this much later.
const SWEEP_MARGIN: Duration = Duration::from_millis(500);
const MAX_OPEN_FAILURES: usize = 1024;

/// What would show that the client got somewhere after all.
#[derive(Clone, Copy, Debug)]
enum Awaited {
    Retransmission,
    /// Whether any packet of a reply had been seen.
    FirstReply(bool),
    Answer,
    Progress(Acknowledged),
}

#[derive(Clone, Debug)]
pub struct OpenFailure {
    /// `None` if it is undiagnosed.
    finding: Option<Finding>,
    awaited: Awaited,
    since: Time,
    deadline: Time,
    is_counted: bool,
    /// It is the one that was printed, and not a repeat.
    is_first: bool,
}

impl Awaited {
    /// `None` if the client waits no longer.
    fn of(flow: &Flow, symptom: &Symptom) -> Option<Self> {
        if flow.closed.is_some() || flow.rejection.is_some() || flow.history.process.is_check {
            return None;
        }
        match (&flow.loss, symptom) {
            // A query that is sent again is another flow.
            (Some(loss), _) => (flow.history.protocol == Protocol::Tcp && !loss.is_recovered())
                .then_some(Self::Retransmission),
            (_, Symptom::Silence) => Some(Self::FirstReply(has_reply(flow))),
            (_, Symptom::Mute | Symptom::Fragmentary) => Some(Self::Answer),
            (_, Symptom::Gap(_) | Symptom::Unacknowledged { .. } | Symptom::Dropped(..)) => {
                Some(Self::Progress(flow.stream.acknowledged()))
            }
            _ => None,
        }
    }

    fn has_come(self, flow: &Flow) -> bool {
        let history = &flow.history;
        match self {
            Self::Retransmission => flow.loss.as_ref().is_none_or(Loss::is_recovered),
            Self::FirstReply(_) => history.established.or(history.answered).is_some(),
            Self::Answer => history.answered.is_some(),
            Self::Progress(before) => flow.stream.has_moved_since(before),
        }
    }

    /// Whether the silence has ended, though maybe in another failure.
    fn is_over(self, flow: &Flow) -> bool {
        let has_replied = match self {
            Self::FirstReply(had_reply) => !had_reply && has_reply(flow),
            Self::Answer => flow.history.protocol == Protocol::Tcp && flow.replied.is_some(),
            _ => false,
        };
        self.has_come(flow)
            || (has_replied && (flow.closed.is_none() || flow.history.protocol == Protocol::Udp))
    }
}

fn has_reply(flow: &Flow) -> bool {
    flow.history.replies().next().is_some()
        || flow.loss.as_ref().is_some_and(|loss| loss.sighting.packet.reply)
        || matches!(flow.rejection, Some((_, Symptom::DnsError(_))))
}

/// Whether it holds even if an answer comes.
fn is_proven(flow: &Flow, diagnosis: &Diagnosis) -> bool {
    let has_culprit = diagnosis.confidence == Confidence::Observed && diagnosis.trail.culprit.is_some();
    flow.loss.is_some()
        || flow.minor_loss.is_some()
        || (has_culprit && diagnosis.cause() != Cause::ServerSilent)
}

fn outcome_of(finding: Option<&Finding>, has_recovered: bool) -> Outcome {
    match finding {
        None => Outcome::Undiagnosed,
        Some(finding) if finding.expected => Outcome::Expected,
        Some(finding) if finding.diagnosis.recovered || has_recovered => Outcome::Slow,
        Some(_) => Outcome::Failed,
    }
}

impl Engine {
    /// The flow has failed so far. Without a finding it is undiagnosed.
    pub(super) fn fail(&mut self, id: FlowId, symptom: &Symptom, finding: Option<Finding>) {
        let Some(flow) = self.flows.peek(id) else { return };
        let awaited = Awaited::of(flow, symptom).filter(|_| !self.finishing);
        let deadline = match flow.history.protocol == Protocol::Tcp && !flow.history.has_far_client() {
            true => self.now + LONGEST_TCP_WAIT,
            false => flow.history.started + LONGEST_DNS_WAIT + SWEEP_MARGIN,
        };
        let is_counted =
            awaited.is_none() || finding.as_ref().is_some_and(|finding| is_proven(flow, &finding.diagnosis));
        let is_first = match &finding {
            Some(finding) if is_counted => self.count_finding(finding),
            Some(finding) => self.announce(finding),
            None => false,
        };
        let Some(awaited) = awaited else {
            return self.conclude(id, outcome_of(finding.as_ref(), false), finding);
        };
        let failure = OpenFailure { finding, awaited, since: self.now, deadline, is_counted, is_first };
        self.flows.get(id).into_iter().for_each(|flow| flow.failure = Some(Box::new(failure.clone())));
        self.open_failures.insert((deadline, id));
        if self.open_failures.len() > MAX_OPEN_FAILURES
            && let Some((_, oldest)) = self.open_failures.pop_first()
        {
            self.settle(oldest);
        }
    }

    /// Says whether it is the first of its kind.
    pub(super) fn count_finding(&mut self, finding: &Finding) -> bool {
        let status = self.shown.status(finding.diagnosis.cause(), finding);
        self.shown.note(finding, Status::Counted, self.now);
        let (repeat, is_announced) = (status == Some(Status::Counted), status == Some(Status::Announced));
        self.effects.push(Effect::Finding { finding: Box::new(finding.clone()), repeat, is_announced });
        !repeat
    }

    /// Likewise. A server that is always slow is announced, and withdrawn, once.
    fn announce(&mut self, finding: &Finding) -> bool {
        let is_first = self.shown.status(finding.diagnosis.cause(), finding).is_none();
        if is_first {
            self.shown.note(finding, Status::Announced, self.now);
            self.effects.push(Effect::Announced(Box::new(finding.clone())));
        }
        is_first
    }

    fn take_failure(&mut self, id: FlowId) -> Option<OpenFailure> {
        let failure = *self.flows.get(id)?.failure.take()?;
        self.open_failures.remove(&(failure.deadline, id));
        Some(failure)
    }

    /// The failure is its last outcome. Says whether it had one.
    pub(super) fn settle(&mut self, id: FlowId) -> bool {
        let Some(OpenFailure { finding, is_counted, .. }) = self.take_failure(id) else { return false };
        finding.iter().filter(|_| !is_counted).for_each(|finding| _ = self.count_finding(finding));
        self.conclude(id, outcome_of(finding.as_ref(), false), finding);
        true
    }

    pub(super) fn wake_overdue(&mut self) {
        let overdue = self.open_failures.iter().take_while(|(deadline, _)| *deadline <= self.now);
        self.flows.awake.extend(overdue.map(|(_, id)| *id));
    }

    /// Says whether that was all. If not, the flow has no open failure and is to be reviewed.
    pub(super) fn follow_up(&mut self, id: FlowId) -> bool {
        let Some((flow, failure)) =
            self.flows.peek(id).and_then(|flow| Some((flow, flow.failure.as_deref()?)))
        else {
            return false;
        };
        let has_ended = self.finishing || self.now >= failure.deadline;
        // A datagram is seen to be delivered a moment before it is found to have no socket.
        if !has_ended && self.now.since(flow.last_seen) < SETTLE {
            return true;
        }
        if failure.is_counted && failure.awaited.has_come(flow) {
            let (at, is_first) = (flow.last_seen, failure.is_first);
            let finding = self.take_failure(id).and_then(|failure| failure.finding);
            finding.iter().filter(|_| is_first).for_each(|finding| self.say_answered(id, finding, at, false));
            self.conclude(id, outcome_of(finding.as_ref(), true), finding);
        } else if !failure.is_counted && failure.awaited.is_over(flow) {
            self.withdraw(id, flow.last_seen);
            return false;
        } else if has_ended || flow.closed.is_some() {
            self.settle(id);
        } else {
            self.look_for_the_client(id);
        }
        true
    }

    fn withdraw(&mut self, id: FlowId, answered: Time) {
        let finding = self.take_failure(id).and_then(|failure| failure.finding);
        self.flows.get(id).into_iter().for_each(|flow| flow.case = None);
        if let Some(finding) = finding
            && self.shown.status(finding.diagnosis.cause(), &finding) == Some(Status::Announced)
        {
            self.shown.note(&finding, Status::Withdrawn, self.now);
            self.say_answered(id, &finding, answered, true);
        }
    }

    fn say_answered(&mut self, id: FlowId, finding: &Finding, at: Time, is_withdrawn: bool) {
        let Some(flow) = self.flows.peek(id) else { return };
        let after = at.since(flow.waiting_since.unwrap_or(flow.history.started));
        self.effects.push(Effect::Answered { finding: Box::new(finding.clone()), after, is_withdrawn });
    }

    /// No event tells that a UDP socket has closed, and the daemon's alerts should not wait for a client that has gone.
    fn look_for_the_client(&mut self, id: FlowId) {
        let Some((history, failure)) =
            self.flows.peek(id).and_then(|flow| Some((&flow.history, flow.failure.as_ref()?)))
        else {
            return;
        };
        let is_worth_a_look =
            self.settings.mode == Mode::Daemon && history.protocol == Protocol::Udp && failure.is_first;
        let question = SocketsOn {
            namespace: history.place().namespace,
            protocol: history.protocol,
            port: history.tuple.source.port(),
        };
        match is_worth_a_look.then(|| self.facts.get(question, failure.since)) {
            Some(Ok(sockets)) if sockets.is_none_or(Vec::is_empty) => _ = self.settle(id),
            Some(Err(pending)) if self.facts.first_failure(&pending, failure.since).is_none() => {
                self.ask(pending)
            }
            _ => _ = self.flows.awake.remove(&id),
        }
    }

    /// One flow may stand for several queries that were only counted in the kernel, with their answers.
    pub(super) fn take_late_answer(&mut self, at: Time, stored: &Stored) {
        let is_alike = |flow: &Flow| {
            let history = &flow.history;
            (history.protocol, history.tuple.source.ip(), history.tuple.destination)
                == (Protocol::Udp, stored.tuple.source.ip(), stored.tuple.destination)
                && flow.loss.is_none()
                && (flow.dns_id == stored.packet.dns_id() || flow.is_batch)
        };
        let open = self.open_failures.iter().map(|(_, id)| *id).chain(self.flows.awake.iter().copied());
        let nearest = open
            .filter_map(|id| {
                Some((id, self.flows.peek(id).filter(|flow| is_alike(flow) && flow.history.started >= at)?))
            })
            .min_by_key(|(_, flow)| flow.history.started)
            .map(|(id, _)| id);
        let Some((id, flow)) = nearest.and_then(|id| Some((id, self.flows.get(id)?))) else { return };
        self.last_flow = Some(id);
        match stored.fate {
            Fate::Answered(rcode @ (SERVFAIL | REFUSED)) => {
                (flow.rejection, flow.last_seen) = (Some((self.now, Symptom::DnsError(rcode))), self.now);
                self.flows.awake.insert(id);
            }
            _ if flow.count > 1 => flow.count -= 1,
            _ => {
                self.withdraw(id, self.now);
                self.flows.finish(id);
            }
        }
    }
}
