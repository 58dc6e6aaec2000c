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
            Effect::Finding { finding, .. } if !finding.expected && !finding.diagnosis.recovered => {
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
            Effect::Counted { target, counts, .. } if counts.unfollowed > 0 => _ = self.0.remove(target),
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
