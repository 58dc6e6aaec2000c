//! Writes the narrowest rule that would admit a request, and go on doing so when its pods are replaced.

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{cluster::NAME_LABEL, judge::Request, objects::Pod, policy::PolicyType, selector::Labels};

/// Controllers give these another value for each revision, replica or run.
const PASSING_LABELS: [&str; 9] = [
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/",
    "controller-revision-hash",
    "controller-uid",
    "helm.sh/chart",
    "job-name",
    "pod-template-",
    "statefulset.kubernetes.io/pod-name",
    "app.kubernetes.io/version",
];

/// The rule is for a policy in `namespace`. It is JSON, which is YAML too. `None` if nothing singles the other end out.
pub fn rule(
    Request { from, to, port, protocol }: Request,
    direction: PolicyType,
    namespace: &str,
) -> Option<String> {
    let (key, own, other) =
        if direction == PolicyType::Egress { ("to", from, to) } else { ("from", to, from) };
    let peer = match other.pod() {
        Some(pod) => selectors(pod, namespace)?,
        None => json!({ "ipBlock": { "cidr": IpNet::from(other.address_towards(own)?) } }),
    };
    let ports = json!([{ "port": port, "protocol": protocol }]);
    Some(format!(r#"{{"{key}":[{peer}],"ports":{ports}}}"#))
}

fn selectors(pod: &Pod, namespace: &str) -> Option<Value> {
    let mut labels: Labels = pod.metadata.labels.clone();
    labels.retain(|key, _| !PASSING_LABELS.iter().any(|start| key.starts_with(start)));
    let mut peer = json!({ "podSelector": { "matchLabels": labels } });
    if pod.metadata.namespace != namespace {
        peer["namespaceSelector"] = json!({ "matchLabels": { NAME_LABEL: pod.metadata.namespace } });
    }
    (!labels.is_empty()).then_some(peer)
}
