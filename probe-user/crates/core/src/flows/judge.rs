//! Takes flows from a symptom through a diagnosis to a finding.

use std::{
    mem::discriminant,
    time::{Duration, UNIX_EPOCH},
};

use probe_model::{
    diagnosis::Diagnosis,
    event::{Namespace, Protocol},
    exchange::{Effect, Mode},
    finding::{Connection, Finding, Outcome},
    lookup::Answer,
    node::Cloud,
    words::{Cause, Fault, fault, say},
};

use super::{
    Engine,
    cases::Progress,
    flow::{Flow, Loss, LossStage, Stage},
    review::{Clock, Review, review},
    table::FlowId,
};
use crate::{
    explain::{Inquiry, Verdict, path},
    facts::Pending,
    memory::client_key,
    story::{Story, Symptom},
};

/// How many ways of failing are told apart for one client, cause and address.
const MAX_VARIANTS: usize = 32;

impl Engine {
    pub(super) fn review_flows(&mut self) {
        let clock = Clock { now: self.now, timeout: self.settings.timeout, last_call: self.finishing };
        let mut due = Vec::new();
        // Those that worked come first, since they are evidence for those that did not.
        for id in self.flows.awake.clone() {
            let Some(flow) = self.flows.get(id) else { continue };
            if let Some(loss) = flow.loss.as_mut().filter(|loss| loss.stage == LossStage::MadeUp) {
                if self.memory.note_lone_loss(&flow.story, clock.now) {
                    loss.stage = LossStage::Overcome;
                } else {
                    (flow.loss, flow.case) = (None, None);
                    flow.slow_down();
                }
            }
            match review(flow, &clock) {
                Review::Working => self.rest(id),
                Review::Over(Outcome::Ok) => self.conclude_working(id),
                Review::Over(outcome) => self.conclude(id, outcome, None),
                Review::Waiting { .. } if clock.last_call => self.conclude(id, Outcome::Abandoned, None),
                Review::Waiting { suspicious: false } => {}
                Review::Waiting { suspicious: true } => self.lease.suspect(&flow.story, clock.now),
                Review::Ill { symptom, due: is_due } => {
                    flow.slow_down();
                    if matches!(symptom, Symptom::Silence) && flow.story.is_traced() {
                        self.memory.note_silence(&flow.story, clock.now);
                    }
                    if !is_due {
                        self.lease.suspect(&flow.story, clock.now);
                    }
                    // A drop is examined at once, while the node is still as it was.
                    if is_due || flow.loss.is_some() {
                        due.push((id, symptom, is_due));
                    }
                }
            }
        }
        for (id, symptom, _) in &due {
            self.assign_case(*id, symptom);
        }
        self.run_cases();
        for (id, symptom, _) in due.iter().filter(|(.., is_due)| *is_due) {
            self.publish(*id, symptom);
        }
    }

    fn assign_case(&mut self, id: FlowId, symptom: &Symptom) {
        let Some(flow) = self.flows.get(id) else { return };
        let case = flow.case.and_then(|case| self.cases.all.get(&case));
        // What was undecided may be decided by what has been seen since.
        let outgrown = case.is_none_or(|case| {
            let seen_more =
                (case.story.is_traced(), case.story.hops()) != (flow.story.is_traced(), flow.story.hops());
            discriminant(&case.symptom) != discriminant(symptom)
                || (seen_more && matches!(case.progress, Progress::Decided(Verdict::Undecided)))
        });
        if outgrown {
            flow.case = self.cases.join_or_open(&flow.story, symptom, self.now);
        }
    }

    pub(super) fn run_cases(&mut self) {
        let mut questions = Vec::new();
        for case in self.cases.all.values_mut().filter(|case| matches!(case.progress, Progress::Runnable)) {
            let inquiry = Inquiry {
                story: &case.story,
                settings: &self.settings,
                memory: &self.memory,
                facts: &self.facts,
                since: case.opened,
            };
            case.progress = match inquiry.diagnose(&case.symptom) {
                Ok(verdict) => Progress::Decided(verdict),
                Err(Pending(lookup)) if let Some(failure) = self.facts.failure(&lookup, case.opened) => {
                    Progress::Decided(match failure {
                        Answer::Unknown(reason) => {
                            self.effects.push(Effect::unread(&lookup, reason));
                            inquiry.despite(&case.symptom, &lookup, reason)
                        }
                        _ => Verdict::Undecided,
                    })
                }
                Err(Pending(lookup)) => {
                    questions.push(Pending(lookup.clone()));
                    Progress::Awaiting(lookup)
                }
            };
        }
        questions.into_iter().for_each(|question| self.ask(question));
    }

