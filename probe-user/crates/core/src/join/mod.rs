//! Joins the recordings of several nodes, so that one failure is one finding, on the node where it went wrong.

mod clocks;
mod coverage;
mod lost;
mod repeats;
mod side;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use probe_model::{
    diagnosis::Diagnosis,
    finding::{Finding, Outcome},
    passage::RequestId,
    path::{End, Hop},
    words::{Cause, say},
};

use self::{clocks::Clocks, side::Arrival};
pub use self::{
    repeats::nodes,
    side::{Failure, Side},
};
use crate::explain::slow;

/// A failure as all the recordings show it.
pub struct Joined {
    /// The index of the side at fault, or of the one that sent what was lost.
    pub side: usize,
    pub failure: Failure,
    /// The index of the side whose packets `failure` has.
    pub seen_by: usize,
    /// The same request on the other node, if it failed there.
    pub other_end: Option<(usize, Failure)>,
}

/// A slow request's diagnosis, if its server was on one of these other nodes.
pub fn with_far_server(diagnosis: &Diagnosis, sides: &[Side]) -> Option<Diagnosis> {
    let timed = diagnosis.timed.as_ref().filter(|timed| timed.served.is_none())?;
    let request = (timed.connect.first_seq?, timed.answer_seq);
    sides.iter().find_map(|side| slow::with_far_server(diagnosis, side.served.get(&request)?, &side.name))
}

pub fn join(sides: &[Side]) -> Vec<Joined> {
    let nodes = nodes(sides);
    let originals = repeats::originals(sides, &nodes);
    let original = |failure| originals.get(&failure).copied().unwrap_or(failure);
    let mut arrivals: HashMap<RequestId, Vec<(usize, &Arrival)>> = HashMap::new();
    let mut servers: HashMap<_, Vec<usize>> = HashMap::new();
    for (index, side) in sides.iter().enumerate() {
        side.arrivals
            .iter()
            .for_each(|arrival| arrivals.entry(arrival.crossing.id).or_default().push((index, arrival)));
        side.coverage.addresses().for_each(|address| servers.entry(*address).or_default().push(index));
    }
    let clocks = Clocks::compare(sides, &arrivals);
    let (mut joined, mut matched) = (Vec::new(), HashSet::new());
    for (near, side) in sides.iter().enumerate() {
        for (index, failure) in side.failures.iter().enumerate() {
            if failure.connection.client.is_remote || originals.contains_key(&(near, index)) {
                continue;
            }
            let alone = || Joined { side: near, seen_by: near, failure: failure.clone(), other_end: None };
            let Some((passage, crossing)) = failure.crossing() else {
                joined.push(alone());
                continue;
            };
            let is_silence = matches!(
                failure.connection.cause,
                Some(Cause::NoReply | Cause::EndpointDead | Cause::SnatMissing)
            );
            let candidates = arrivals
                .get(&crossing.id)
                .into_iter()
                .flatten()
                .filter(|(far, _)| nodes[*far] != nodes[near]);
            let arrival = candidates
                .min_by_key(|(far, arrival)| clocks.distance((near, passage.started), (*far, arrival.at)));
            joined.push(match arrival {
                Some(&(far, Arrival { failure: Some(index), .. }))
                    if sides[far].failures[*index].finding.is_some() =>
                {
                    matched.insert(original((far, *index)));
                    let theirs = at_the_other_end(failure, side, &sides[far].failures[*index], &sides[far]);
                    Joined {
                        side: far,
                        seen_by: far,
                        failure: theirs,
                        other_end: Some((near, failure.clone())),
                    }
                }
                Some(&(far, arrival)) => {
                    matched.extend(arrival.failure.map(|index| original((far, index))));
                    let is_lost = is_silence && passage.is_lossless && arrival.crossing.sent_by.is_some();
                    if is_lost {
                        Joined {
                            side: far,
                            seen_by: near,
                            failure: lost::reply(failure, side, arrival, &sides[far]),
                            other_end: None,
                        }
                    } else {
                        alone()
                    }
                }
                None => {
                    let serving = servers
                        .get(&crossing.tuple.destination)
                        .into_iter()
                        .flatten()
                        .filter(|far| is_silence && nodes[**far] != nodes[near]);
                    let was_watching = |far: &&usize| {
                        clocks
                            .spans(near, passage.started, **far)
                            .any(|span| sides[**far].watched(crossing.tuple.destination, span))
                    };
                    // An address that every node has, such as a local cache's, tells nothing of where it went.
                    let names: HashSet<&str> = serving.clone().map(|far| sides[*far].name.as_str()).collect();
                    match (
                        serving.clone().find(was_watching),
                        names.iter().next().filter(|_| names.len() == 1),
                    ) {
                        (Some(far), Some(_)) => {
                            Joined { failure: lost::request(failure, side, &sides[*far]), ..alone() }
                        }
                        (None, Some(name)) => {
                            let mut unsure = alone();
                            let proof = say::peer_not_recording(crossing.tuple.destination, name);
                            unsure
                                .failure
                                .finding
                                .iter_mut()
                                .for_each(|finding| finding.diagnosis.evidence.push(proof.clone()));
                            unsure
                        }
                        _ => alone(),
                    }
                }
            });
        }
    }
    for (far, side) in sides.iter().enumerate() {
        let unmatched = side.failures.iter().enumerate().filter(|(index, failure)| {
            failure.connection.client.is_remote
                && !matched.contains(&(far, *index))
                && !originals.contains_key(&(far, *index))
        });
        joined.extend(unmatched.map(|(_, failure)| Joined {
            side: far,
            seen_by: far,
            failure: failure.clone(),
            other_end: None,
        }));
    }
    joined
}

