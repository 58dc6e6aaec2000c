//! Mutations of netfilter's rules and of conntrack.

use std::net::SocketAddr;

use super::{Change, Edit, Stage, mutations};
use crate::lab::rules::{Backend, Rule, family};

mutations!(
    a_rule_drops_it,
    a_rule_exempts_it_from_conntrack,
    a_rule_lowers_its_ttl,
    a_rule_translates_it_to_a_wrong_port,
    a_rule_gives_it_a_foreign_source,
    a_devices_own_chain_drops_it,
    conntrack_forgets_it_at_once,
    a_rule_rejects_it,
    a_rule_queues_it_for_nobody,
    a_rule_drops_it_by_chance,
    a_rule_puts_one_direction_in_a_zone,
    a_rule_ends_the_nat_chain_early,
    a_rule_redirects_it_to_the_node,
    a_rule_rewrites_its_port_without_nat,
    a_rule_of_the_bridge_drops_it,
    a_rule_drops_arp_or_nd,
    a_pods_own_rule_translates_it,
    a_verdict_map_drops_it,
    a_rule_allows_too_few_connections,
    a_rule_forwards_it_to_another_device,
    a_rule_rewrites_its_mac,
    a_rule_hands_it_to_a_proxy_that_is_not_there,
    a_rule_rewrites_its_source_without_nat,
    a_chains_policy_drops_it,
    an_ipset_holds_the_server,
    a_rule_refuses_the_clients_user,
    a_rule_translates_it_to_loopback,
    a_rule_translates_it_to_the_client,
    a_pods_own_rule_gives_it_a_foreign_source,
    the_servers_own_rule_translates_it,
    a_rule_exempts_its_reply_from_conntrack,
    ebtables_drops_by_default,
    a_rule_drops_what_is_over_its_quota,
    a_rule_drops_a_pair_of_address_and_port,
    a_rule_takes_the_frame_for_another_hosts,
    a_rule_rewrites_the_replys_port,
    a_rule_spoils_the_handshake,
    a_rule_drops_by_the_conntrack_mark,
    a_map_translates_it_to_nobody,
    a_rule_drops_only_its_data,
    the_bridges_rule_rewrites_its_mac,
    a_rule_changes_the_mark_that_another_accepts,
    a_goto_skips_the_accept,
    a_rule_drops_by_the_senders_mac,
    a_rule_drops_what_was_translated,
    a_rule_translates_its_source_to_the_servers,
    a_rule_rewrites_the_replys_destination,
    a_rule_drops_at_certain_hours,
    a_pod_tracks_its_replies_in_another_zone,
);

pub fn tagged(stage: &Stage, namespace: &'static str, rule: Rule) -> Option<Change> {
    Change::new(Edit::Rule(namespace, rule.comment(&stage.tag)), &[&stage.tag])
}

pub fn for_the_protocol(stage: &Stage, table: &'static str, hook: &'static str) -> Rule {
    Rule::new(table, hook)
        .with(format!("-p {}", stage.protocol()), format!("meta l4proto {}", stage.protocol()))
}

/// A rule for the request and its reply, in a chain that one of them passes.
fn anywhere(stage: &mut Stage, tables: &[&str]) -> (&'static str, Rule) {
    let at_an_end = [
        ("raw", "output"),
        ("filter", "output"),
        ("mangle", "postrouting"),
        ("raw", "prerouting"),
        ("filter", "input"),
    ];
    let between =
        [("raw", "prerouting"), ("mangle", "prerouting"), ("filter", "forward"), ("mangle", "postrouting")];
    let ends = [stage.client()].into_iter().chain(stage.is_local.then_some("server"));
    let routers = ["node", "pod"].into_iter().take_while(|namespace| *namespace != stage.client());
    let spots: Vec<_> = ends
        .flat_map(|namespace| at_an_end.map(|chain| (namespace, chain)))
        .chain(routers.flat_map(|namespace| between.map(|chain| (namespace, chain))))
        .filter(|(_, (table, _))| tables.contains(table))
        .collect();
    let (namespace, (table, hook)) = stage.pick(&spots);
    (namespace, for_the_protocol(stage, table, hook))
}

