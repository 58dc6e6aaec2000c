//! Tells a fault of the whole node from one of a pod.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use probe_model::{
    event::Namespace,
    exchange::Effect,
    finding::{Finding, Outcome},
    target::{BuiltIn, TargetName},
    words::{Cause, Origin},
};

use super::condition::Fault;

const FAILING_FOR: Duration = Duration::from_secs(360);
const MAX_PODS: usize = 1024;

/// For the API and for DNS, which no node may do without: the pods that have failed since one last got through,
/// each with its cause if that lies on this node.
#[derive(Default)]
pub struct CutOff(BTreeMap<TargetName, HashMap<Namespace, (Instant, Option<Cause>)>>);

/// Replacing the node would not cure a policy or a server's fault, and every node would have it at once.
fn cause_on_node(Finding { diagnosis, .. }: &Finding) -> Option<Cause> {
    let is_policy = diagnosis.origin.as_ref().is_some_and(|claim| claim.origin == Origin::NetworkPolicy);
    Some(diagnosis.cause()).filter(|cause| cause.spans_targets() && *cause != Cause::TcDrop && !is_policy)
}

impl CutOff {
    pub const TARGETS: [&BuiltIn; 2] = [BuiltIn::API, BuiltIn::DNS];

    pub fn take(&mut self, effect: &Effect) {
        match effect {
            Effect::Finding { finding, .. }
                if !finding.expected
                    && !finding.diagnosis.recovered
                    && finding.diagnosis.cause() != Cause::Slow =>
            {
                let is_vital = Self::TARGETS.iter().any(|vital| vital.name == finding.target);
                let Some(client) = finding
                    .client
                    .as_ref()
                    .filter(|client| is_vital && !client.host_network && !client.is_remote)
                else {
                    return;
                };
                let pods = self.0.entry(finding.target.clone()).or_default();
                if pods.len() < MAX_PODS || pods.contains_key(&client.namespace) {
                    pods.insert(client.namespace, (Instant::now(), cause_on_node(finding)));
                }
            }
            Effect::Connection(connection)
                if matches!(connection.outcome, Outcome::Ok | Outcome::Slow)
                    && !connection.client.host_network
                    && !connection.client.is_remote =>
            {
                self.0.remove(&connection.target);
            }
            Effect::Counted { target, counts, .. } if counts.of_pods > 0 => _ = self.0.remove(target),
            Effect::Counters(_) => {
                self.0.values_mut().for_each(|pods| pods.retain(|_, (at, _)| at.elapsed() < FAILING_FOR))
            }
            _ => {}
        }
    }

    /// One pod may be alone in its trouble.
    pub fn is_cut_off(&self, target: &TargetName) -> bool {
        self.0.get(target).is_some_and(|pods| pods.len() >= 2)
    }

    pub fn fault(&self) -> Option<Fault> {
        self.0.iter().find_map(|(target, pods)| {
            let causes: Vec<Cause> = pods.values().filter_map(|(_, cause)| *cause).collect();
            Some(Fault { target: target.clone(), cause: *causes.iter().min().filter(|_| causes.len() >= 2)? })
        })
    }
}

#[cfg(test)]
mod tests {
    use probe_model::{counts::Counts, diagnosis::Diagnosis, finding::Client, node::Place, words::fault};

    use super::*;

    const DNS: &TargetName = &BuiltIn::DNS.name;

    fn failure(pod: u32, diagnosis: Diagnosis) -> Finding {
        let place = Place { namespace: Namespace(pod), ..Place::default() };
        let client =
            Client { host_network: pod == 0, ..Client::at(&place, [198, 51, 100, pod as u8].into()) };
        let (address, path, time, node) = Default::default();
        Finding {
            diagnosis,
            target: DNS.clone(),
            address,
            client: Some(client),
            path,
            expected: false,
            time,
            node,
        }
    }

    fn on_the_node(pod: u32) -> Finding {
        failure(pod, Diagnosis::observed(fault::VethMacStale::new("eni1")))
    }

    fn after(findings: impl IntoIterator<Item = Finding>) -> CutOff {
        let mut cut_off = CutOff::default();
        findings.into_iter().for_each(|finding| cut_off.take(&Effect::finding(finding, false)));
        cut_off
    }

    #[test]
    fn it_takes_two_pods_that_were_not_meant_to_fail() {
        assert!(after([1, 2].map(on_the_node)).is_cut_off(DNS));
        assert!(!after([1, 1].map(on_the_node)).is_cut_off(DNS));
        assert!(!after([0, 1].map(on_the_node)).is_cut_off(DNS));
        assert!(!after([on_the_node(1), Finding { expected: true, ..on_the_node(2) }]).is_cut_off(DNS));
    }

    #[test]
    fn only_a_pods_answer_ends_it() {
        for (of_pods, is_cut_off) in [(0, true), (1, false)] {
            let (mut cut_off, counts) =
                (after([1, 2].map(on_the_node)), Counts { unfollowed: 5, of_pods, ..Counts::default() });
            cut_off.take(&Effect::Counted { target: DNS.clone(), endpoint: None, counts: Box::new(counts) });
            assert_eq!(cut_off.is_cut_off(DNS), is_cut_off);
        }
    }

    #[test]
    fn a_silence_beyond_the_node_sets_no_condition() {
        let beyond = |pod| {
            failure(
                pod,
                Diagnosis::inferred(fault::NoReply::new(std::net::SocketAddr::from(([192, 0, 2, 53], 53)))),
            )
        };
        assert!(after([1, 2].map(beyond)).is_cut_off(DNS) && after([1, 2].map(beyond)).fault().is_none());
        assert!(
            after([1, 2].map(on_the_node)).fault().is_some_and(|fault| fault.cause == Cause::VethMacStale)
        );
    }
}
