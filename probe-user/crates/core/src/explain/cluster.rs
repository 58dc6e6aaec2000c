//! The causes that only look like the network. They are read from Nodes and NodeClaims.

use std::{collections::HashSet, time::Duration};

use probe_model::{
    cluster::{Census, Coverage, Node, NodeClaim},
    diagnosis::Diagnosis,
    words::{Sentence, fault, say},
};

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const UNREGISTERED: &str = "karpenter.sh/unregistered";
/// Every new node has these taints for a while.
const GRACE: Duration = Duration::from_secs(300);
const CLOUDS: [&str; 3] = ["aws", "azure", "gce"];
const CLOUD_LABELS: [&str; 3] =
    ["node.kubernetes.io/instance-type", "topology.kubernetes.io/zone", "topology.kubernetes.io/region"];
const MAX_CONTROLLERS_QUOTED: usize = 3;

pub fn diagnose(census: &Census) -> Vec<Diagnosis> {
    let unregistered = fault::NodeNotRegistered::new;
    let server = &census.server;
    let mut found = Vec::new();
    match &census.coverage {
        Coverage::Unregistered { name, nodes } => {
            let proof = say::not_among_nodes(server, *nodes, name);
            found.push(Diagnosis::observed(unregistered(*nodes).node(name)).proof(proof));
        }
        Coverage::Cluster if census.nodes.is_empty() => {
            found.push(Diagnosis::observed(unregistered(0)).proof(say::no_nodes(server)));
        }
        _ => {}
    }
    let claims = census.claims.iter().flatten();
    let claimed: HashSet<&str> = claims
        .clone()
        .flat_map(|claim| [claim.status.provider_id.as_str(), claim.status.node_name.as_str()])
        .filter(|word| !word.is_empty())
        .collect();
    for node in census.nodes.iter().filter(|node| node.metadata.deletion_timestamp.is_none()) {
        // Each of these leads to those after it.
        let first = invalid_provider_id(node)
            .or_else(|| uninitialized(node, census))
            .or_else(|| unclaimed(node, census, &claimed));
        found.extend(first);
    }
    if matches!(census.coverage, Coverage::Cluster) {
        let names: HashSet<&str> = census.nodes.iter().map(|node| node.metadata.name.as_str()).collect();
        let ids: HashSet<&str> = census.nodes.iter().map(|node| node.spec.provider_id.as_str()).collect();
        found.extend(
            claims.filter_map(|claim| {
                abandoned(claim, &names).or_else(|| never_registered(claim, &ids, census))
            }),
        );
    }
    found
}

/// A proof, if the Node has had the taint for too long. Without a time of its own, it came with the Node.
fn lasting_taint(node: &Node, key: &str, census: &Census) -> Option<Sentence> {
    let taint = node.spec.taints.iter().find(|taint| taint.key == key)?;
    let since = taint.time_added.as_ref().or(node.metadata.creation_timestamp.as_ref())?;
    let age = census.at.duration_since(humantime::parse_rfc3339(since).ok()?).ok()?;
    (age >= GRACE).then(|| say::tainted_since(key, since))
}

fn invalid_provider_id(node: &Node) -> Option<Diagnosis> {
    let id = node.spec.provider_id.as_str();
    let scheme = id.split(':').next()?;
    let is_valid = match id.split_once("://") {
        Some(("aws", rest)) => {
            let last = rest.split_once('/').and_then(|(_, path)| path.trim_matches('/').rsplit('/').next());
            last.is_some_and(|last| {
                ["i-", "fargate-", "hyperpod-"].iter().any(|prefix| last.starts_with(prefix))
            })
        }
        Some((_, rest)) => !rest.trim_matches('/').is_empty(),
        // Some clouds use bare ids, so only a provider's name on its own is known to be wrong.
        None => !CLOUDS.contains(&scheme) && scheme != "external",
    };

    (!is_valid).then(|| {
        Diagnosis::observed(fault::ProviderIdInvalid::new(&node.metadata.name, id))
            .proof(say::provider_id_malformed(id))
    })
}

