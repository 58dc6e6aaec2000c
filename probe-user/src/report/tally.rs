//! Counts what happened, for the summary and the exit status.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    time::SystemTime,
};

use probe_model::{
    digest,
    event::Namespace,
    exchange::{Effect, Settings},
    expectation::Expectation,
    finding::{Client, Connection, Finding, Outcome},
    target::{Target, TargetName},
    words::Fault,
};
use serde::Serialize;

/// Findings beyond this are counted, and printed when they occur, but not listed in the summary.
const MAX_LISTED: usize = 1024;
const MAX_BLIND_SPOTS: usize = 16;
/// A recording may hold any number, and these are added up.
const MAX_COUNT: u64 = u64::MAX >> 24;
const MAX_SUCCESSES: usize = 2048;

/// A client, and the address that it asks.
type Pair = (Namespace, IpAddr, SocketAddr);

/// A distinct finding, with its repeats.
#[derive(Clone)]
pub struct Listed {
    pub finding: Finding,
    pub count: u64,
    pub first_seen: Option<SystemTime>,
    pub last_seen: Option<SystemTime>,
    /// When a request of that client to that address worked, after the last failure.
    pub worked_since: Option<SystemTime>,
}

/// When a request that worked began, and who answered it.
#[derive(Clone, Copy)]
struct Success {
    started: SystemTime,
    endpoint: SocketAddr,
}

fn pair(finding: &Finding) -> Option<Pair> {
    finding
        .client
        .as_ref()
        .zip(finding.address)
        .map(|(client, address)| (client.namespace, client.ip, address))
}

fn covers(expectation: &Expectation, finding: &Finding) -> bool {
    let pod = finding.client.as_ref().and_then(|client| client.pod.as_deref());
    expectation.covers(finding.diagnosis.cause(), &finding.target, pod)
}

impl Listed {
    fn note(&mut self, Success { started, endpoint }: Success) {
        // The Service's other endpoints have answered all along.
        let is_another =
            matches!(&self.finding.diagnosis.fault, Fault::EndpointDead(dead) if dead.endpoint != endpoint);
        // A slow request has worked too.
        let is_slow = matches!(self.finding.diagnosis.fault, Fault::Slow(_));
        if !is_another && !is_slow && self.last_seen.is_some_and(|failed| failed < started) {
            self.worked_since.get_or_insert(started);
        }
    }
}

#[derive(Default)]
pub struct Tally {
    pub outcomes: BTreeMap<TargetName, BTreeMap<Outcome, u64>>,
    pub listed: Vec<Listed>,
    /// The latest success of each client and address. A failure may be counted after a request that began later.
    successes: HashMap<Pair, Success>,
    pub findings: u64,
    pub expected: u64,
    pub lost: u64,
    /// What could not be seen, and why.
    pub blind_spots: Vec<String>,
    /// Who asked IMDS without a token, and how often. Past the limit, the rest are only counted.
    pub imds_v1: Vec<(Client, u64)>,
    pub imds_v1_unlisted: u64,
    /// Each `--expect`, and whether a finding has matched it.
    expectations: Vec<(Expectation, bool)>,
    /// The kernel counts a range's working connections without their pods, so under `--pod` these have no count.
    pub uncounted: BTreeSet<TargetName>,
    /// Under `--slow`.
    pub timed: BTreeMap<TargetName, Timed>,
    pub untimed: u64,
}

/// The requests to one target.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Timed {
    pub requests: u64,
    pub slow: u64,
    pub worst_ms: f64,
}

impl Tally {
    pub fn expect_targets(&mut self, targets: &[Target]) {
        for target in targets {
            self.outcomes.entry(target.name.clone()).or_default();
        }
    }

    pub fn expect(&mut self, expectations: &[Expectation]) {
        self.expectations = expectations.iter().map(|expectation| (expectation.clone(), false)).collect();
    }

