//! Mutations that take away what the request relied on, so that a default decides. Most have steps, which must cure them.

use super::{Change, Stage, mutations};
use crate::lab::rules::family;

mutations!(
    the_default_drops_before_nat,
    the_default_drops_after_nat,
    the_default_drops_before_snat,
    the_default_drops_only_replies,
    the_default_accepts_another_port,
    the_default_accepts_the_address_before_nat,
    the_default_accepts_another_device,
    a_return_skips_the_accept,
    the_last_rule_rejects,
    the_default_drops_before_conntrack,
    the_default_drops_in_the_bridge,
    the_default_drops_in_the_servers_pod,
    the_default_drops_at_a_device,
    iptables_drops_by_default,
    an_empty_set_accepts_nobody,
    a_chain_that_was_jumped_to_ends_in_a_drop,
    masquerading_is_gone,
    the_pod_does_not_forward_for_its_container,
    the_pod_does_not_masquerade_its_container,
    the_nodes_default_route_is_gone,
);

const DISCOVERY: &str = "meta l4proto icmpv6 accept";

/// A chain that drops whatever `rules` do not accept.
fn guard(namespace: &'static str, family: &str, hook: &str, rules: &[&str], mark: &str) -> Option<Change> {
    let rules: String = [DISCOVERY]
        .iter()
        .chain(rules)
        .map(|rule| format!("; add rule {family} guard gate {rule}"))
        .collect();
    let script = format!(
        "nft 'add table {family} guard; add chain {family} guard gate {{ type filter hook {hook}; policy drop; }}{rules}'"
    );
    Change::script(namespace, script, &["guard", mark])
}

fn on_the_node(hook: &str, rules: &[&str]) -> Option<Change> {
    guard("node", "inet", hook, rules, "policy of gate")
}

fn way_out(stage: &Stage) -> &'static str {
    if stage.has_pod() { "forward priority 5" } else { "output priority 5" }
}

fn the_default_drops_before_nat(stage: &mut Stage) -> Option<Change> {
    on_the_node("prerouting priority -150", &["ct state established accept"]).filter(|_| stage.has_pod())
}

fn the_default_drops_after_nat(_: &mut Stage) -> Option<Change> {
    on_the_node("postrouting priority 200", &["ct state established accept"])
}

fn the_default_drops_before_snat(_: &mut Stage) -> Option<Change> {
    on_the_node("postrouting priority 0", &["ct state established accept"])
}

fn the_default_drops_only_replies(stage: &mut Stage) -> Option<Change> {
    on_the_node(
        if stage.has_pod() { "forward priority 5" } else { "input priority 5" },
        &["ct state new accept"],
    )
}

fn the_default_accepts_another_port(stage: &mut Stage) -> Option<Change> {
    on_the_node(way_out(stage), &["ct state established accept", "th dport 4711 accept"])
}

fn the_default_accepts_the_address_before_nat(stage: &mut Stage) -> Option<Change> {
    let rule = format!("{} daddr {} accept", family(stage.at.node), stage.asked.ip());
    on_the_node(way_out(stage), &["ct state established accept", &rule]).filter(|_| stage.is_service())
}

fn the_default_accepts_another_device(stage: &mut Stage) -> Option<Change> {
    on_the_node(way_out(stage), &["ct state established accept", "oifname eth7 accept"])
}

fn a_return_skips_the_accept(stage: &mut Stage) -> Option<Change> {
    let rule = format!("meta l4proto {} return", stage.protocol());
    guard("node", "inet", way_out(stage), &[&rule, "accept"], "return")
}

fn the_last_rule_rejects(stage: &mut Stage) -> Option<Change> {
    guard("node", "inet", way_out(stage), &["ct state established accept", "reject"], "reject")
}

fn the_default_drops_before_conntrack(stage: &mut Stage) -> Option<Change> {
    on_the_node(if stage.has_pod() { "prerouting priority -300" } else { "output priority -300" }, &[])
}

fn the_default_drops_in_the_bridge(stage: &mut Stage) -> Option<Change> {
    let hook = stage.pick(&["prerouting priority 5", "postrouting priority 5"]);
    guard("node", "bridge", hook, &["ether type arp accept"], "policy of gate").filter(|_| stage.is_bridged())
}

fn the_default_drops_in_the_servers_pod(stage: &mut Stage) -> Option<Change> {
    guard("server", "inet", stage.pick(&["input priority 5", "output priority 5"]), &[], "policy of gate")
        .filter(|_| stage.is_local)
}

fn the_default_drops_at_a_device(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    guard(
        namespace,
        "netdev",
        &format!("ingress device {device} priority 5"),
        &["meta protocol arp accept"],
        "policy of gate",
    )
}

fn iptables_drops_by_default(stage: &mut Stage) -> Option<Change> {
    let (table, chain) =
        (stage.pick(&["filter", "mangle"]), if stage.has_pod() { "FORWARD" } else { "OUTPUT" });
    let script =
        format!("$IPTABLES -t {table} -A {chain} -p 58 -j ACCEPT; $IPTABLES -t {table} -P {chain} DROP");
    Change::script("node", script, &[table, &format!("policy of {chain}")])
}

fn an_empty_set_accepts_nobody(stage: &mut Stage) -> Option<Change> {
    let (chain, family) = (
        if stage.has_pod() { "FORWARD" } else { "OUTPUT" },
        if stage.variant.ipv6 { "inet6" } else { "inet" },
    );
    let script = format!(
        "ipset create allowed hash:net family {family}; $IPTABLES -A {chain} -p 58 -j ACCEPT
        $IPTABLES -A {chain} -m set --match-set allowed src -j ACCEPT; $IPTABLES -A {chain} -j REJECT"
    );
    Change::script("node", script, &["reject"])
}

fn a_chain_that_was_jumped_to_ends_in_a_drop(stage: &mut Stage) -> Option<Change> {
    let chain = if stage.has_pod() { "FORWARD" } else { "OUTPUT" };
    let script = format!(
        "$IPTABLES -N GUARD; $IPTABLES -A GUARD -p 58 -j RETURN; $IPTABLES -A GUARD -j DROP; $IPTABLES -I {chain} -j GUARD"
    );
    Change::script("node", script, &["of guard"])
}

fn masquerading_is_gone(stage: &mut Stage) -> Option<Change> {
    let script =
        "$IPTABLES -t nat -F POSTROUTING; nft flush chain inet lab nat-postrouting 2>/dev/null || true";
    Change::script("node", script, &["masquerad"]).filter(|_| stage.has_pod() && !stage.is_local)
}

fn the_pod_does_not_forward_for_its_container(stage: &mut Stage) -> Option<Change> {
    let key = if stage.variant.ipv6 { "net.ipv6.conf.all.forwarding" } else { "net.ipv4.ip_forward" };
    Change::script("pod", format!("sysctl -qw {key}=0"), &[key]).filter(|_| stage.client() == "pod-inner")
}

fn the_pod_does_not_masquerade_its_container(stage: &mut Stage) -> Option<Change> {
    let script = "iptables-nft -t nat -F POSTROUTING; ip6tables-nft -t nat -F POSTROUTING";
    Change::script("pod", script, &["masquerad|snat"]).filter(|_| stage.client() == "pod-inner")
}

fn the_nodes_default_route_is_gone(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "$IP route del default", &["no route"])
        .filter(|_| stage.target == crate::lab::Target::Imds)
}
