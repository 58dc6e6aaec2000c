//! Netfilter and its owners.

use probe_netfilter::chains::{BaseChain, Ending, Hook, RuleRef};

use crate::{
    event::Packet,
    network::Direction,
    opening::{Opening, Range},
    words::Sentence,
};

sentences! {
    tproxy_drops() => "that rule hands it to a transparent proxy, and drops it where none listens";
    other_backend_accepts(other: &str, base: &BaseChain, tool: &str) =>
        "{other} accepts it in {}, but {tool} drops it", base.name;
    docker_default(base: &BaseChain, chain: &str) => "{} drops by default, and jumps to {chain}", base.name;
    queue_has_no_listener() => "nothing listens on that queue, and the rule does not let packets pass then";
    queue_full() => "that queue is full";
    queue_verdict() => "it was dropped once the queue's listener had given its verdict";
    queue_holds(number: u16, waiting: u32) =>
        "the request went no further, and queue {number} holds {waiting} without a verdict";
    candidate(rule: &Sentence) => "candidate: {rule}";
    no_rule_drops(hook: Hook) =>
        "that was in netfilter's {} hook, but no rule that is there now drops it", hook.id();
    chains_unread(hook: Hook) =>
        "that was in netfilter's {} hook, but not all of its chains could be read", hook.id();
    put_to_policies(dropped: &Packet, direction: Option<Direction>, names: &[String]) =>
        "the packet was put to {}: {}", whose(direction, dropped.reply), names.join(", ");

    // Advice
    start_transparent_proxy() =>
        "Start the proxy that this rule belongs to. Under Cilium that is the agent on this node, whose proxy \
         enforces DNS and HTTP policy; removing the rule would go around that.";
    change_pods_firewall() =>
        "That firewall is the pod's own, so no step goes around it. Change it in whatever writes it there.";
    rule_damaged() => "The rule is damaged: it was meant only for packets with a mark.";
    no_safe_opening() =>
        "No rule accepts it before that, and no step is sure to open it without going around another rule.";
    use_firewalls_tool() => "Change it with the firewall's own tool, so that the change lasts.";
    calico_unknown_interface() =>
        "Calico has not set this pod's interface up, and drops its traffic until it has. See that \
         calico-node runs on this node and reaches its datastore.";
    calico_guards_host() =>
        "Calico keeps pods from the node's own ports. That is defaultEndpointToHostAction in its \
         FelixConfiguration.";
    calico_unknown_node() =>
        "Calico takes tunnelled packets only from the addresses that it knows its nodes by. Check the \
         sending node's address autodetection, and that nothing translates it on the way.";
    allow_in_queue_listener() => "The program that serves this queue decides. Allow the traffic there.";
    restart_queue_listener() =>
        "Restart the program that serves this queue; for a table of network policies, that is the policy \
         agent's pod on this node. Removing the rule would go around what it enforces.";
    singled_out() =>
        "That rule singles the packet out, so no step goes around it. If it is not meant, change it in \
         whatever wrote it.";
    steps_allow(opening: Opening) =>
        "No rule accepts it before that. The steps allow {}, after every rule that it meets today. They last until \
         the chain is rewritten, so add the same to whatever manages it.", extent(opening, Range::for_now);
    owners_steps_allow(opening: Opening) =>
        "No rule accepts it before that. The steps below allow {}.", extent(opening, lasting_range);
    trusted_zone_allows(opening: Opening) =>
        "{} As members of the trusted zone they also reach every port of this node.",
        owners_steps_allow(opening);
}

fn table_of(base: &BaseChain) -> String {
    base.iptables_tool().map_or(format!("nft {} {}", base.family.id(), base.table), |tool| {
        format!("{tool} -t {}", base.table)
    })
}

fn quoted_rule(base: &BaseChain, rule: &RuleRef, route: &str) -> Sentence {
    let comment = rule.comment.as_ref().map(|comment| format!(" \"{comment}\"")).unwrap_or_default();
    let text = rule.listing.as_ref().unwrap_or(&rule.text);
    Sentence(format!("{}: rule {} of {}{route}: {text}{comment}", table_of(base), rule.position, rule.chain))
}

pub fn rule_at(base: &BaseChain, rule: &RuleRef) -> Sentence {
    quoted_rule(base, rule, "")
}

/// The rule or policy at which a walk ends.
pub fn rule(base: &BaseChain, ending: &Ending) -> Sentence {
    match &ending.rule {
        None if let Some(skip) = &ending.entry => Sentence(format!(
            "{}; that leads to the policy of {}, which is drop",
            rule_at(base, skip),
            base.name
        )),
        None => Sentence(format!(
            "{}: the policy of {} is drop, and no rule accepts it",
            table_of(base),
            base.name
        )),
        Some(rule) if ending.via.is_empty() || rule.chain == base.name => rule_at(base, rule),
        Some(rule) => quoted_rule(base, rule, &format!(" (from {})", base.name)),
    }
}

pub(super) fn whose(direction: Option<Direction>, is_reply: bool) -> &'static str {
    match direction {
        Some(Direction::Ingress) if is_reply => "the client's ingress policy",
        Some(Direction::Egress) if is_reply => "the server's egress policy",
        Some(Direction::Ingress) => "the server's ingress policy",
        Some(Direction::Egress) => "the client's egress policy",
        None if is_reply => "the server's egress policy or the client's ingress policy",
        None => "the client's egress policy or the server's ingress policy",
    }
}

/// A step that lasts opens the whole range, also where only one of its addresses is known.
fn lasting_range(range: Range) -> String {
    match range {
        Range::Known(range) => range.to_string(),
        Range::Only(address) => format!("the pod range that holds {address}"),
    }
}

/// What it lets through, as the object of "the steps allow".
fn extent(opening: Opening, range: fn(Range) -> String) -> String {
    let service = |protocol: &str, port| match port {
        0 => "IP-in-IP".to_owned(),
        _ => format!("{} port {port}", protocol.to_uppercase()),
    };
    match opening {
        Opening::Replies => "the replies of every connection that was let through the other way".to_owned(),
        Opening::Forwarding(pods) => format!(
            "forwarding from {} to any address that no other rule denies, IMDS included, and the replies",
            range(pods)
        ),
        Opening::ToPods { pods, protocol, port } => format!(
            "forwarding to {} of {} from any address that no other rule denies, and the replies",
            service(protocol, port),
            range(pods)
        ),
        Opening::Inbound { from, protocol, port } => {
            format!("{} of this node from {}", service(protocol, port), range(from))
        }
        Opening::Outbound { to, protocol, port } => {
            format!("{} from this node to {to}", service(protocol, port))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_step_is_not_said_to_admit_one_address() {
        let opening = Opening::Forwarding(Range::Only([198, 51, 100, 7].into()));
        assert!(steps_allow(opening).to_string().contains("from 198.51.100.7 to"));
        assert!(
            owners_steps_allow(opening).to_string().contains("from the pod range that holds 198.51.100.7 to")
        );
    }
}