/// The far node's finding, for the near node's client.
fn at_the_other_end(ours: &Failure, near: &Side, theirs: &Failure, far: &Side) -> Failure {
    let (Some(finding), Some(passage)) = (&theirs.finding, &theirs.connection.passage) else {
        return ours.clone();
    };
    let was_a_reply =
        passage.packets.last().is_some_and(|last| last.packet.reply && last.packet.drop_site().is_some());
    let before = if was_a_reply { passage.request_path.clone() } else { Vec::new() };
    let path = [ours.way_out(near), vec![Hop::Node(far.name.clone())], before, finding.path.clone()].concat();
    let diagnosis = finding.diagnosis.clone().proof(say::sent_from(&near.name));
    let failure = ours.explained_by(near, diagnosis, &far.name, path);
    Failure {
        connection: probe_model::finding::Connection { passage: Some(passage.clone()), ..failure.connection },
        ..failure
    }
}

impl Failure {
    fn way_out(&self, near: &Side) -> Vec<Hop> {
        let hops = self.connection.passage.iter().flat_map(|passage| passage.request_path.clone());
        [Hop::Node(near.name.clone())].into_iter().chain(hops).collect()
    }

    /// The same connection, with another finding.
    fn explained_by(
        &self,
        near: &Side,
        diagnosis: probe_model::diagnosis::Diagnosis,
        node: &str,
        path: Vec<Hop>,
    ) -> Self {
        let mut connection = self.connection.clone();
        let (cause, pod) = (diagnosis.cause(), connection.client.pod.as_deref());
        let expected =
            near.expectations.iter().any(|expectation| expectation.covers(cause, &connection.target, pod));
        (connection.cause, connection.outcome) =
            (Some(cause), if expected { Outcome::Expected } else { Outcome::Failed });
        let finding = Finding {
            diagnosis,
            target: connection.target.clone(),
            address: Some(connection.address),
            client: Some(connection.client.clone()),
            path,
            expected,
            time: connection.passage.as_ref().and_then(|passage| near.time_of_day(passage.started)),
            node: Some(node.to_owned()),
        };
        Self { finding: Some(finding), connection }
    }
}

fn never_reaches(side: &Side) -> Hop {
    Hop::End(End::NeverReached(side.name.clone()))
}