    pub fn take_settings(&mut self, settings: &Settings, targets: &[Target]) {
        self.expect(&settings.expectations);
        let ranges = targets.iter().filter(|target| target.range.is_some() && settings.pod.is_some());
        self.uncounted = ranges.map(|target| target.name.clone()).collect();
        if settings.inbound {
            self.outcomes.entry(TargetName::INBOUND).or_default();
            self.uncounted.extend(settings.pod.as_ref().map(|_| TargetName::INBOUND));
        }
    }

    pub(super) fn expects(&self, finding: &Finding) -> bool {
        self.expectations.iter().any(|(expectation, _)| covers(expectation, finding))
    }

    pub fn unmet_expectations(&self) -> Vec<String> {
        self.expectations
            .iter()
            .filter(|(_, is_met)| !is_met)
            .map(|(expectation, _)| expectation.to_string())
            .collect()
    }

    pub fn count(&mut self, effect: &Effect) {
        match effect {
            Effect::Connection(connection) => self.count_connection(connection),
            Effect::Counted { target, counts, .. } if counts.unfollowed > 0 => {
                self.add(target, Outcome::Ok, counts.unfollowed)
            }
            Effect::Total(kind, count) => self.add(&kind.target, kind.outcome, *count),
            Effect::Timed { target, requests, .. } => {
                self.add_timed(target, Timed { requests: *requests, ..Timed::default() })
            }
            Effect::Untimed(count) => self.untimed = self.untimed.saturating_add(*count),
            Effect::Worked(success, started) => self.note_success(success, *started),
            Effect::Tokenless(client, count) => self.count_imds_v1(client, *count),
            Effect::Finding { finding, repeat, .. } => self.count_finding(finding, *repeat),
            Effect::Lost(count) => self.lost = self.lost.saturating_add(*count),
            Effect::Blind(why) if self.is_new_blind_spot(why) => self.blind_spots.push(why.clone()),
            _ => {}
        }
    }

    fn count_connection(&mut self, connection: &Connection) {
        let Connection { target, client, outcome, .. } = connection;
        if let (Some(earlier), Some(counts)) = (connection.replaces, self.outcomes.get_mut(target)) {
            counts.entry(earlier).and_modify(|count| *count -= 1);
            counts.retain(|_, count| *count > 0);
        }
        self.add(target, *outcome, connection.count);
        let has_worked = matches!(outcome, Outcome::Ok | Outcome::Slow) && connection.cause.is_none();
        let Some(started) = connection.started.filter(|_| has_worked) else { return };
        let Connection { address, endpoint, .. } = *connection;
        self.note_success(
            &digest::Success { namespace: client.namespace, ip: client.ip, target: address, endpoint },
            started,
        );
    }

    fn count_imds_v1(&mut self, client: &Client, count: u64) {
        let total = match self.imds_v1.iter().position(|(known, _)| known == client) {
            Some(index) => &mut self.imds_v1[index].1,
            None if self.imds_v1.len() < MAX_LISTED => &mut self.imds_v1.push_mut((client.clone(), 0)).1,
            None => &mut self.imds_v1_unlisted,
        };
        *total = total.saturating_add(count).min(MAX_COUNT);
    }

    fn note_success(&mut self, worked: &digest::Success, started: SystemTime) {
        let (key, success) =
            ((worked.namespace, worked.ip, worked.target), Success { started, endpoint: worked.endpoint });
        let open = self.listed.iter_mut().filter(|listed| listed.worked_since.is_none());
        open.filter(|listed| pair(&listed.finding) == Some(key)).for_each(|listed| listed.note(success));
        if self.successes.len() >= MAX_SUCCESSES {
            self.successes.clear();
        }
        self.successes.insert(key, success);
    }

    fn add_timed(&mut self, target: &TargetName, more: Timed) {
        let timed = self.timed.entry(target.clone()).or_default();
        timed.requests = timed.requests.saturating_add(more.requests);
        (timed.slow, timed.worst_ms) = (timed.slow + more.slow, timed.worst_ms.max(more.worst_ms));
    }