fn uninitialized(node: &Node, census: &Census) -> Option<Diagnosis> {
    let id = &node.spec.provider_id;
    let is_cloud = id.split_once("://").is_some_and(|(scheme, _)| CLOUDS.contains(&scheme));
    let is_bare = is_cloud
        && !CLOUD_LABELS.iter().any(|label| node.has_label(label))
        && !node.spec.taints.iter().any(|taint| taint.key == UNINITIALIZED);
    let proof =
        lasting_taint(node, UNINITIALIZED, census).or_else(|| is_bare.then(|| say::no_cloud_labels(id)))?;
    Some(
        Diagnosis::observed(fault::NodeUninitialized::new(&node.metadata.name))
            .proof(proof)
            .proofs(controller_states(census)),
    )
}

fn controller_states(census: &Census) -> Vec<Sentence> {
    let Some(pods) = &census.cloud_controllers else { return Vec::new() };
    if pods.is_empty() {
        return vec![say::no_cloud_controller()];
    }
    let quoted = pods.iter().take(MAX_CONTROLLERS_QUOTED).map(|pod| {
        let waiting =
            pod.status.container_statuses.iter().find_map(|container| container.state.waiting.as_ref());
        let state = waiting.map_or(&pod.status.phase, |waiting| &waiting.reason);
        say::cloud_controller_state(pod, state)
    });
    quoted.collect()
}

fn unclaimed(node: &Node, census: &Census, claimed: &HashSet<&str>) -> Option<Diagnosis> {
    let id = node.spec.provider_id.as_str();
    // Karpenter pairs them by provider id, which a new Node does not have yet.
    let is_orphan = node.is_karpenters()
        && census.claims.is_some()
        && !id.is_empty()
        && !claimed.contains(id)
        && !claimed.contains(node.metadata.name.as_str());
    let proofs: Vec<Sentence> = is_orphan
        .then(|| say::no_claim_for_node(id))
        .into_iter()
        .chain(lasting_taint(node, UNREGISTERED, census))
        .collect();
    (!proofs.is_empty()).then(|| {
        Diagnosis::observed(fault::NodeclaimMismatch::new().node(&node.metadata.name)).proofs(proofs)
    })
}

fn abandoned(claim: &NodeClaim, nodes: &HashSet<&str>) -> Option<Diagnosis> {
    let node = claim.status.node_name.as_str();
    (!node.is_empty() && !nodes.contains(node) && claim.metadata.deletion_timestamp.is_none()).then(|| {
        Diagnosis::observed(fault::NodeclaimMismatch::new().nodeclaim(&claim.metadata.name))
            .proof(say::claims_node_is_gone(node))
    })
}

fn never_registered(claim: &NodeClaim, provider_ids: &HashSet<&str>, census: &Census) -> Option<Diagnosis> {
    let condition = |kind: &str| claim.status.conditions.iter().find(|condition| condition.kind == kind);
    let since =
        condition("Launched").filter(|launched| launched.status == "True")?.last_transition_time.as_ref()?;
    let age = census.at.duration_since(humantime::parse_rfc3339(since).ok()?).ok()?;
    let (id, registered) = (claim.status.provider_id.as_str(), condition("Registered"));
    let has_node =
        provider_ids.contains(id) || registered.is_some_and(|condition| condition.status == "True");
    (age >= GRACE && !has_node && claim.metadata.deletion_timestamp.is_none()).then(|| {
        Diagnosis::observed(fault::NodeclaimMismatch::new().nodeclaim(&claim.metadata.name))
            .proof(say::claim_never_registered(id, since))
            .proofs(registered.map(say::registered_condition))
            .advise(say::read_kubelet_log())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_provider_ids_that_cannot_work_are_invalid() {
        let is_invalid = |id: &str| {
            let mut node = Node::default();
            node.spec.provider_id = id.to_owned();
            invalid_provider_id(&node).is_some()
        };
        for id in ["aws", "aws:", "aws://", "aws:///us-east-1a/", "aws://i-0abc", "external", "gce://"] {
            assert!(is_invalid(id), "{id}");
        }
        for id in [
            "",
            "aws:///us-east-1a/i-0abc",
            "aws:////i-0abc",
            "i-0abc",
            "aws:///us-east-1a/5f2c/fargate-ip-192-0-2-7.ec2.internal",
            "eks-hybrid:///us-east-1/lab/mi-0abc",
            "kind://docker/kind/kind-worker",
            "aws:///use1-az4/sagemaker/cluster/hyperpod-abcdefghijkl-i-0abc",
            "ocid1.instance.oc1.phx.abc",
        ] {
            assert!(!is_invalid(id), "{id}");
        }
    }
}