/// A rule for the request, as it comes into the node.
pub fn on_entering(stage: &Stage, table: &'static str) -> Rule {
    Rule::new(table, if stage.has_pod() { "prerouting" } else { "output" }).to(stage.asked)
}

fn a_rule_drops_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["raw", "mangle", "filter"]);
    tagged(stage, namespace, rule.drop())
}

fn a_rule_exempts_it_from_conntrack(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "node", on_entering(stage, "raw").with("-j NOTRACK", "notrack"))
}

fn a_rule_lowers_its_ttl(stage: &mut Stage) -> Option<Change> {
    let (iptables, nft) = if stage.variant.ipv6 {
        ("-j HL --hl-set 1", "ip6 hoplimit set 1")
    } else {
        ("-j TTL --ttl-set 1", "ip ttl set 1")
    };
    let (namespace, rule) = anywhere(stage, &["mangle"]);
    tagged(stage, namespace, rule.with(iptables, nft)).filter(|_| stage.has_pod())
}

fn a_rule_translates_it_to_a_wrong_port(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "node", on_entering(stage, "nat").dnat(SocketAddr::new(stage.server.ip(), 4711)))
}

fn a_rule_gives_it_a_foreign_source(stage: &mut Stage) -> Option<Change> {
    let source = stage.nobody();
    let rule = for_the_protocol(stage, "nat", "postrouting");
    tagged(
        stage,
        "node",
        rule.with(format!("-j SNAT --to {source}"), format!("snat {} to {source}", family(source))),
    )
}

/// A table of its own in `family`, whose one chain has one rule.
pub fn table(stage: &Stage, namespace: &'static str, family: &str, hook: &str, rule: &str) -> Option<Change> {
    let script = format!(
        "nft 'add table {family} extra; add chain {family} extra own {{ type filter hook {hook} priority -400; }}
            add rule {family} extra own {rule} comment \"{}\"'",
        stage.tag
    );
    Change::script(namespace, script, &[&stage.tag])
}

fn a_devices_own_chain_drops_it(stage: &mut Stage) -> Option<Change> {
    let ((namespace, device), direction) = (stage.some_device(), stage.pick(&["ingress", "egress"]));
    table(
        stage,
        namespace,
        "netdev",
        &format!("{direction} device {device}"),
        &format!("meta l4proto {} drop", stage.protocol()),
    )
}

fn conntrack_forgets_it_at_once(stage: &mut Stage) -> Option<Change> {
    let key = format!(
        "net.netfilter.nf_conntrack_{}",
        if stage.is_udp() { "udp_timeout" } else { "tcp_timeout_syn_sent" }
    );
    Change::script("node", format!("sysctl -qw {key}=0"), &[&key])
}

fn a_rule_rejects_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["filter"]);
    let by_reset = !stage.is_udp() && stage.pick(&[true, false]);
    tagged(
        stage,
        namespace,
        if by_reset {
            rule.with("-j REJECT --reject-with tcp-reset", "reject with tcp reset")
        } else {
            rule.reject()
        },
    )
}

fn a_rule_queues_it_for_nobody(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["mangle", "filter"]);
    tagged(stage, namespace, rule.with("-j NFQUEUE --queue-num 9", ""))
        .filter(|_| stage.variant.backend != Backend::Nftables)
}

fn a_rule_drops_it_by_chance(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["raw", "mangle", "filter"]);
    tagged(
        stage,
        namespace,
        rule.with("-m statistic --mode random --probability 0.99999", "numgen random mod 100000 != 0").drop(),
    )
}

fn a_rule_puts_one_direction_in_a_zone(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "node", on_entering(stage, "raw").with("-j CT --zone 9", "ct zone set 9"))
}

fn a_rule_ends_the_nat_chain_early(stage: &mut Stage) -> Option<Change> {
    let masquerades =
        stage.has_pod() && !stage.is_local && (!stage.is_service() || stage.pick(&[true, false]));
    let rule =
        if masquerades { for_the_protocol(stage, "nat", "postrouting") } else { on_entering(stage, "nat") };
    tagged(stage, "node", rule.with("-j ACCEPT", "accept")).filter(|_| masquerades || stage.is_service())
}