    fn count_finding(&mut self, finding: &Finding, repeat: bool) {
        if let Fault::Slow(slow) = &finding.diagnosis.fault {
            self.add_timed(&finding.target, Timed { requests: 0, slow: 1, worst_ms: slow.total_ms });
        }
        for (expectation, is_met) in &mut self.expectations {
            *is_met |= covers(expectation, finding);
        }
        let listed = if repeat {
            self.listed.iter_mut().rfind(|listed| listed.finding.is_repeated_by(finding))
        } else {
            *(if finding.expected { &mut self.expected } else { &mut self.findings }) += 1;
            let (first_seen, last_seen) = (finding.time, finding.time);
            let new =
                || Listed { finding: finding.clone(), count: 0, first_seen, last_seen, worked_since: None };
            (!self.is_full()).then(|| self.listed.push_mut(new()))
        };
        let Some(listed) = listed else { return };
        listed.count += 1;
        if matches!(finding.diagnosis.fault, Fault::Slow(_)) {
            listed.finding = listed.finding.clone().after(finding);
        }
        (listed.first_seen, listed.last_seen) =
            (listed.first_seen.min(finding.time), listed.last_seen.max(finding.time));
        listed.worked_since.take_if(|worked| Some(*worked) <= finding.time);
        pair(finding)
            .and_then(|key| self.successes.get(&key))
            .into_iter()
            .for_each(|success| listed.note(*success));
    }

    /// Forgets the connections of a recording, because an overlapping one has counted them.
    pub fn forget_counts(&mut self) {
        self.outcomes.values_mut().for_each(BTreeMap::clear);
        (self.imds_v1, self.imds_v1_unlisted) = Default::default();
    }

    /// Adds the tally of another recording.
    pub fn absorb(&mut self, other: &Self) {
        for (target, counts) in &other.outcomes {
            self.outcomes.entry(target.clone()).or_default();
            counts.iter().for_each(|(outcome, count)| self.add(target, *outcome, *count));
        }
        self.listed.extend(other.listed.iter().take(MAX_LISTED - self.listed.len()).cloned());
        other.imds_v1.iter().for_each(|(client, count)| self.count_imds_v1(client, *count));
        self.imds_v1_unlisted += other.imds_v1_unlisted;
        other.timed.iter().for_each(|(target, timed)| self.add_timed(target, *timed));
        self.untimed = self.untimed.saturating_add(other.untimed);
        self.uncounted.extend(other.uncounted.iter().cloned());
        for (expectation, is_met) in &other.expectations {
            match self.expectations.iter_mut().find(|(known, _)| known == expectation) {
                Some((_, was_met)) => *was_met |= is_met,
                None => self.expectations.push((expectation.clone(), *is_met)),
            }
        }
        (self.findings, self.expected) = (self.findings + other.findings, self.expected + other.expected);
        self.lost = self.lost.saturating_add(other.lost);
    }

    fn add(&mut self, target: &TargetName, outcome: Outcome, count: u64) {
        if count == 0 {
            return;
        }
        let total = self.outcomes.entry(target.clone()).or_default().entry(outcome).or_default();
        *total = total.saturating_add(count).min(MAX_COUNT);
    }

    pub fn is_new_blind_spot(&self, why: &String) -> bool {
        self.blind_spots.len() < MAX_BLIND_SPOTS && !self.blind_spots.contains(why)
    }

    pub fn is_full(&self) -> bool {
        self.listed.len() >= MAX_LISTED
    }

    pub fn connections(&self) -> u64 {
        self.outcomes.values().flat_map(BTreeMap::values).sum()
    }

    pub fn with_outcome(&self, outcome: Outcome) -> u64 {
        self.outcomes.values().filter_map(|counts| counts.get(&outcome)).sum()
    }

    /// The findings by fault.
    pub fn groups(&self) -> Vec<Vec<&Finding>> {
        let mut groups: Vec<Vec<&Finding>> = Vec::new();
        for Listed { finding, .. } in &self.listed {
            match groups.iter_mut().find(|group| group[0].is_like(finding)) {
                Some(group) => group.push(finding),
                None => groups.push(vec![finding]),
            }
        }
        groups
    }
}
