//! Nodes and NodeClaims.

use crate::{
    cluster::{Condition, Pod},
    text::counted,
};

sentences! {
    not_among_nodes(server: &str, nodes: usize, name: &str) =>
        "{server} answers; it has {}, and none is {name}", counted(nodes, "Node");
    no_nodes(server: &str) => "{server} answers, and has no Nodes at all";
    tainted_since(key: &str, since: &str) => "the Node has had the taint {key} since {since}";
    no_cloud_labels(id: &str) => "the Node is {id}, and has no instance-type, zone or region label";
    no_cloud_controller() => "kube-system has no cloud controller pod; a managed control plane runs its own";
    cloud_controller_state(pod: &Pod, state: &str) =>
        "the cloud controller kube-system/{} is {state}", pod.metadata.name;
    no_claim_for_node(id: &str) => "the Node is Karpenter's, and no NodeClaim has its provider id {id}";
    claims_node_is_gone(node: &str) =>
        "the NodeClaim was registered as the Node {node}, which no longer exists";
    claim_never_registered(id: &str, since: &str) =>
        "the NodeClaim launched {id} at {since}, and no Node has that provider id";
    registered_condition(condition: &Condition) =>
        "its condition Registered is {} ({})", condition.status, condition.reason;
    provider_id_malformed(id: &str) =>
        "spec.providerID is `{id}`, which is not of the form {}",
        if id.split(':').next() == Some("aws") { "aws:///ZONE/i-..." } else { "PROVIDER://ID" };

    // Advice
    read_kubelet_log() =>
        "The instance's kubelet has not joined. Read its log, or the instance's console: usually the node's \
         role has no access entry, or the instance cannot reach the API server. `probe check` on it tells \
         which.";
}