fn a_rule_redirects_it_to_the_node(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "node", on_entering(stage, "nat").with("-j REDIRECT --to-ports 4711", "redirect to :4711"))
}

fn a_rule_rewrites_its_port_without_nat(stage: &mut Stage) -> Option<Change> {
    let rule = format!("{0} dport {1} {0} dport set 4711", stage.protocol(), stage.asked.port());
    // A datagram that is changed before conntrack and before any device shows nothing of where it was meant to go.
    table(stage, "node", "inet", if stage.has_pod() { "prerouting" } else { "output" }, &rule)
        .filter(|_| stage.has_pod() || !stage.is_udp())
}

fn a_rule_of_the_bridge_drops_it(stage: &mut Stage) -> Option<Change> {
    let hook = stage.pick(&["prerouting", "postrouting", if stage.is_local { "forward" } else { "input" }]);
    table(stage, "node", "bridge", hook, &format!("meta l4proto {} drop", stage.protocol()))
        .filter(|_| stage.is_bridged())
}

fn a_rule_drops_arp_or_nd(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let ((namespace, _), hook) = (stage.some_device(), stage.pick(&["input", "output"]));
    match stage.variant.ipv6 {
        true => table(stage, namespace, "ip6", hook, "meta l4proto icmpv6 drop"),
        false => table(stage, namespace, "arp", hook, "drop"),
    }
}

fn a_pods_own_rule_translates_it(stage: &mut Stage) -> Option<Change> {
    let rule =
        Rule::new("nat", "output").to(stage.asked).dnat(SocketAddr::new(stage.nobody(), stage.asked.port()));
    tagged(stage, stage.client(), rule).filter(|_| stage.has_pod())
}

fn a_verdict_map_drops_it(stage: &mut Stage) -> Option<Change> {
    let rule = format!("th dport vmap {{ 9 : accept, {} : drop }}", stage.server.port());
    table(stage, "node", "inet", "postrouting", &rule)
}

fn a_rule_allows_too_few_connections(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["filter"]);
    tagged(stage, namespace, rule.with("-m connlimit --connlimit-above 0", "ct count over 0").drop())
}

fn a_rule_forwards_it_to_another_device(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    table(
        stage,
        namespace,
        "netdev",
        &format!("ingress device {device}"),
        &format!("meta l4proto {} fwd to lo", stage.protocol()),
    )
}

fn a_rule_rewrites_its_mac(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let rule = format!("meta l4proto {} ether daddr set 02:00:00:00:ba:d1", stage.protocol());
    table(stage, namespace, "netdev", &format!("egress device {device}"), &rule)
}

fn a_rule_hands_it_to_a_proxy_that_is_not_there(stage: &mut Stage) -> Option<Change> {
    let nft = format!("tproxy {} to :4711", family(stage.at.node));
    tagged(stage, "node", on_entering(stage, "mangle").with("-j TPROXY --on-port 4711", nft))
        .filter(|_| stage.has_pod())
}

fn a_rule_rewrites_its_source_without_nat(stage: &mut Stage) -> Option<Change> {
    let rule =
        format!("th dport {} {} saddr set {}", stage.asked.port(), family(stage.at.node), stage.nobody());
    table(stage, stage.client(), "inet", "postrouting", &rule)
}

fn a_chains_policy_drops_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, hook) = (stage.some_pod()?, stage.pick(&["prerouting", "postrouting"]));
    let script = format!(
        "nft 'add table inet guard; add chain inet guard gate {{ type filter hook {hook} priority 7; policy drop; }}'"
    );
    Change::script(namespace, script, &["guard", "policy of gate"])
}

fn an_ipset_holds_the_server(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ipset create denied hash:ip family {}; ipset add denied {}
        $IPTABLES -t mangle -I POSTROUTING -m set --match-set denied dst -j DROP",
        if stage.variant.ipv6 { "inet6" } else { "inet" },
        stage.server.ip()
    );
    Change::script("node", script, &["denied"])
}

