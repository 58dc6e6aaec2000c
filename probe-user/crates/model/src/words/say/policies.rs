//! What NetworkPolicies say of a request.

use std::net::SocketAddr;

use probe_policy::{Judgement, Miss, Side};

use crate::{network::Direction, text::listed, words::Sentence};

sentences! {
    judged_after_translation(target: SocketAddr, endpoint: SocketAddr) =>
        "policies apply after the Service's translation, so to {endpoint} and not to {target}";
    only_a_block_allows() =>
        "only an ipBlock allows it, and Cilium does not match the addresses of pods against those";

    // Summaries
    policy_denies(direction: Direction) =>
        "The packet is dropped, and the NetworkPolicies of its {} deny it.",
        if direction == Direction::Egress { "client" } else { "server" };

    // Advice
    select_the_pod() => "If it should be allowed, name the other pod in that policy by a podSelector.";
    may_be_out_of_sync() =>
        "The NetworkPolicies allow this request. Either the dataplane on this node is out of sync with them, or \
         something else in it drops the packet, such as a policy of another kind. Read its agent's log.";
    api_server_is_no_block() =>
        "Cilium matches no ipBlock against a node's address, unless its policyCIDRMatchMode says so. If the API server \
         runs on a node, allow the entity kube-apiserver in a CiliumNetworkPolicy. Otherwise the agent on this node may \
         be behind the API server: read its log, and restart it.";
}

/// The side in this direction, its own pod, and the other end.
fn side_of(judgement: &Judgement, direction: Direction) -> (&Side, &str, &str) {
    match direction {
        Direction::Egress => (&judgement.egress, &judgement.from, &judgement.to),
        Direction::Ingress => (&judgement.ingress, &judgement.to, &judgement.from),
    }
}

/// What one end's policies say, and if they deny it, why the nearest rule does not match.
pub fn policies_say(judgement: &Judgement, direction: Direction) -> Vec<Sentence> {
    let (side, own, other) = side_of(judgement, direction);
    let (way, count) = (direction.id(), side.isolated_by.len());
    let (to_or_from, Judgement { protocol, port, .. }) =
        (if direction == Direction::Egress { "to" } else { "from" }, judgement);
    let isolate = format!(
        "{} {} {own} for {way}",
        listed(&side.isolated_by),
        if count == 1 { "isolates" } else { "isolate" }
    );
    let request = format!("{protocol} port {port} {to_or_from} {other}");
    let verdict = match () {
        () if count == 0 => format!("no NetworkPolicy isolates {own} for {way}"),
        () if side.allows() => {
            format!("{isolate}, and a rule of {} allows {request}", listed(&side.allowed_by))
        }
        () if side.nearest.is_none() => format!("{isolate}, with no rule at all, so {request} is denied"),
        () => format!("{isolate}, and no rule allows {request}"),
    };
    let misses = side.nearest.iter().flat_map(|nearest| {
        nearest.misses.iter().map(|(place, miss)| {
            format!(
                "the nearest rule is in {}, where {place} {}",
                nearest.policy,
                miss_words(miss, judgement, other)
            )
        })
    });
    [verdict].into_iter().chain(misses).map(Sentence).collect()
}

fn miss_words(miss: &Miss, Judgement { to, protocol, port, .. }: &Judgement, other: &str) -> String {
    let namespace = other.split('/').next().unwrap_or_default();
    let has = |value: &Option<String>| {
        value.as_ref().map_or("has no such label".to_owned(), |value| format!("has the value `{value}`"))
    };
    match miss {
        Miss::NoPod => format!("selects pods, and {other} is no pod with an address of its own"),
        Miss::OtherNamespace(own) => {
            format!("has no namespaceSelector, so it selects only in {own}, and not in {namespace}")
        }
        Miss::NamespaceLabel { wants, has: value, beside_pods } => format!(
            "wants a namespace with `{wants}`, and {namespace} {}{}",
            has(value),
            if *beside_pods {
                "; its podSelector does fit, but two selectors in one item must both hold"
            } else {
                ""
            }
        ),
        Miss::PodLabel { wants, has: value } => {
            format!("wants a pod with `{wants}`, and {other} {}", has(value))
        }
        Miss::OutsideBlock(block, address) => format!("has the block {block}, which does not hold {address}"),
        Miss::Excepted(hole, address) => format!("excepts {hole}, which holds {address}"),
        Miss::NoAddress(block) => format!("has the block {block}, and {other} has no known address"),
        Miss::Ports(own, None) => format!("is for {own}, and not for {protocol}"),
        Miss::Ports(own, Some((first, last))) if first == last => {
            format!("is for {own} port {first}, and not for {protocol} port {port}")
        }
        Miss::Ports(own, Some((first, last))) => {
            format!("is for {own} ports {first} to {last}, and not for {protocol} port {port}")
        }
        Miss::NamedPort(own, name, Some(number)) => {
            format!(
                "names the port `{name}`, which is {own} port {number} of {to}, and not {protocol} port {port}"
            )
        }
        Miss::NamedPort(own, name, None) => {
            format!("names the port `{name}`, and no container of {to} has a {own} port of that name")
        }
    }
}

/// Advice, never a step: whether to allow it is for the policy's owner to say.
pub fn admit(judgement: &Judgement, direction: Direction) -> Sentence {
    let (side, own, other) = side_of(judgement, direction);
    Sentence(match &side.admitting_rule {
        Some(rule) => format!(
            "If it should be allowed, add this under spec.{} of a policy that selects {own}: {rule}",
            direction.id()
        ),
        None => {
            format!("If it should be allowed, give {other} a label, and select that in a policy for {own}.")
        }
    })
}
