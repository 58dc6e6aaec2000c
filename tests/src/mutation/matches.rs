//! Mutations whose rules drop by a match that probe may be unable to decide.

use super::{
    Change, Stage, mutations,
    netfilter::{by_iptables, table},
};
use crate::lab::{Target, rules::family};

mutations!(
    a_rule_drops_a_syn_that_asks_for_ecn,
    a_rule_drops_recent_senders,
    a_rule_drops_by_the_bridge_port,
    a_rule_bans_whoever_it_sees,
    a_rate_limit_has_nothing_left,
    a_devices_own_chain_rejects_it,
    a_rule_drops_by_the_devices_group,
    an_ingress_chain_of_both_families_drops_it,
    a_nat_chain_drops_by_default,
    a_named_quota_is_used_up,
    a_rule_drops_all_but_the_first_packet,
    a_rule_drops_large_replies,
    a_rule_resets_it_at_its_first_data,
    a_map_of_marks_jumps_to_a_chain_that_rejects,
    a_rule_drops_by_the_original_destination,
    a_rule_drops_what_is_not_for_the_node,
    a_rule_drops_by_a_tcp_option,
    a_set_of_ranges_of_addresses_and_ports_holds_it,
    a_maps_catch_all_drops_it,
    an_anonymous_chain_drops_it,
);

fn a_rule_drops_a_syn_that_asks_for_ecn(stage: &mut Stage) -> Option<Change> {
    let before = format!(
        "nsenter --net=/run/netns/{} sysctl -qw net.ipv4.tcp_ecn=1 net.ipv4.tcp_ecn_fallback=0",
        stage.client()
    );
    by_iptables(stage, &before, "-t mangle -I POSTROUTING -p tcp -m ecn --ecn-tcp-cwr -j DROP")
        .filter(|_| !stage.is_udp())
}

fn a_rule_drops_recent_senders(stage: &mut Stage) -> Option<Change> {
    let rule = format!("POSTROUTING -p {} -m recent --name seen", stage.protocol());
    by_iptables(
        stage,
        &format!("$IPTABLES -t mangle -A {rule} --set"),
        &format!("-t mangle -A {rule} --rcheck -j DROP"),
    )
}

fn a_rule_drops_by_the_bridge_port(stage: &mut Stage) -> Option<Change> {
    let rule = format!("-I FORWARD -p {} -m physdev --physdev-in veth-pod -j DROP", stage.protocol());
    by_iptables(stage, "", &rule).filter(|_| stage.is_bridged())
}

fn a_rule_bans_whoever_it_sees(stage: &mut Stage) -> Option<Change> {
    let (family, kind) = (family(stage.at.node), if stage.variant.ipv6 { "ipv6_addr" } else { "ipv4_addr" });
    let script = format!(
        "nft 'add table inet extra; add set inet extra banned {{ type {kind}; flags dynamic, timeout; timeout 1h; }}
            add chain inet extra own {{ type filter hook postrouting priority 0; }}
            add rule inet extra own th dport {} add @banned {{ {family} saddr }}
            add rule inet extra own meta l4proto {} {family} saddr @banned drop comment \"{}\"'",
        stage.server.port(), stage.protocol(), stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}

fn a_rate_limit_has_nothing_left(stage: &mut Stage) -> Option<Change> {
    let rule = format!("meta l4proto {} limit rate over 1 bytes/second drop", stage.protocol());
    table(stage, "node", "inet", "postrouting", &rule)
}

fn a_devices_own_chain_rejects_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let rule = format!("meta l4proto {} reject", stage.protocol());
    table(stage, namespace, "netdev", &format!("ingress device {device}"), &rule)
}

fn a_rule_drops_by_the_devices_group(stage: &mut Stage) -> Option<Change> {
    let rule = format!("-t mangle -I POSTROUTING -p {} -m devgroup --dst-group 9 -j DROP", stage.protocol());
    by_iptables(stage, "ip link set ens5 group 9", &rule).filter(|_| !stage.is_local)
}

fn an_ingress_chain_of_both_families_drops_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let rule = format!("meta l4proto {} drop", stage.protocol());
    table(stage, namespace, "inet", &format!("ingress device {device}"), &rule)
}