fn a_rule_refuses_the_clients_user(stage: &mut Stage) -> Option<Change> {
    let rule = for_the_protocol(stage, "filter", "output").with("-m owner --uid-owner 0", "meta skuid 0");
    tagged(stage, stage.client(), rule.reject())
}

fn a_rule_translates_it_to_loopback(stage: &mut Stage) -> Option<Change> {
    let loopback = if stage.variant.ipv6 { "[::1]:4711" } else { "127.0.0.1:4711" };
    tagged(stage, "node", on_entering(stage, "nat").dnat(loopback.parse().ok()?))
}

fn a_rule_translates_it_to_the_client(stage: &mut Stage) -> Option<Change> {
    let own = SocketAddr::new(stage.address("pod"), stage.server.port());
    tagged(stage, "node", on_entering(stage, "nat").dnat(own))
        .filter(|_| stage.has_pod() && stage.is_service())
}

fn a_pods_own_rule_gives_it_a_foreign_source(stage: &mut Stage) -> Option<Change> {
    let source = stage.at.vpc(230);
    let rule = for_the_protocol(stage, "nat", "postrouting")
        .with(format!("-j SNAT --to {source}"), format!("snat {} to {source}", family(source)));
    tagged(stage, "pod", rule).filter(|_| stage.has_pod())
}

fn the_servers_own_rule_translates_it(stage: &mut Stage) -> Option<Change> {
    tagged(
        stage,
        "server",
        Rule::new("nat", "prerouting")
            .to(stage.server)
            .with("-j REDIRECT --to-ports 15006", "redirect to :15006"),
    )
    .filter(|_| stage.is_local)
}

fn a_rule_exempts_its_reply_from_conntrack(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "node", Rule::new("raw", "prerouting").sent_by(stage.server).with("-j NOTRACK", "notrack"))
}

fn ebtables_drops_by_default(stage: &mut Stage) -> Option<Change> {
    let chain = stage.pick(&["INPUT", "OUTPUT", "FORWARD"]);
    Change::script(
        "node",
        format!("ebtables-nft -P {chain} DROP"),
        &["bridge|ebtables", &format!("policy of {chain}")],
    )
    .filter(|_| stage.is_bridged())
}

fn a_rule_drops_what_is_over_its_quota(stage: &mut Stage) -> Option<Change> {
    let hook = stage.pick(&["prerouting", "postrouting"]);
    table(stage, "node", "inet", hook, &format!("meta l4proto {} quota over 1 bytes drop", stage.protocol()))
}

fn a_rule_drops_a_pair_of_address_and_port(stage: &mut Stage) -> Option<Change> {
    let rule = format!(
        "{} daddr . th dport {{ {} . {} }} drop",
        family(stage.at.node),
        stage.server.ip(),
        stage.server.port()
    );
    table(stage, "node", "inet", "postrouting", &rule)
}

fn a_rule_takes_the_frame_for_another_hosts(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    table(
        stage,
        namespace,
        "netdev",
        &format!("ingress device {device}"),
        &format!("meta l4proto {} meta pkttype set other", stage.protocol()),
    )
}

fn a_rule_rewrites_the_replys_port(stage: &mut Stage) -> Option<Change> {
    let rule = format!("{0} sport {1} {0} sport set 4711", stage.protocol(), stage.server.port());
    table(stage, "node", "inet", "prerouting", &rule)
}

fn a_rule_spoils_the_handshake(stage: &mut Stage) -> Option<Change> {
    let (namespace, _) = stage.some_device();
    table(stage, namespace, "inet", "postrouting", "tcp flags syn tcp sequence set 7")
        .filter(|_| !stage.is_udp())
}

fn a_rule_drops_by_the_conntrack_mark(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add chain inet extra own {{ type filter hook postrouting priority 0; }}
            add rule inet extra own meta l4proto {} ct mark set 9; add rule inet extra own ct mark 9 drop comment \"{}\"'",
        stage.protocol(), stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}

