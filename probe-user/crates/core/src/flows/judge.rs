//! Takes flows from a symptom through a diagnosis to a finding.

use std::{
    mem::discriminant,
    time::{SystemTime, UNIX_EPOCH},
};

use probe_model::{
    diagnosis::Diagnosis,
    event::Tuple,
    exchange::Effect,
    expectation::Expectation,
    finding::{Client, Finding, Outcome},
    node::{Cloud, Place},
    target::TargetName,
    time::Time,
    words::{Cause, Fault, fault, say},
};

use super::{
    Engine,
    cases::Progress,
    flow::{Flow, Loss, LossStage},
    review::{Clock, Review, awaited, is_in_doubt, review},
    shown::Status,
    table::FlowId,
};
use crate::{
    explain::{Verdict, diagnose, path},
    facts::Pending,
    history::Symptom,
    trail::Evidence,
};

impl Engine {
    pub(super) fn review_flows(&mut self) {
        let clock = Clock::new(&self.settings, self.now, self.finishing);
        let mut due = Vec::new();
        // Those that worked come first, since they are evidence for those that did not.
        for id in self.flows.awake.clone() {
            if let (Some(retention), Some(flow)) = (&mut self.retention, self.flows.peek(id)) {
                retention.needs_tick |= flow.record_state.is_written();
                if flow.loss.is_some() || matches!(review(flow, &clock), Review::Failing { .. }) {
                    self.note_trouble(id);
                }
            }
            if self.follow_up(id) {
                continue;
            }
            let Some(flow) = self.flows.get(id) else { continue };
            // The finding that it was slow quotes the drop.
            let is_slow = |loss: &Loss| {
                loss.is_recovered()
                    && self.settings.slow.is_some_and(|slow| flow.last_seen.since(loss.sighting.at) >= slow)
            };
            if flow.loss.as_ref().is_some_and(is_slow) && !flow.history.has_far_client() {
                (flow.loss, flow.case) = (None, None);
                flow.slow_down();
            }
            if let Some(loss) = flow.loss.as_mut().filter(|loss| loss.stage == LossStage::MadeUp) {
                if self.memory.note_lone_loss(&flow.history, clock.now) {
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
                Review::Waiting if is_in_doubt(flow, &clock) => self.lease.doubt(&flow.history, clock.now),
                Review::Waiting => {}
                Review::Failing { symptom, due: is_due } => {
                    flow.slow_down();
                    flow.waiting_since = awaited(flow).map(|(since, _)| since);
                    if matches!(symptom, Symptom::Silence) && flow.history.is_traced() {
                        self.memory.note_silence(&flow.history, clock.now);
                    }
                    if !is_due && is_in_doubt(flow, &clock) {
                        self.lease.doubt(&flow.history, clock.now);
                    }
                    // A drop is examined at once, while the node is still as it was.
                    if is_due || flow.loss.is_some() {
                        let may_pass = |flow: &Flow| {
                            self.may_turn_out_a_scan(&flow.history)
                                || (flow.rejection.is_none() && self.may_turn_out_slow(&flow.history))
                        };
                        due.push((id, symptom, is_due && !self.flows.peek(id).is_some_and(may_pass)));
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
            let seen_more = (case.history.is_traced(), case.history.hops())
                != (flow.history.is_traced(), flow.history.hops());
            discriminant(&case.symptom) != discriminant(symptom)
                || (seen_more && matches!(case.progress, Progress::Decided(Verdict::Undecided)))
        });
        if outgrown {
            flow.case = self.cases.join_or_open(&flow.history, symptom, self.now, self.settings.mode);
            if self.settings.slow.is_some() {
                self.slow.note_loss(flow);
            }
        }
    }

    pub(super) fn run_cases(&mut self) {
        let mut questions = Vec::new();
        for case in self.cases.all.values_mut().filter(|case| matches!(case.progress, Progress::Runnable)) {
            let (history, symptom, node) = (&case.history, &case.symptom, self.settings.namespace);
            self.retention
                .iter_mut()
                .for_each(|retention| retention.write_precedents(history, self.scope.addresses_in(node)));
            let evidence = Evidence {
                history,
                symptom,
                node,
                exits: &self.exits,
                dataplane: self.dataplane,
                facts: &self.facts,
                since: case.opened,
            };
            case.progress = match diagnose(evidence, &self.settings, &self.memory) {
                Ok((verdict, unread)) => {
                    self.effects.extend(unread.iter().map(|(lookup, reason)| Effect::unread(lookup, reason)));
                    Progress::Decided(verdict)
                }
                Err(Pending(lookups)) => {
                    questions.push(Pending(lookups.clone()));
                    Progress::Awaiting(lookups)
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
        let outsider = flow.history.is_from_outside().then(|| flow.history.tuple.source.ip());
        if outsider.is_some_and(|client| {
            self.is_scanning(client) || matches!(verdict, Verdict::Harmless(Outcome::NotOffered))
        }) {
            return self.flows.finish(id);
        }
        let Some(flow) = self.flows.peek(id) else { return };
        match verdict {
            Verdict::Found(diagnosis) => {
                self.retention
                    .iter_mut()
                    .for_each(|retention| retention.write_precedents(&flow.history, &[]));
                if let Some(diagnosis) = self.with_fallback(flow, diagnosis) {
                    self.report(id, symptom, diagnosis);
                }
            }
            Verdict::Harmless(outcome) => self.conclude(id, outcome, None),
            Verdict::Undecided => {
                if flow.history.is_traced() {
                    self.lease.explained(&flow.history, self.now);
                } else if flow.history.is_lossless() {
                    // A client whose events overflow the ring would only lose more under a lease.
                    self.lease.missed(&flow.history, self.now);
                }
                self.fail(id, symptom, None);
            }
        }
    }

    fn report(&mut self, id: FlowId, symptom: &Symptom, mut diagnosis: Diagnosis) {
        let Some(flow) = self.flows.peek(id) else { return };
        let (history, client) = (&flow.history, flow.history.client());
        let is_absent = matches!(
            diagnosis.cause(),
            Cause::NoRoute | Cause::NoReply | Cause::NeighbourUnresolved | Cause::ConnectionRefused
        );
        let is_promised = self.settings.node.cloud == Some(Cloud::Aws) && history.target.address.is_ipv4();
        if is_absent
            && !is_promised
            && history.target.is_default()
            && history.process.is_check
            && history.place().is_node()
        {
            return self.conclude(id, Outcome::NotOffered, None);
        }
        if flow.loss.as_ref().is_some_and(Loss::is_recovered) {
            diagnosis = Diagnosis { recovered: true, ..diagnosis }.proof(say::got_through_later());
        }
        let failed_at = flow.loss.as_ref().map_or(flow.last_seen, |loss| loss.sighting.at);
        self.retention.iter_mut().for_each(|retention| retention.note_failure(history, failed_at));
        let finding = |diagnosis| Finding {
            address: Some(history.target.address),
            ..self.finding(diagnosis, history.target.name.clone(), client.clone(), failed_at)
        };
        let mut found = finding(diagnosis);
        // A cause is never printed and then replaced.
        if let Fault::EndpointDead(dead) = &found.diagnosis.fault
            && self.shown.status(Cause::NoReply, &found).is_some()
        {
            let fault = fault::NoReply::new(dead.endpoint);
            found = finding(found.diagnosis.of(fault));
        }
        if self.settings.passages
            || self.shown.status(found.diagnosis.cause(), &found) != Some(Status::Counted)
        {
            found.path =
                path::to_symptom(history, symptom, self.settings.namespace, found.diagnosis.server.as_ref());
        }
        if history.is_traced() {
            self.lease.explained(history, self.now);
        } else {
            self.lease.explained_untraced(history, self.now);
        }
        self.fail(id, symptom, Some(found));
    }

    pub(super) fn time_of_day(&self, at: Time) -> Option<SystemTime> {
        UNIX_EPOCH.checked_add(self.booted?.saturating_add(at.since(Time(0))))
    }

    pub(super) fn finding(
        &self,
        diagnosis: Diagnosis,
        target: TargetName,
        client: Client,
        at: Time,
    ) -> Finding {
        let covers =
            |expectation: &Expectation| expectation.covers(diagnosis.cause(), &target, client.pod.as_deref());
        Finding {
            expected: self.settings.expectations.iter().any(covers),
            time: self.time_of_day(at),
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
        self.effects.push(Effect::finding(finding, false));
    }
}