    fn publish(&mut self, id: FlowId, symptom: &Symptom) {
        let Some(flow) = self.flows.get(id) else { return };
        let verdict = match flow.case.and_then(|case| self.cases.all.get(&case)).map(|case| &case.progress) {
            Some(Progress::Decided(verdict)) => verdict.clone(),
            Some(_) => return,
            None => Verdict::Undecided,
        };
        match verdict {
            Verdict::Found(diagnosis) => self.report(id, symptom, diagnosis),
            Verdict::Harmless(outcome) => self.conclude(id, outcome, None),
            Verdict::Undecided => {
                if flow.story.is_traced() {
                    self.lease.explained(&flow.story, self.now);
                } else {
                    self.lease.missed(&flow.story, self.now);
                }
                self.conclude(id, Outcome::Undiagnosed, None);
            }
        }
    }

    fn report(&mut self, id: FlowId, symptom: &Symptom, mut diagnosis: Diagnosis) {
        let Some(flow) = self.flows.get(id) else { return };
        let (story, client) = (&flow.story, flow.story.client());
        let is_absent = matches!(
            diagnosis.cause(),
            Cause::NoRoute | Cause::NoReply | Cause::NeighbourUnresolved | Cause::ConnectionRefused
        );
        let is_promised = self.settings.node.cloud == Some(Cloud::Aws) && story.target.address.is_ipv4();
        if is_absent
            && !is_promised
            && story.target.is_default()
            && story.process.is_check
            && story.place.is_node()
        {
            return self.conclude(id, Outcome::NotOffered, None);
        }
        let key = |cause| {
            (
                cause,
                story.target.address,
                client.namespace,
                client.ip,
                client.pod.clone().filter(|_| client.host_network),
            )
        };
        let particulars = diagnosis.particulars();
        let is_reported = |cause| {
            self.reported
                .get(&key(cause))
                .is_some_and(|(_, known)| known.iter().any(|earlier| earlier.agree_with(&particulars)))
        };
        // A cause is never printed and then replaced.
        if let Fault::EndpointDead(dead) = &diagnosis.fault
            && is_reported(Cause::NoReply)
        {
            diagnosis.fault = fault::NoReply::new(dead.endpoint).into();
        }
        let repeat = is_reported(diagnosis.cause());
        let (cause, recovered) = (diagnosis.cause(), flow.loss.as_ref().is_some_and(Loss::is_recovered));
        if recovered {
            diagnosis = Diagnosis { recovered, ..diagnosis }.proof(say::got_through_later());
        }
        let mut known = self.reported.remove(&key(cause)).unwrap_or_default();
        let repeat = repeat || known.len() >= MAX_VARIANTS;
        known.extend((!repeat).then_some(particulars));
        self.reported.insert(key(cause), self.now, known);
        if story.is_traced() {
            self.lease.explained(story, self.now);
        } else {
            self.lease.explained_untraced(story, self.now);
        }
        let expected = self
            .settings
            .expectations
            .iter()
            .any(|expectation| expectation.covers(cause, &story.target.name, client.pod.as_deref()));
        let path =
            if repeat { Vec::new() } else { path::to_symptom(story, symptom, self.settings.namespace) };
        let failed_at = flow.loss.as_ref().map_or(flow.last_seen, |loss| loss.sighting.at);
        let finding = Finding {
            diagnosis,
            target: story.target.name.clone(),
            address: Some(story.target.address),
            client: Some(client),
            path,
            expected,
            time: self.booted.and_then(|booted| {
                UNIX_EPOCH.checked_add(booted.saturating_add(failed_at.since(Default::default())))
            }),
            node: self.settings.node.name.clone(),
        };
        self.effects.push(Effect::Finding { finding: Box::new(finding), repeat });
        let outcome = if expected {
            Outcome::Expected
        } else if recovered {
            Outcome::Slow
        } else {
            Outcome::Failed
        };
        self.conclude(id, outcome, Some(cause));
    }

    /// A flow that works stays in the table, since it may yet stall.
    fn rest(&mut self, id: FlowId) {
        self.flows.awake.remove(&id);
        let Some(flow) = self.flows.get(id) else { return };
        (flow.case, flow.minor_loss) = (None, None);
        if flow.story.protocol == Protocol::Udp || self.finishing {
            self.conclude_working(id);
        } else if flow.story.answered.is_some() {
            self.count_working(id);
        }
    }

    /// Untraced, an answer shows only at the close, and a watch may stay open for hours.
    pub(super) fn count_long_lived(&mut self) {
        const LONG: Duration = Duration::from_secs(30);
        let now = self.now;
        let lasting =
            |flow: &Flow| !flow.is_counted() && flow.story.established.is_some_and(|at| now.since(at) > LONG);
        let ids: Vec<FlowId> =
            self.flows.unfinished().filter(|(_, flow)| lasting(flow)).map(|(id, _)| id).collect();
        for id in ids {
            if !self.flows.awake.contains(&id) {
                self.count_working(id);
            }
        }
    }