fn a_nat_chain_drops_by_default(stage: &mut Stage) -> Option<Change> {
    let hook = if stage.has_pod() { "prerouting" } else { "output" };
    let script = format!(
        "nft 'add table inet guard; add chain inet guard gate {{ type nat hook {hook} priority -150; policy drop; }}'"
    );
    Change::script("node", script, &["guard", "policy of gate"])
}

fn a_named_quota_is_used_up(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add quota inet extra month {{ over 1 bytes; }}; add chain inet extra own {{ type filter hook postrouting priority 0; }}
            add rule inet extra own meta l4proto {} quota name month drop comment \"{}\"'", stage.protocol(), stage.tag);
    Change::script("node", script, &[&stage.tag])
}

fn a_rule_drops_all_but_the_first_packet(stage: &mut Stage) -> Option<Change> {
    let rule = "-t mangle -I POSTROUTING -p tcp -m connbytes --connbytes 3 --connbytes-dir both --connbytes-mode packets -j DROP";
    by_iptables(stage, "sysctl -qw net.netfilter.nf_conntrack_acct=1", rule).filter(|_| !stage.is_udp())
}

fn a_rule_drops_large_replies(stage: &mut Stage) -> Option<Change> {
    by_iptables(stage, "", "-t mangle -I PREROUTING -p tcp --sport 6443 -m length --length 400: -j DROP")
        .filter(|_| stage.target == Target::Api)
}

fn a_rule_resets_it_at_its_first_data(stage: &mut Stage) -> Option<Change> {
    let rule = "-I FORWARD -p tcp --tcp-flags PSH PSH -j REJECT --reject-with tcp-reset";
    by_iptables(stage, "", rule).filter(|_| stage.has_pod() && !stage.is_udp())
}

fn a_map_of_marks_jumps_to_a_chain_that_rejects(stage: &mut Stage) -> Option<Change> {
    let hook = if stage.has_pod() { "forward" } else { "output" };
    let script = format!(
        "nft 'add table inet extra; add chain inet extra deny; add rule inet extra deny reject comment \"{}\"
            add chain inet extra own {{ type filter hook {hook} priority 0; }}; add rule inet extra own meta l4proto {} ct mark set 7
            add rule inet extra own ct mark vmap {{ 6 : accept, 7 : jump deny }}'", stage.tag, stage.protocol());
    Change::script("node", script, &[&stage.tag])
}

fn a_rule_drops_by_the_original_destination(stage: &mut Stage) -> Option<Change> {
    by_iptables(
        stage,
        "",
        &format!("-t mangle -I POSTROUTING -m conntrack --ctorigdst {} -j DROP", stage.asked.ip()),
    )
}

fn a_rule_drops_what_is_not_for_the_node(stage: &mut Stage) -> Option<Change> {
    table(
        stage,
        "node",
        "inet",
        "prerouting",
        &format!("meta l4proto {} fib daddr . iif type != local drop", stage.protocol()),
    )
    .filter(|_| stage.has_pod())
}

fn a_rule_drops_by_a_tcp_option(stage: &mut Stage) -> Option<Change> {
    table(stage, "node", "inet", "postrouting", "tcp option sack-perm exists drop")
        .filter(|_| !stage.is_udp())
}

fn a_set_of_ranges_of_addresses_and_ports_holds_it(stage: &mut Stage) -> Option<Change> {
    let (server, bits) = (stage.server.ip(), if stage.variant.ipv6 { 120 } else { 24 });
    let rule = format!("{} daddr . th dport {{ {server}/{bits} . 50-20000 }} drop", family(server));
    table(stage, "node", "inet", "postrouting", &rule)
}

fn a_maps_catch_all_drops_it(stage: &mut Stage) -> Option<Change> {
    table(
        stage,
        "node",
        "inet",
        "postrouting",
        &format!("{} dport vmap {{ 22 : accept, * : drop }}", stage.protocol()),
    )
}

fn an_anonymous_chain_drops_it(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add chain inet extra own {{ type filter hook postrouting priority 0; }}
            add rule inet extra own meta l4proto {} jump {{ th dport 22 accept; drop comment \"{}\"; }}'",
        stage.protocol(),
        stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}