fn a_map_translates_it_to_nobody(stage: &mut Stage) -> Option<Change> {
    let (family, hook) = (family(stage.at.node), if stage.has_pod() { "prerouting" } else { "output" });
    let script = format!(
        "nft 'add table {family} extra; add chain {family} extra own {{ type nat hook {hook} priority -150; }}
            add rule {family} extra own dnat to {family} daddr map {{ {} : {} }} comment \"{}\"'",
        stage.asked.ip(), stage.nobody(), stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}

fn a_rule_drops_only_its_data(stage: &mut Stage) -> Option<Change> {
    let (namespace, rule) = anywhere(stage, &["raw", "mangle", "filter"]);
    tagged(stage, namespace, rule.with("--tcp-flags PSH PSH", r"tcp flags \& psh != 0").drop())
        .filter(|_| !stage.is_udp())
}

fn the_bridges_rule_rewrites_its_mac(stage: &mut Stage) -> Option<Change> {
    let rule = format!("meta l4proto {} ether daddr set 02:00:00:00:ba:d2", stage.protocol());
    table(stage, "node", "bridge", "prerouting", &rule).filter(|_| stage.is_bridged())
}

fn a_rule_changes_the_mark_that_another_accepts(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add chain inet extra own {{ type filter hook postrouting priority 300; }}
            add rule inet extra own meta mark 0 accept; add rule inet extra own ct direction reply accept; add rule inet extra own drop
            add chain inet extra other {{ type filter hook postrouting priority 200; }}
            add rule inet extra other meta l4proto {} meta mark set 9 comment \"{}\"'",
        stage.protocol(),
        stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}

fn a_goto_skips_the_accept(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add chain inet extra side; add chain inet extra own {{ type filter hook postrouting priority 0; policy drop; }}
            add rule inet extra own meta l4proto {} goto side comment \"{}\"; add rule inet extra own accept'",
        stage.protocol(), stage.tag
    );
    Change::script("node", script, &["policy of own", &stage.tag])
}

fn a_rule_drops_by_the_senders_mac(stage: &mut Stage) -> Option<Change> {
    let (namespace, _) = stage.some_device();
    table(
        stage,
        namespace,
        "inet",
        "prerouting",
        &format!("meta l4proto {} ether saddr != 02:00:00:00:00:09 drop", stage.protocol()),
    )
}

fn a_rule_drops_what_was_translated(stage: &mut Stage) -> Option<Change> {
    let rule = for_the_protocol(stage, "mangle", "postrouting")
        .with("-m conntrack --ctstate DNAT", "ct status dnat");
    tagged(stage, "node", rule.drop()).filter(|_| stage.is_service())
}

fn a_rule_translates_its_source_to_the_servers(stage: &mut Stage) -> Option<Change> {
    let source = stage.server.ip();
    let rule = for_the_protocol(stage, "nat", "postrouting");
    tagged(
        stage,
        "node",
        rule.with(format!("-j SNAT --to {source}"), format!("snat {} to {source}", family(source))),
    )
}

fn a_rule_rewrites_the_replys_destination(stage: &mut Stage) -> Option<Change> {
    let rule =
        format!("th sport {} {} daddr set {}", stage.server.port(), family(stage.at.node), stage.nobody());
    table(stage, "node", "inet", "prerouting", &rule)
}

fn a_rule_drops_at_certain_hours(stage: &mut Stage) -> Option<Change> {
    let (namespace, _) = stage.some_device();
    table(
        stage,
        namespace,
        "inet",
        "postrouting",
        &format!("meta l4proto {} meta time > 1000000 drop", stage.protocol()),
    )
}

fn a_pod_tracks_its_replies_in_another_zone(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nft 'add table inet extra; add chain inet extra early {{ type filter hook prerouting priority -300; }}
            add rule inet extra early ct zone set 9 comment \"{}\"; add chain inet extra own {{ type filter hook input priority 0; }}
            add rule inet extra own meta l4proto {} ct state != established drop'",
        stage.tag, stage.protocol()
    );
    Change::script(stage.client(), script, &[&stage.tag, "rule 1 of own"])
}

/// `rule` gets the tag as its comment, after `before` has run.
pub fn by_iptables(stage: &Stage, before: &str, rule: &str) -> Option<Change> {
    Change::script(
        "node",
        format!("{before}\n$IPTABLES {rule} -m comment --comment {}", stage.tag),
        &[&stage.tag],
    )
}
