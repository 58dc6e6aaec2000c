//! Mutations whose rules spoil a header or a handshake, and drop nothing themselves.

use super::{
    Change, Stage, mutations,
    netfilter::{by_iptables, table},
};
use crate::lab::rules::family;

mutations!(
    a_rule_closes_the_window,
    a_rule_spoils_the_datagrams_length,
    a_rule_lowers_the_hop_limit_of_nd,
    a_synproxy_takes_the_syn,
    a_rule_takes_too_much_off_its_ttl,
    the_bridges_rule_rewrites_its_destination,
    a_devices_egress_chain_forwards_it_elsewhere,
);

fn on_leaving(stage: &mut Stage, rule: &str) -> Option<Change> {
    let namespace = stage.pick(&["node", stage.client()]);
    table(stage, namespace, "inet", "postrouting", rule)
}

fn a_rule_closes_the_window(stage: &mut Stage) -> Option<Change> {
    table(stage, "node", "inet", "prerouting", "tcp window set 0").filter(|_| !stage.is_udp())
}

fn a_rule_spoils_the_datagrams_length(stage: &mut Stage) -> Option<Change> {
    on_leaving(stage, "udp length set 999").filter(|_| stage.is_udp())
}

fn a_rule_lowers_the_hop_limit_of_nd(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    table(stage, "node", "ip6", "postrouting", "meta l4proto icmpv6 ip6 hoplimit set 64")
        .filter(|_| stage.variant.ipv6)
}

fn a_synproxy_takes_the_syn(stage: &mut Stage) -> Option<Change> {
    let rule = "tcp flags == syn synproxy mss 1460 wscale 7";
    let script = format!(
        "nft 'add table inet extra; add chain inet extra own {{ type filter hook forward priority 5; }}
            add rule inet extra own {rule} comment \"{}\"'",
        stage.tag
    );
    Change::script("node", script, &[&stage.tag]).filter(|_| stage.has_pod() && !stage.is_udp())
}

fn a_rule_takes_too_much_off_its_ttl(stage: &mut Stage) -> Option<Change> {
    let target = if stage.variant.ipv6 { "HL --hl-dec" } else { "TTL --ttl-dec" };
    by_iptables(stage, "", &format!("-t mangle -I PREROUTING -p {} -j {target} 63", stage.protocol()))
        .filter(|_| stage.has_pod() && stage.is_routed())
}

fn the_bridges_rule_rewrites_its_destination(stage: &mut Stage) -> Option<Change> {
    let rule =
        format!("th dport {} {} daddr set {}", stage.asked.port(), family(stage.at.node), stage.nobody());
    table(stage, "node", "bridge", "prerouting", &rule).filter(|_| stage.is_bridged())
}

fn a_devices_egress_chain_forwards_it_elsewhere(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    table(
        stage,
        namespace,
        "netdev",
        &format!("egress device {device}"),
        &format!("meta l4proto {} fwd to lo", stage.protocol()),
    )
}