    fn count_working(&mut self, id: FlowId) {
        let is_slow = self.flows.get(id).is_some_and(|flow| flow.stage == Stage::Slow);
        self.count(id, if is_slow { Outcome::Slow } else { Outcome::Ok }, None);
    }

    fn conclude_working(&mut self, id: FlowId) {
        self.count_working(id);
        self.flows.finish(id);
    }

    fn conclude(&mut self, id: FlowId, outcome: Outcome, cause: Option<Cause>) {
        self.count(id, outcome, cause);
        self.flows.finish(id);
    }

    fn count(&mut self, id: FlowId, outcome: Outcome, cause: Option<Cause>) {
        let Some(flow) = self.flows.get(id) else { return };
        let is_news = !flow.is_counted() || cause.is_some() || outcome == Outcome::Undiagnosed;
        if !flow.is_done() {
            flow.stage = Stage::Counted;
        }
        // The daemon sees DNS queries only now and then, which would make for a meaningless count.
        let is_sampled =
            self.settings.mode == Mode::Daemon && flow.story.protocol == Protocol::Udp && cause.is_none();
        if !is_news {
            return;
        }

        let connection =
            connection(flow, outcome, cause, self.settings.paths.then_some(self.settings.namespace));
        let story = &flow.story;
        // Only a flow that was seen on the wire shows which endpoint answered, and to what address.
        let was_followed = story.departure.is_some() || story.endpoint() != story.target.address;
        if let Some(at) = story.established.or(story.answered).filter(|_| flow.is_whole() && was_followed) {
            self.memory.note_answer(story, at);
            self.memory.pods_are_routed[usize::from(story.tuple.source.is_ipv4())] |=
                left_as_pod(story, self.settings.namespace);
        }
        if let Some(hops) = story.hops().filter(|_| story.target.is_metadata()) {
            self.memory.hops.insert(client_key(story), self.now, hops);
            self.effects.push(Effect::HopLimitNeeded(hops.saturating_add(1)));
        }
        if outcome == Outcome::Ok {
            self.lease.cleared(story);
            if story.status == Some(200) {
                self.memory.imds_success.insert(
                    (client_key(story), story.process.name.clone()),
                    flow.last_seen,
                    (),
                );
            }
        }
        if !is_sampled {
            self.effects.push(Effect::Connection(Box::new(connection)));
        }
    }

    pub(super) fn close_flows_of(&mut self, namespace: Namespace) {
        let clock = Clock { now: self.now, timeout: self.settings.timeout, last_call: true };
        let flows = self.flows.unfinished().filter(|(_, flow)| flow.story.place.namespace == namespace);
        for (id, review) in flows.map(|(id, flow)| (id, review(flow, &clock))).collect::<Vec<_>>() {
            match review {
                Review::Ill { symptom, .. } => {
                    let decided = self.flows.get(id).and_then(|flow| self.cases.all.get(&flow.case?));
                    match decided.map(|case| &case.progress) {
                        Some(Progress::Decided(_)) => self.publish(id, &symptom),
                        _ => self.conclude(id, Outcome::Abandoned, None),
                    }
                }
                Review::Working | Review::Over(Outcome::Ok) => self.conclude_working(id),
                Review::Over(outcome) => self.conclude(id, outcome, None),
                Review::Waiting { .. } => self.conclude(id, Outcome::Abandoned, None),
            }
        }
        self.cases.forget(namespace);
    }
}

/// Whether a pod's request left by an uplink with no SNAT on the node.
fn left_as_pod(story: &Story, node: Namespace) -> bool {
    let departure = story.departure.as_ref().filter(|departure| {
        !departure.tunnel && story.place.attachments.last().is_some_and(|veth| !veth.shared)
    });
    departure.is_some_and(|departure| {
        story.source_on_entering(node) == departure.sighting.packet.tuple.source.ip()
    })
}

fn connection(flow: &Flow, outcome: Outcome, cause: Option<Cause>, paths: Option<Namespace>) -> Connection {
    let story = &flow.story;

    let path = |reply| paths.map(|node| path::one_way(story, reply, node)).unwrap_or_default();
    Connection {
        target: story.target.name.clone(),
        address: story.target.address,
        client: story.client(),
        by_check: story.process.is_check,
        outcome,
        cause,
        latency: story
            .established
            .or(story.answered)
            .filter(|_| flow.is_whole())
            .map(|at| at.since(story.started)),
        method: story.method,
        status: story.status,
        request_path: path(false),
        reply_path: path(true),
    }
}
