//! Takes flows from a symptom through a diagnosis to a finding.

use std::{mem::discriminant, time::UNIX_EPOCH};

use probe_model::{
    diagnosis::Diagnosis,
    event::Tuple,
    exchange::Effect,
    expectation::Expectation,
    finding::{Client, Finding, Outcome},
    lookup::Answer,
    node::{Cloud, Place},
    target::TargetName,
    time::Time,
    words::{Cause, Fault, fault, say},
};

use super::{
    Engine,
    cases::Progress,
    flow::{Loss, LossStage},
    review::{Clock, Review, is_in_doubt, review},
    table::FlowId,
};
use crate::{
    explain::{Inquiry, Verdict, path},
    facts::Pending,
    story::Symptom,
};

/// How many ways of failing are told apart for one client, cause and address.
const MAX_VARIANTS: usize = 32;

impl Engine {
    pub(super) fn review_flows(&mut self) {
        let clock = Clock::new(&self.settings, self.now, self.finishing);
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
                Review::Waiting if clock.last_call => self.conclude(id, Outcome::Abandoned, None),
                Review::Waiting if is_in_doubt(flow, &clock) => self.lease.doubt(&flow.story, clock.now),
                Review::Waiting => {}
                Review::Ill { symptom, due: is_due } => {
                    flow.slow_down();
                    if matches!(symptom, Symptom::Silence) && flow.story.is_traced() {
                        self.memory.note_silence(&flow.story, clock.now);
                    }
                    if !is_due && is_in_doubt(flow, &clock) {
                        self.lease.doubt(&flow.story, clock.now);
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
            flow.case = self.cases.join_or_open(&flow.story, symptom, self.now, self.settings.mode);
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

    pub(super) fn publish(&mut self, id: FlowId, symptom: &Symptom) {
        let Some(flow) = self.flows.peek(id) else { return };
        let verdict = match flow.case.and_then(|case| self.cases.all.get(&case)).map(|case| &case.progress) {
            Some(Progress::Decided(verdict)) => verdict.clone(),
            Some(_) => return,
            None => Verdict::Undecided,
        };
        match verdict {
            Verdict::Found(diagnosis) => {
                if let Some(diagnosis) = self.with_fallback(flow, diagnosis) {
                    self.report(id, symptom, diagnosis);
                }
            }
            Verdict::Harmless(outcome) => self.conclude(id, outcome, None),
            Verdict::Undecided => {
                if flow.story.is_traced() {
                    self.lease.explained(&flow.story, self.now);
                } else if flow.story.is_lossless() {
                    // A client whose events overflow the ring would only lose more under a lease.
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
        let path = if repeat && !self.settings.passages {
            Vec::new()
        } else {
            path::to_symptom(story, symptom, self.settings.namespace)
        };
        let failed_at = flow.loss.as_ref().map_or(flow.last_seen, |loss| loss.sighting.at);
        let (target, address) = (story.target.name.clone(), Some(story.target.address));
        let finding = Finding { address, path, ..self.finding(diagnosis, target, client, failed_at) };
        let expected = finding.expected;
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

    fn finding(&self, diagnosis: Diagnosis, target: TargetName, client: Client, at: Time) -> Finding {
        let covers =
            |expectation: &Expectation| expectation.covers(diagnosis.cause(), &target, client.pod.as_deref());
        Finding {
            expected: self.settings.expectations.iter().any(covers),
            time: self
                .booted
                .and_then(|booted| UNIX_EPOCH.checked_add(booted.saturating_add(at.since(Time(0))))),
            node: self.settings.node.name.clone(),
            diagnosis,
            target,
            address: None,
            client: Some(client),
            path: Vec::new(),
        }
    }

    pub(super) fn report_unknown_name(
        &mut self,
        place: &Place,
        tuple: Tuple,
        target: &TargetName,
        name: &str,
    ) {
        let diagnosis = Diagnosis::observed(fault::NameNotFound::new(name, tuple.destination))
            .proof(say::name_unknown(name, tuple.destination));
        let finding = self.finding(diagnosis, target.clone(), Client::at(place, tuple.source.ip()), self.now);
        self.effects.push(Effect::Finding { finding: Box::new(finding), repeat: false });
    }
}
